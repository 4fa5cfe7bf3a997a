"""The process that runs a job's ClientApp on one message."""

import multiprocessing
import signal
import sys
from multiprocessing.connection import Connection

from flwr.app import Context, Message

from twopfl_flwr.flower_internals import ClientTask, parse_reply, run_client_app, serialise_reply
from twopfl_flwr.host import stop_with_parent

_PACKAGE = "twopfl_flwr"


class Worker:
    """A forked process. Only its parent talks to the node, so a crash sends no partial reply."""

    def __init__(self, task: ClientTask) -> None:
        forking = multiprocessing.get_context("fork")
        self._pipe, pipe = forking.Pipe(duplex=False)
        self._process = forking.Process(target=_work, args=(task, pipe))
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


def _work(task: ClientTask, pipe: Connection) -> None:
    stop_with_parent(signal.SIGKILL)
    # Import the coordinator's version of the package from the bundle, so that all sites run one.
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]
    reply = run_client_app(task)
    # Not pickled, as the parent has another version of the package's classes.
    for part in serialise_reply(reply, task.context):
        pipe.send_bytes(part)
