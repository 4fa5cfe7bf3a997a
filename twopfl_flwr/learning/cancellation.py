"""Lets long work on another thread stop with the job. Signals reach only the main thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_event: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


class Cancelled(BaseException):
    """Like KeyboardInterrupt, it is not a failure to be caught and reported."""


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    token = _event.set(event)
    try:
        yield
    finally:
        _event.reset(token)


def stop_if_cancelled() -> None:
    if (event := _event.get()) and event.is_set():
        raise Cancelled
