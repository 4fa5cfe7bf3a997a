"""Threads that feed a GPU take turns.

PyTorch releases the GIL for every operation, and one on a GPU takes less time to launch than the
GIL takes to change hands. So one thread runs at a time, until it has to wait for its stream.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_lock = threading.Lock()
_has_turn = ContextVar("turn", default=False)


@contextmanager
def turn() -> Iterator[None]:
    with _lock:
        token = _has_turn.set(True)
        try:
            yield
        finally:
            _has_turn.reset(token)


@contextmanager
def aside() -> Iterator[None]:
    """Lets the other threads go on, if it is this one's turn."""
    if not _has_turn.get():
        yield
        return
    _lock.release()
    try:
        yield
    finally:
        _lock.acquire()
