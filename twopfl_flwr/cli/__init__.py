"""The `twopfl` command. Subcommands import what they need, so that help and errors are quick."""

import argparse
import signal
import sys

from twopfl_flwr.cli import data, deploy, gpu, label, report, run
from twopfl_flwr.console import show_log
from twopfl_flwr.errors import TwopflError, explained_memory_errors

_SMALLER_MODEL = "Close other programs, or train with a lower dataset.size or model.min_size."
# What to do when memory runs out, for the commands that do not train.
_MEMORY_FIXES = {
    "check": "Lower --size, and train with the same dataset.size.",
    **dict.fromkeys(("predict", "evaluate"), f"{_SMALLER_MODEL} On a GPU, try --device cpu."),
    "export": _SMALLER_MODEL,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "twopfl",
        description="Federated image classification for sites with all, some or no labels.",
    )
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for module in (run, report, data, label, deploy, gpu):
        module.add_commands(commands.add_parser)

    # In `run a=1 -m b=2`, argparse leaves b=2 unparsed, as a flag splits the settings.
    arguments, more = parser.parse_known_args()
    if flags := [word for word in more if word.startswith("-")]:
        parser.error(f"unknown option {flags[0]}")
    if more and "settings" not in arguments:
        parser.error(f"unexpected {more[0]}")
    if more:
        arguments.settings += more
    show_log()
    # SIGTERM, as from a service manager, cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with explained_memory_errors(_MEMORY_FIXES.get(arguments.subcommand)):
            arguments.command(arguments)
    except TwopflError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
