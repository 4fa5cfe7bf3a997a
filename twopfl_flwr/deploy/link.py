"""A site's connection to the SuperLink, as one of its nodes.

It stands in for `flower-supernode`, which looks for a message only every three seconds, hands it
on through a local port, and is not told when a job ends.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import httpx

from twopfl_flwr.deploy import fleet
from twopfl_flwr.deploy.credentials import private_key
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.flower_internals import HEARTBEAT_SECONDS, FleetClient, hasten_downloads

if TYPE_CHECKING:
    from flwr.app import Message

log = logging.getLogger(__name__)
RETRY_SECONDS = 2
_UNAVAILABLE = (502, 503, 504)


class NotLetIn(Exception):
    """The server does not take this site: it has restarted, or has revoked it."""


class JobEnded(Exception):
    pass


class Link(FleetClient):
    """While the server cannot be reached, a message and its reply wait."""

    def __init__(self, folder: SiteFolder) -> None:
        hasten_downloads()
        key = private_key(folder.key.read_bytes())
        super().__init__(fleet.url(folder), fleet.tls_context(folder), key, self._patiently)
        self._folder, self._closed = folder, threading.Event()
        self._is_waiting, self._quick_polls = False, 0
        # Hold it while forking, or the child could inherit a lock that a heartbeat has taken.
        self.between_heartbeats = threading.Lock()

    @contextmanager
    def online(self) -> Iterator[None]:
        with closing(self):
            try:
                self.activate()
            except (JobEnded, httpx.HTTPStatusError) as error:
                raise NotLetIn from error
            threading.Thread(target=self._beat, daemon=True).start()
            try:
                yield
            finally:
                self._closed.set()
                with self.between_heartbeats, suppress(httpx.HTTPError):
                    self.deactivate()

    def receive(self) -> "Message | None":
        """An older server holds no poll open, so polls that come back at once are spaced out."""
        time.sleep(min(max(self._quick_polls - 2, 0) / 100, 1))
        started = time.monotonic()
        message = super().receive()
        is_quick = message is None and time.monotonic() - started < 1
        self._quick_polls = self._quick_polls + 1 if is_quick else 0
        return message

    def has_ended(self, run: int) -> bool:
        """An unreachable server does not count: the network may be down."""
        try:
            self.check_run(run)
        except httpx.HTTPError as error:
            return _status(error) in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
        return False

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS / 4):
            with self.between_heartbeats, suppress(httpx.HTTPError):
                if not self._closed.is_set():
                    self.heartbeat()

    def _patiently[T](self, call: Callable[[], T]) -> T:
        while True:
            try:
                answer, self._is_waiting = call(), False
                return answer
            except httpx.HTTPError as error:
                if (status := _status(error)) == httpx.codes.UNAUTHORIZED:
                    raise NotLetIn from error
                if status == httpx.codes.FORBIDDEN:
                    raise JobEnded from error
                if status not in (None, *_UNAVAILABLE) or self._closed.wait(RETRY_SECONDS):
                    raise
                if (reason := fleet.unreachable(self._folder)) and not self._is_waiting:
                    self._is_waiting = True
                    log.info("Waiting for the server: %s", reason)


def _status(error: httpx.HTTPError) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
