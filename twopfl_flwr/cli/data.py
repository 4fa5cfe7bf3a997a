"""The commands that work on a user's images and models."""

from argparse import Namespace

from twopfl_flwr.cli.arguments import AddParser, path, positive
from twopfl_flwr.errors import TwopflError


def add_commands(add: AddParser) -> None:
    check = add("check", help="show what a site's data holds, and what is wrong with it")
    check.add_argument("data", type=path, metavar="PATH", help="a folder of images, or an .npz")
    check.add_argument("--size", type=positive, help="decode at the size that training will use")
    check.add_argument("--classes", nargs="+", metavar="NAME", help="the declared classes")
    check.set_defaults(command=_check)


def _check(arguments: Namespace) -> None:
    from twopfl_flwr.data.check import describe, examine

    findings = examine(arguments.data, arguments.size, arguments.classes)
    print(*describe(findings), sep="\n", flush=True)
    if count := len(findings.problems):
        raise TwopflError(f"{count:,} {'problem' if count == 1 else 'problems'} would stop a run.")
    print("No problems.")
