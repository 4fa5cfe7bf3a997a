"""The `twopfl` command. Subcommands import what they need, so that help and errors are quick."""

import argparse
import sys

from twopfl_flwr.errors import TwopflError

_RUN_HELP = """\
settings (all are in docs/configuration.md):
  dataset=   digits, mnist, fashion-mnist, emnist, medmnist or files
  dataset.root=, dataset.name=   where the data is; the EMNIST split or MedMNIST subset
  protocol=  poster, scarce, one-labelled, four-labelled or half-percent
  protocol.clients=, protocol.labels=   how many clients; how many labels, or what share
  method=    2pfl, labels-only, ideal, fedavg, pl-fl or lpl-fl
  recipe=    tuned or poster
  model=     compact, small, wide or resnet18
  rounds=[10,7,5]  seed=  device=  out=

examples:
  twopfl run
  twopfl run dataset=mnist protocol=scarce protocol.labels=120
  twopfl run -m method=2pfl,labels-only seed=0,1,2 out=runs/comparison
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        "twopfl",
        description="Federated image classification for sites with all, some or no labels.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="train a simulated federation",
        epilog=_RUN_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    run.add_argument("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    run.add_argument("settings", nargs="*", metavar="key=value")
    run.set_defaults(command=_run)

    # argparse leaves over the settings that follow a flag which itself follows settings.
    arguments, more = parser.parse_known_args()
    if flags := [word for word in more if word.startswith("-")]:
        parser.error(f"unknown option {flags[0]}; settings are written key=value")
    arguments.settings += more
    try:
        arguments.command(arguments)
    except TwopflError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.multirun:
        from twopfl_flwr.engine.sweep import sweep

        sweep(arguments.settings)
        return

    from twopfl_flwr.config.compose import compose
    from twopfl_flwr.config.schema import user_path
    from twopfl_flwr.run.folder import check_free

    settings = compose(arguments.settings)
    if settings.out:
        check_free(user_path(settings.out))

    from twopfl_flwr.engine.local import run_locally

    run_locally(settings)
