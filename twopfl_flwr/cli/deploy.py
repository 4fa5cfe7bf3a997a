"""`twopfl deploy`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from twopfl_flwr.cli.arguments import AddParser, device, path, positive

_SERVER, _SITE = "the coordinator's folder", "the site's folder"


def add_commands(add: AddParser) -> None:
    deploy = add(
        "deploy", help="set up and start a server and its sites", epilog="See docs/deployment.md."
    )
    actions = deploy.add_subparsers(required=True, metavar="ACTION", dest="action")
    deploy.set_defaults(command=_deploy)

    def action(name: str, folder: str, summary: str) -> ArgumentParser:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.add_argument("folder", type=path, help=folder)
        return parser

    init = action("init", _SERVER, "coordinator: make the certificates")
    init.add_argument("--address", required=True, metavar="HOST[:PORT]", help="as sites reach it")
    init.add_argument("--sites", nargs="+", default=[], metavar="NAME", help="add these too")

    add_site = action("add", _SERVER, "coordinator: register a site, and write its invitation")
    add_site.add_argument("name")
    add_site.add_argument("--key", type=path, help="the site's own site.pub; else a key is made")

    action("revoke", _SERVER, "coordinator: shut a site out, at once").add_argument("name")

    server = action("server", _SERVER, "coordinator: run the server")
    server.add_argument("--listen", metavar="ADDRESS", help="one network interface, instead of all")
    action("stop", _SERVER, "coordinator: stop the jobs that are running")
    action("key", _SITE, "site: make its own key, so that no private key travels")

    check = action("check", _SITE, "site: check its connection, version, data, disk and device")
    check.add_argument("--classes", nargs="+", metavar="NAME", help="the coordinator's classes")
    check.add_argument("--size", type=positive, help="the coordinator's dataset.size")
    site = action("site", _SITE, "site: take part")
    preview = action("preview", _SITE, "site: show what a job would send")
    preview.add_argument("--job", metavar="HASH", help="one that is waiting for approval")
    preview.add_argument("settings", nargs="*", metavar="key=value", help="as for `twopfl run`")
    for parser in (check, site, preview):
        _add_site_options(parser)
    for parser in (server, site):
        parser.add_argument("--print", action="store_true", help="print the commands instead")

    approve = action("approve", _SITE, "site: list the jobs that wait for it, or approve one")
    approve.add_argument("hash", nargs="?")
    approve.add_argument("--withdraw", action="store_true", help="take that approval back")
    audit = action("audit", _SITE, "site: sum up what has left it")
    audit.add_argument("--against", type=path, metavar="FILE", help="a run's replies.jsonl")

    action("status", "either's folder", "show who is online; fails if this server or site is not")


def _add_site_options(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=path, required=True, help="a folder of images, or an .npz")
    parser.add_argument(
        "--partition",
        type=_partition,
        metavar="I/N",
        help="serve part I of N, from 0, of a public data set that --data holds or will hold",
    )
    parser.add_argument("--device", type=device, default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=positive, help="CPU threads; by default, one a core")


def _deploy(arguments: Namespace) -> None:
    from twopfl_flwr.deploy import actions

    getattr(actions, arguments.action)(arguments)


def _partition(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
        raise ArgumentTypeError("write I/N with I below N, such as 0/3")
    return int(match[1]), int(match[2])
