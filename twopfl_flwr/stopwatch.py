"""Adds up where the time goes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Stopwatch:
    """Counts the calling thread's processor time, so that sharing a core inflates nothing."""

    def __init__(self, seconds: dict[str, float] | None = None) -> None:
        self.seconds = {} if seconds is None else seconds

    def add(self, seconds: Mapping[str, float]) -> None:
        for activity, spent in seconds.items():
            self.seconds[activity] = self.seconds.get(activity, 0) + spent

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Time that an inner `timing` takes counts for that one alone."""
        start, before = time.thread_time(), sum(self.seconds.values())
        yield
        inner = sum(self.seconds.values()) - before
        self.add({activity: max(0, time.thread_time() - start - inner)})
