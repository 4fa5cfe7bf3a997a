"""A real deployment on this machine, through the commands that users type. Tests use it too."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.offline import BIN, flower_environment

TWOPFL = str(BIN / "twopfl")


def wait_until(condition: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting after {seconds} s")
        time.sleep(0.1)


class Hosts:
    """Starts named processes in one folder. Each writes to NAME.log there."""

    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self.folder, self.environment = folder, environment
        self.processes: dict[str, subprocess.Popen] = {}

    def start(self, name: str, *words: object, inside: Sequence[str] = ()) -> subprocess.Popen:
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*inside, *map(str, words)],
                cwd=self.folder,
                env=self.environment,
                stdout=log,
                stderr=log,
            )
        return self.processes[name]

    def run(self, *words: object, inside: Sequence[str] = ()) -> subprocess.CompletedProcess:
        return subprocess.run(
            [*inside, *map(str, words)],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1800,
        )

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def await_line(self, name: str, text: str, seconds: float = 180) -> None:
        with suppress(TimeoutError):
            wait_until(lambda: text in self.log(name) or self.processes[name].poll(), seconds)
        if text not in self.log(name):
            raise TimeoutError(f"{name} never said {text!r}:\n{self.log(name)}")

    def descendants(self, name: str, word: str = "") -> list[psutil.Process]:
        """The live ones with this word in their command, parents first."""
        found = []
        for process in psutil.Process(self.processes[name].pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if (command := " ".join(process.cmdline())) and word in command:
                    found.append(process)
        return found

    def kill(self, name: str) -> None:
        """As a power cut would: it and all that it started, with no chance to say goodbye."""
        process = psutil.Process(self.processes[name].pid)
        family = [process, *process.children(recursive=True)]
        for sign in (signal.SIGSTOP, signal.SIGKILL):
            for member in family:
                with suppress(ProcessLookupError):
                    os.kill(member.pid, sign)
        self.processes[name].wait()

    def stop(self, name: str) -> None:
        self.processes[name].terminate()
        self.processes[name].wait()


@contextmanager
def hosts(folder: Path) -> Iterator[Hosts]:
    with flower_environment() as environment:
        yield Hosts(folder, environment)


@contextmanager
def namespaces(names: Sequence[str]) -> Iterator[dict[str, tuple[list[str], str]]]:
    """For each name, the words that enter its network namespace, and its address. Needs root.

    They are joined by a bridge in the first one, and none has a route to anywhere else.
    """

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    spaces, made = [f"twopfl-{os.getpid()}-{name}" for name in names], []
    try:
        for number, space in enumerate(spaces):
            ip(f"netns add {space}")
            made.append(space)
            if number:
                ip(f"-n {space} link add wire type veth peer name wire{number} netns {spaces[0]}")
                ip(f"-n {spaces[0]} link set wire{number} master wire up")
            else:
                ip(f"-n {space} link add wire type bridge")
            ip(f"-n {space} address add 10.77.0.{number + 1}/24 dev wire")
            ip(f"-n {space} link set wire up")
            ip(f"-n {space} link set lo up")
        yield {
            name: (["ip", "netns", "exec", space], f"10.77.0.{number + 1}")
            for number, (name, space) in enumerate(zip(names, spaces, strict=True))
        }
    finally:
        for space in made:
            ip(f"netns delete {space}")
