"""Serves the page on loopback until it is interrupted."""

import logging
import os
import secrets
import socket
import threading
import webbrowser
from contextlib import suppress

import uvicorn

from twopfl_flwr.errors import TwopflError
from twopfl_flwr.labelling.app import LOOPBACK, build_app
from twopfl_flwr.labelling.worklist import Worklist

log = logging.getLogger(__name__)


def serve(worklist: Worklist, port: int, open_browser: bool) -> None:
    token = secrets.token_urlsafe(24)
    config = uvicorn.Config(
        build_app(worklist, token), log_level="warning", ws="none", lifespan="off"
    )
    with _listen(port) as listener, suppress(KeyboardInterrupt):
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/{token}/"
        log.info("%s\nOpen %s\nEach answer is saved at once. Ctrl-C stops.", _tally(worklist), url)
        if open_browser:
            # Some browsers keep the caller waiting until they are closed.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        uvicorn.Server(config).run([listener])
    log.info("%s %s", _tally(worklist), worklist.next_step)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise TwopflError(
            f"Cannot listen on port {port} ({os.strerror(error.errno or 0)}). "
            "Choose another --port, or leave it out."
        ) from error


def _tally(worklist: Worklist) -> str:
    labels = worklist.labels().values()
    answered = sum(label in worklist.choices for label in labels)
    return f"{worklist.path}: {answered:,} of {len(labels):,} images are answered."
