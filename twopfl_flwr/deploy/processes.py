"""Starts Flower's programs and nginx so that none outlives the command that started it."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import stop_with_parent
from twopfl_flwr.storage import explained

_STOP_SECONDS = 10
_BIN = Path(sys.executable).parent
TWOPFL = _BIN / "twopfl"


@dataclass(frozen=True)
class Command:
    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*variables, shlex.join(self.words)])


def flower(program: str, home: Path, *arguments: object, **variables: str) -> Command:
    """The command for a Flower program, with a private FLWR_HOME and no telemetry."""
    environment = {
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3",
        # Flower's programs start each other by name.
        "PATH": f"{_BIN}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        **loopback_without_proxy(),
    }
    return Command([program, *map(str, arguments)], environment | variables)


def loopback_without_proxy() -> dict[str, str]:
    """Variables that keep loopback calls away from a web proxy, which many hospitals set."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    hosts = ",".join(dict.fromkeys(filter(None, [*listed.split(","), "127.0.0.1", "localhost"])))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def open_log(path: Path) -> IO[str]:
    """Keeps the previous log, so that an automatic restart does not erase a crash's."""
    with explained(path):
        if path.exists():
            path.replace(path.with_suffix(".previous.log"))
        return path.open("w", buffering=1, encoding="utf-8")


@contextmanager
def running(
    command: Command, output: IO[Any] | int | None = None, stop: signal.Signals = signal.SIGTERM
) -> Iterator[subprocess.Popen[str]]:
    """Run the command in its own process group, and kill the whole group on exit."""
    process = subprocess.Popen(
        command.words,
        env=os.environ | {"PYTHONUNBUFFERED": "1"} | command.environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
        preexec_fn=lambda: stop_with_parent(stop),
    )
    with process:
        try:
            yield process
        finally:
            process.send_signal(stop)
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def locked(state: Path) -> Iterator[None]:
    try:
        lock = FileLock(state / "lock", blocking=False).acquire()
    except Timeout as error:
        raise TwopflError(f"{state.parent} is already running. Stop that one first.") from error
    with lock:
        yield


def is_running(state: Path) -> bool:
    try:
        with locked(state):
            return False
    except TwopflError:
        return True
