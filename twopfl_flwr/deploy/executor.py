"""Runs a site's ClientApp in place of `flower-superexec`, on internals of the pinned Flower.

That starts Python afresh for each message, and importing PyTorch then takes longer than a round's
training. This imports it once, and forks. Each message still gets a process of its own.
"""

import importlib
import multiprocessing
import os
import sys
import time
from contextlib import suppress

import httpx
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import run_clientapp

_POLL_SECONDS = 0.1
_PACKAGE = "twopfl_flwr"


def serve(address: str) -> None:
    importlib.import_module(f"{_PACKAGE}.client.handlers")  # For the libraries that it imports.
    node = RuntimeHttpClient.from_server_address(address, True, None, [])
    request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    forking = multiprocessing.get_context("fork")
    while True:
        with suppress(httpx.ConnectError):  # The node has not started yet.
            if token := node.AcquireTask(request).token:
                forking.Process(target=_answer, args=(address, token, os.getpid())).start()
        multiprocessing.active_children()  # Reaps those that have ended.
        time.sleep(_POLL_SECONDS)


def _answer(address: str, token: str, parent: int) -> None:
    # The job brings the coordinator's version of the package, so that all sites run the same.
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]
    run_clientapp(address, token, True, parent_pid=parent, runtime_dependency_install=False)


if __name__ == "__main__":
    serve(sys.argv[1])
