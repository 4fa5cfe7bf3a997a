"""Flower's SuperLink, taking jobs only from whoever can read a secret file.

Its loopback port is open to every user of the machine, and a job's ServerApp runs under the
coordinator's account, where it could read the signing key.
"""

import sys
from pathlib import Path

from twopfl_flwr.deploy.long_poll import LongPoll
from twopfl_flwr.deploy.processes import Command, flower
from twopfl_flwr.flower_internals import run_superlink


def superlink_command(home: Path, secret: Path, *arguments: object, **variables: str) -> Command:
    """The `arguments` are those of `flower-superlink`."""
    module = "twopfl_flwr.deploy.superlink"
    return flower(sys.executable, home, "-P", "-m", module, secret, *arguments, **variables)


if __name__ == "__main__":
    run_superlink(Path(sys.argv.pop(1)), LongPoll)
