"""Answers a site's messages in place of `flower-superexec`, on internals of the pinned Flower.

That starts Python afresh for each message, and importing PyTorch then takes longer than a round's
training. This imports it once, and forks a worker for each message.

A SuperNode hears nothing from the server until it has a reply to send. So the executor itself asks
whether the job still runs, and replies for a worker that was stopped or killed.
"""

import importlib
import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
from flwr.app import Context, Error, Message
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from twopfl_flwr.console import show_log
from twopfl_flwr.deploy import fleet
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.worker import Worker
from twopfl_flwr.messages import Failure

log = logging.getLogger("twopfl_flwr.deploy.executor")  # Its __name__ is __main__.
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 2


def serve(address: str, folder: SiteFolder) -> None:
    show_log()
    importlib.import_module("twopfl_flwr.client.handlers")  # For the libraries that it imports.
    node = RuntimeHttpClient.from_server_address(address, True, None, [])
    request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    while True:
        with suppress(httpx.ConnectError):  # The node has not started yet.
            if token := node.AcquireTask(request).token:
                _answer(address, token, folder)
        time.sleep(_POLL_SECONDS)


def _answer(address: str, token: str, folder: SiteFolder) -> None:
    credentials = [RuntimeTokenHttpInterceptor(token)]
    with RuntimeHttpClient.from_server_address(address, True, None, credentials) as node:
        try:
            with _heartbeats(node):
                message, context, run, bundle = pull_task_input(node)
        except httpx.HTTPStatusError:
            return  # The node gave the message up, as when its job stops during the download.
        # No thread runs during the fork, or the worker could inherit a lock that is held.
        with closing(Worker(message, context, run, bundle)) as worker, _heartbeats(node):
            answer = _supervise(worker, folder, context)
        if isinstance(answer, Error):
            answer = Message(answer, reply_to=message), context
        reply, context = answer
        push_message(node, reply, context)
        push_task_output(node, context, SubStatus.COMPLETED, "")


@contextmanager
def _heartbeats(node: RuntimeHttpClient) -> Iterator[None]:
    """The node gives a message up after a minute without one."""
    sender = HeartbeatSender(make_task_heartbeat_fn_http(node))
    sender.start()
    try:
        yield
    finally:
        if sender.is_running:
            sender.stop()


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
