"""`twopfl label`."""

from argparse import ArgumentTypeError, Namespace

from twopfl_flwr.cli.arguments import AddParser, path


def add_commands(add: AddParser) -> None:
    label = add(
        "label",
        help="label the images of a label-next list, in your browser",
        epilog="See docs/labelling.md.",
    )
    label.add_argument(
        "path", type=path, metavar="PATH", help="a site's folder, or a label-next list"
    )
    label.add_argument(
        "--images", type=path, metavar="DIR", help="the site's folder, if the list is elsewhere"
    )
    label.add_argument("--port", type=_port, default=0, help="by default, any that is free")
    label.add_argument("--no-browser", action="store_true", help="only print the page's address")
    label.set_defaults(command=_label)


def _label(arguments: Namespace) -> None:
    from twopfl_flwr.labelling.finding import find_list
    from twopfl_flwr.labelling.server import serve
    from twopfl_flwr.labelling.worklist import Worklist

    file = find_list(arguments.path)
    worklist = Worklist(file, arguments.images or file.parent)
    serve(worklist, arguments.port, open_browser=not arguments.no_browser)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65_535:
        raise ArgumentTypeError("give a whole number up to 65535")
    return int(text)
