"""Runs the ClientApp on a site's messages, in place of `flower-superexec`.

Flower's executor starts a new Python for each message, and importing PyTorch takes longer than a
round's training. This one imports it once, and forks a worker for each message.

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
from twopfl_flwr.deploy.worker import Worker
from twopfl_flwr.flower_internals import ErrorCode, RuntimeClient
from twopfl_flwr.messages import Failure

log = logging.getLogger("twopfl_flwr.deploy.executor")  # Its __name__ is __main__.
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 2


def serve(address: str, folder: SiteFolder) -> None:
    show_log()
    importlib.import_module("twopfl_flwr.client.handlers")  # Preloads PyTorch for the workers.
    node = RuntimeClient(address)
    while True:
        with suppress(httpx.ConnectError):  # The node has not started yet.
            if token := node.acquire_token():
                _answer(address, token, folder)
        time.sleep(_POLL_SECONDS)


def _answer(address: str, token: str, folder: SiteFolder) -> None:
    with closing(RuntimeClient(address, token)) as node:
        try:
            with node.heartbeats():
                task = node.pull_task()
        except httpx.HTTPStatusError:
            return  # The node abandoned the task, as when its job stops during the download.
        task.context.node_config["folder"] = str(folder.path)
        # No thread runs during the fork, or the worker could inherit a lock that is held.
        with closing(Worker(task)) as worker, node.heartbeats():
            answer = _supervise(worker, folder, task.context)
        if isinstance(answer, Error):
            answer = Message(answer, reply_to=task.message), task.context
        node.push_reply(*answer)


def _supervise(
    worker: Worker, folder: SiteFolder, context: Context
) -> tuple[Message, Context] | Error:
    while not worker.wait(_CHECK_SECONDS):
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
