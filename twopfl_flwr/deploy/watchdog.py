"""Ends a deployment's ServerApp process when its job ends.

Flower detaches that process, and leaves it retrying for a minute after the SuperLink has died.
Meanwhile it would keep the run's folder locked, and `twopfl deploy stop` could not reach it.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from twopfl_flwr.deploy.control import Control, connect
from twopfl_flwr.deploy.folders import ServerFolder

_CHECK_SECONDS = 1


@contextmanager
def watchdog(folder: ServerFolder, run: int) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        with connect(folder.port() or 0, folder.authority, folder.secret()) as control:
            while not done.wait(_CHECK_SECONDS):
                if _has_ended(control, run) and not done.is_set():
                    os._exit(1)  # A run's files are written so that this loses one round at most.

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _has_ended(control: Control, run: int) -> bool:
    try:
        return run not in control.unfinished()
    except httpx.HTTPError as error:
        # A SuperLink that is only busy still accepts connections.
        return isinstance(error, httpx.ConnectError)
