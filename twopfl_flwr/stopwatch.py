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
        start = time.thread_time()
        yield
        self.add({activity: time.thread_time() - start})
