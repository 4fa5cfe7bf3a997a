"""The process that runs a job's ClientApp on one message, on internals of the pinned Flower."""

import multiprocessing
import signal
import sys
from multiprocessing.connection import Connection

from flwr.app import Context, Message
from flwr.cli.install import install_from_fab
from flwr.clientapp.utils import get_load_client_app_fn
from flwr.common import serde
from flwr.proto import message_pb2
from flwr.supercore.fab import Fab
from flwr.supercore.run import Run

from twopfl_flwr.host import stop_with_parent

_PACKAGE = "twopfl_flwr"


class Worker:
    """It talks to its parent alone, so it can die at any moment and leave no half-sent reply."""

    def __init__(self, message: Message, context: Context, run: Run, bundle: Fab) -> None:
        forking = multiprocessing.get_context("fork")
        self._pipe, pipe = forking.Pipe(duplex=False)
        self._process = forking.Process(target=_work, args=(message, context, run, bundle, pipe))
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
                reply = message_pb2.Message.FromString(self._pipe.recv_bytes())
                context = message_pb2.Context.FromString(self._pipe.recv_bytes())
                return serde.message_from_proto(reply), serde.context_from_proto(context)
        except (EOFError, OSError):
            self._process.join()
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _work(message: Message, context: Context, run: Run, bundle: Fab, pipe: Connection) -> None:
    stop_with_parent(signal.SIGKILL)
    # The job brings the coordinator's version of the package, so that all sites run the same.
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]
    install_from_fab(bundle.content, skip_prompt=True)
    load = get_load_client_app_fn(default_app_ref="", app_path=None, multi_app=True)
    reply = load(run.fab_id, run.fab_version, bundle.hash_str)(message, context)
    # Not pickled, as the parent has another version of the package's classes.
    pipe.send_bytes(serde.message_to_proto(reply).SerializeToString())
    pipe.send_bytes(serde.context_to_proto(context).SerializeToString())
