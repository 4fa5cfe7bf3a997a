"""Answers a site's messages, in place of `flower-superexec`.

Flower's executor starts a new Python for each message, and would install and import any bundle.
Here a job keeps one `Worker`, and each message and reply passes the `Gate`.
"""

import importlib
import logging
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict

from twopfl_flwr.deploy.code import installed
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.gate import ClientTask, Gate
from twopfl_flwr.deploy.link import JobEnded, Link, NotLetIn
from twopfl_flwr.deploy.worker import Worker
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import Failure
from twopfl_flwr.privacy.policy import Refusal

log = logging.getLogger(__name__)
_CHECK_SECONDS = 2
# What each worker would otherwise import again. The handlers bring PyTorch.
_PRELOADED = (
    *("twopfl_flwr.client_app", "twopfl_flwr.client.handlers"),
    *("scipy.optimize", "scipy.ndimage", "scipy.sparse.csgraph"),
)


def preload() -> None:
    installed()  # Hashed now, as it is what this process loads.
    for module in _PRELOADED:
        importlib.import_module(module)


class Executor:
    """There is one worker at a time, so that jobs which overlap need no more memory than one."""

    def __init__(self, link: Link, folder: SiteFolder, node_config: dict[str, str | int]) -> None:
        self._link, self._gate = link, Gate(folder)
        self._config = node_config | {"folder": str(folder.path)}
        self._states: dict[int, RecordDict] = {}  # Of each run's `Context`. They outlive a worker.
        self._worker: Worker | None = None
        self._job: tuple[int, str] = 0, ""  # The worker's run, and the hash of its code.
        self._checked = time.monotonic()

    def close(self) -> None:
        """Ends the worker. The next message starts another."""
        if self._worker:
            self._worker.close()
            self._worker = None

    def step(self) -> None:
        """Answers the next message, if one comes within a few seconds."""
        with suppress(JobEnded):
            if message := self._link.receive():
                self._link.send(self._answer(message))
                self._checked = time.monotonic()
        if time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            for run in list(filter(self._link.has_ended, self._states)):
                del self._states[run]
                if run == self._job[0]:
                    self.close()

    def _answer(self, message: Message) -> Message:
        """The one way out of a site."""
        try:
            reply = self._work(message)
        except (JobEnded, NotLetIn):
            raise
        except TwopflError as error:
            self._gate.report(error)
            reply = Error(error.code if isinstance(error, Refusal) else Failure.DATA)
        except Exception:
            log.exception("This site could not answer")
            reply = Error(Failure.UNEXPECTED)
        if isinstance(reply, Error):
            if message.metadata.run_id == self._job[0]:
                self.close()  # It may still be at work, or have left its GPU unusable.
            reply = Message(Error(reply.code), reply_to=message)  # Whichever code ran, no text.
        try:
            self._gate.release(reply)
        except TwopflError as error:  # What cannot be recorded is not sent.
            self._gate.report(error)
            return Message(Error(Failure.DATA), reply_to=message)
        return reply

    def _work(self, message: Message) -> Message | Error:
        run = message.metadata.run_id
        state = self._states.setdefault(run, RecordDict())
        context = Context(run, self._link.node, dict(self._config), state, {})
        admitted = self._gate.admit(ClientTask(message, context, partial(self._link.bundle, run)))
        worker = self._worker_for((run, admitted.hash), admitted.folder)
        worker.give(message, context)
        while not worker.wait(_CHECK_SECONDS):
            self._gate.check_limits()
            if self._link.has_ended(run):
                log.info("The job has ended at the server, so this site has stopped working on it")
                self.close()
                raise JobEnded
        if not (answer := worker.answer()):
            return _crash(worker)
        reply, self._states[run] = answer[0], answer[1].state
        if reply.has_error():
            return reply.error
        fresh = Message(reply.content, reply_to=message)
        fresh.metadata.ttl = message.metadata.ttl  # The server may read a slower site's first.
        return fresh

    def _worker_for(self, job: tuple[int, str], code: Path | None) -> Worker:
        if not (self._worker and self._worker.exit_code is None and self._job == job):
            self.close()
            with self._link.between_heartbeats:
                self._worker, self._job = Worker(code), job
        return self._worker


def _crash(worker: Worker) -> Error:
    if worker.exit_code == -signal.SIGKILL:
        log.error(
            "This site's worker was killed, most likely for lack of memory. Free some, raise the "
            "container's limit, or ask the coordinator to lower recipe.batch_size."
        )
        return Error(Failure.KILLED)
    log.error("This site's worker crashed, with exit code %s.", worker.exit_code)
    return Error(Failure.UNEXPECTED)
