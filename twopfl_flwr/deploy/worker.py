"""The process that runs a job's ClientApp on one message."""

import importlib
import multiprocessing
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Context, Message

from twopfl_flwr.deploy.code import PACKAGE
from twopfl_flwr.flower_internals import ClientTask, parse_reply, serialise_reply
from twopfl_flwr.host import stop_with_parent


class Worker:
    """A forked process. Only its parent talks to the node, so a crash sends no partial reply."""

    def __init__(self, task: ClientTask, code: Path | None) -> None:
        """It runs the approved `code` in that folder, or else the site's own."""
        forking = multiprocessing.get_context("fork")
        self._pipe, pipe = forking.Pipe(duplex=False)
        self._process = forking.Process(target=_work, args=(task, code, pipe))
        with pipe:
            self._process.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def wait(self, seconds: float) -> bool:
        """Whether it has answered or died."""
        return self._pipe.poll(seconds) or not self._process.is_alive()

    def answer(self) -> tuple[Message, Context] | None:
        """The reply and the node's new context, or None if it died first."""
        try:
            if self._pipe.poll():
                return parse_reply(self._pipe.recv_bytes(), self._pipe.recv_bytes())
        except (EOFError, OSError):
            self._process.join()
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _work(task: ClientTask, code: Path | None, pipe: Connection) -> None:
    stop_with_parent(signal.SIGKILL)
    if code:
        sys.path.insert(0, str(code))
        for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
            del sys.modules[name]
    reply = importlib.import_module(f"{PACKAGE}.client_app").app(task.message, task.context)
    # Not pickled, as the parent may have another version of the package's classes.
    for part in serialise_reply(reply, task.context):
        pipe.send_bytes(part)
