"""A Flower Grid inside this process. Nodes run on threads, since PyTorch releases the GIL."""

import itertools
import threading
from collections.abc import Iterable
from concurrent.futures import (
    ALL_COMPLETED,
    FIRST_COMPLETED,
    Future,
    ThreadPoolExecutor,
    wait,
)
from functools import lru_cache

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from twopfl_flwr.flower_internals import Run, become_server, set_message_id
from twopfl_flwr.learning.cancellation import Cancelled, cancelled_by

_FIRST_NODE_ID = 2  # Flower gives 1 to the server.
_PULL_SECONDS = 1.0


def _threads(workers: int) -> tuple[ThreadPoolExecutor, ThreadPoolExecutor]:
    return ThreadPoolExecutor(workers, "client"), ThreadPoolExecutor(1, "spare-client")


_kept_threads = lru_cache(maxsize=1)(_threads)


class LocalGrid(Grid):
    def __init__(
        self, app: ClientApp, nodes: int, workers: int, keep_threads: bool = False
    ) -> None:
        """With `keep_threads`, the next Grid of this size runs on the same threads."""
        self._app = app
        self._run = become_server()
        self._workers = workers
        trainers = min(nodes, workers + (workers > 1))
        self._contexts = {
            node: Context(
                self._run.run_id,
                node,
                {"partition-id": index, "num-partitions": nodes, "workers": trainers},
                RecordDict(),
                {},
            )
            for index, node in enumerate(range(_FIRST_NODE_ID, _FIRST_NODE_ID + nodes))
        }
        self._keep_threads = keep_threads
        self._executor, self._spare = (_kept_threads if keep_threads else _threads)(workers)
        self._closed = threading.Event()
        self._pending: dict[str, Future[Message]] = {}
        self._ids = map(str, itertools.count(1))

    def close(self) -> None:
        """Clients that are at work stop at their next batch."""
        self._closed.set()
        wait([answer for answer in self._pending.values() if not answer.cancel()])
        if not self._keep_threads:
            self._executor.shutdown(cancel_futures=True)
            self._spare.shutdown(cancel_futures=True)

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        batch = list(messages)
        ids = list(itertools.islice(self._ids, len(batch)))
        for message, key in zip(batch, ids, strict=True):
            set_message_id(message, key)
        # The last client gets a spare thread once the others have started. Otherwise it could end
        # up training alone while the other cores idle.
        last = batch.pop() if 1 < self._workers < len(batch) else None
        all_started = threading.Event()
        answers = [
            self._executor.submit(
                self._answer, message, all_started if message is batch[-1] else None
            )
            for message in batch
        ]
        if last:
            answers.append(self._spare.submit(self._answer_after, all_started, last))
        self._pending.update(zip(ids, answers, strict=True))
        return ids

    def _answer(self, message: Message, started: threading.Event | None = None) -> Message:
        if started:
            started.set()
        with cancelled_by(self._closed):
            return self._app(message, self._contexts[message.metadata.dst_node_id])

    def _answer_after(self, others_started: threading.Event, message: Message) -> Message:
        while not others_started.wait(_PULL_SECONDS):
            if self._closed.is_set():
                raise Cancelled
        return self._answer(message)

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> list[Message]:
        """Blocks briefly for the first reply, so that callers need not sleep between polls."""
        ids = message_ids if reply_to_message_ids is None else reply_to_message_ids
        return self._collect(
            list(self._pending if ids is None else ids), _PULL_SECONDS, FIRST_COMPLETED
        )

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self._collect(self.push_messages(messages), timeout, ALL_COMPLETED)

    def _collect(self, ids: list[str], timeout: float | None, until: str) -> list[Message]:
        done = wait([self._pending[key] for key in ids], timeout, until).done
        return [self._pending.pop(key).result() for key in ids if self._pending[key] in done]
