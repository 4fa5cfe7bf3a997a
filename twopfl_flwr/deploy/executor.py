"""Runs the ClientApp on a site's messages, in place of `flower-superexec`.

Flower's executor starts a new Python for each message, and importing PyTorch takes longer than a
round's training. This one imports it once, and forks a worker for each message. Flower's would
also install and import any bundle; here each message and reply passes the `Gate`.

A SuperNode is not told when a job ends. So this executor asks the server, and sends an error reply
for a worker that was stopped or killed.
"""

import importlib
import logging
import signal
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
from flwr.app import Context, Error, Message

from twopfl_flwr.console import show_log
from twopfl_flwr.deploy import fleet
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.gate import Gate
from twopfl_flwr.deploy.worker import Worker
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.flower_internals import ErrorCode, RuntimeClient
from twopfl_flwr.messages import Failure
from twopfl_flwr.privacy.policy import Refusal

log = logging.getLogger("twopfl_flwr.deploy.executor")  # Its __name__ is __main__.
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 2


def serve(address: str, folder: SiteFolder) -> None:
    show_log()
    gate = Gate(folder)
    for module in ("client_app", "client.handlers"):  # Preloads them, and PyTorch, for the workers.
        importlib.import_module(f"twopfl_flwr.{module}")
    node = RuntimeClient(address, secret=folder.secret().read_bytes())
    while True:
        with suppress(httpx.ConnectError):  # The node has not started yet.
            if token := node.acquire_token():
                _answer(address, token, folder, gate)
        time.sleep(_POLL_SECONDS)


def _answer(address: str, token: str, folder: SiteFolder, gate: Gate) -> None:
    """The one way out of a site."""
    with closing(RuntimeClient(address, token=token)) as node:
        try:
            with node.heartbeats():
                task = node.pull_task()
        except httpx.HTTPStatusError:
            return  # The node abandoned the task, as when its job stops during the download.
        task.context.node_config["folder"] = str(folder.path)
        answer: tuple[Message, Context] | Error
        try:
            code = gate.admit(task)
            # No thread runs during the fork, or the worker could inherit a lock that is held.
            with closing(Worker(task, code)) as worker, node.heartbeats():
                answer = _supervise(worker, folder, gate, task.context)
        except TwopflError as error:
            gate.report(error)
            answer = Error(error.code if isinstance(error, Refusal) else Failure.DATA)
        except Exception:  # The node takes no other message until this one is answered.
            log.exception("This site could not answer")
            answer = Error(Failure.UNEXPECTED)
        if isinstance(answer, Error):
            answer = Message(answer, reply_to=task.message), task.context
        reply, context = answer
        if reply.has_error():  # Whichever code ran, no text leaves.
            reply = Message(Error(reply.error.code), reply_to=task.message)
        try:
            gate.release(reply)
        except TwopflError as error:  # What cannot be recorded is not sent.
            gate.report(error)
            reply = Message(Error(Failure.DATA), reply_to=task.message)
        node.push_reply(reply, context)


def _supervise(
    worker: Worker, folder: SiteFolder, gate: Gate, context: Context
) -> tuple[Message, Context] | Error:
    while not worker.wait(_CHECK_SECONDS):
        gate.check_limits()
        if fleet.has_ended(folder, context.node_id, context.run_id):
            log.info("The job has ended at the server, so this site has stopped working on it")
            return Error(ErrorCode.UNKNOWN)
    if answer := worker.answer():
        return answer
    if worker.exit_code == -signal.SIGKILL:
        log.error(
            "This site's worker was killed, most likely for lack of memory. Free some, raise the "
            "container's limit, or ask the coordinator to lower recipe.batch_size."
        )
        return Error(ErrorCode.CLIENT_APP_CRASHED)
    log.error("This site's worker crashed, with exit code %s.", worker.exit_code)
    return Error(Failure.UNEXPECTED)


if __name__ == "__main__":
    serve(sys.argv[1], SiteFolder(Path(sys.argv[2])))
