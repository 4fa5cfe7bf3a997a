"""`twopfl report`."""

from argparse import Namespace

from twopfl_flwr.cli.arguments import AddParser, path
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import EXPORTS


def add_commands(add: AddParser) -> None:
    report = add("report", help="write report.html for a run or a sweep")
    report.add_argument("folder", type=path, metavar="DIR")
    report.add_argument(
        "--export",
        action="store_true",
        help=f"also write DIR/{EXPORTS}: figures as PDF and PNG, tables as CSV, Markdown and LaTeX",
    )
    report.set_defaults(command=_report)


def _report(arguments: Namespace) -> None:
    from twopfl_flwr.report.write import write_report

    written = write_report(arguments.folder, arguments.export)
    print(written.answer, written.path, sep="\n", flush=True)
    if written.problems:
        raise TwopflError("\n  ".join(["These runs were left out:", *written.problems]))
