"""The process that runs a job's ClientApp on its messages, one after another."""

import importlib
import multiprocessing
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Context, Message

from twopfl_flwr.deploy.code import PACKAGE
from twopfl_flwr.flower_internals import parse, serialise
from twopfl_flwr.host import stop_with_parent


class Worker:
    """A forked process. It keeps its data, model and CUDA graph from message to message.

    Only its parent talks to the server, so a crash sends no partial reply.
    """

    def __init__(self, code: Path | None) -> None:
        """It runs the approved `code` in that folder, or else the site's own."""
        forking = multiprocessing.get_context("fork")
        self._pipe, pipe = forking.Pipe()
        self._process = forking.Process(target=_work, args=(code, pipe))
        with pipe:
            self._process.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def give(self, message: Message, context: Context) -> None:
        with suppress(ConnectionError):  # It has died, which `answer` shows.
            _send(self._pipe, message, context)

    def wait(self, seconds: float) -> bool:
        """Whether it has answered or died."""
        return self._pipe.poll(seconds) or not self._process.is_alive()

    def answer(self) -> tuple[Message, Context] | None:
        """The reply and the node's new context, or None if it died first."""
        try:
            if self._pipe.poll():
                return _receive(self._pipe)
        except (EOFError, OSError):
            self._process.join()
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _work(code: Path | None, pipe: Connection) -> None:
    stop_with_parent(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if code:
        sys.path.insert(0, str(code))
        for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
            del sys.modules[name]
    while True:
        message, context = _receive(pipe)
        _send(pipe, importlib.import_module(f"{PACKAGE}.client_app").app(message, context), context)


def _send(pipe: Connection, message: Message, context: Context) -> None:
    # Not pickled, as the two ends may have different versions of the package's classes.
    for part in serialise(message, context):
        pipe.send_bytes(part)


def _receive(pipe: Connection) -> tuple[Message, Context]:
    return parse(pipe.recv_bytes(), pipe.recv_bytes())
