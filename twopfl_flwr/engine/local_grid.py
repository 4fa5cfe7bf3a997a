"""A Flower Grid inside this process. Its nodes run on threads, which PyTorch lets overlap."""

import itertools
from collections.abc import Iterable
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from twopfl_flwr.engine.flower_internals import Run, become_server, set_message_id

_FIRST_NODE_ID = 2  # Flower gives 1 to the server.
_PULL_SECONDS = 1.0


class LocalGrid(Grid):
    def __init__(self, app: ClientApp, nodes: int, workers: int) -> None:
        self._app = app
        self._run = become_server()
        self._contexts = {
            node: Context(
                self._run.run_id,
                node,
                {"partition-id": index, "num-partitions": nodes, "workers": workers},
                RecordDict(),
                {},
            )
            for index, node in enumerate(range(_FIRST_NODE_ID, _FIRST_NODE_ID + nodes))
        }
        self._executor = ThreadPoolExecutor(workers, "client")
        self._pending: dict[str, Future[Message]] = {}
        self._ids = map(str, itertools.count(1))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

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
        ids = []
        for message, key in zip(messages, self._ids, strict=False):
            set_message_id(message, key)
            context = self._contexts[message.metadata.dst_node_id]
            self._pending[key] = self._executor.submit(self._app, message, context)
            ids.append(key)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Waits a moment for a first reply, so that callers lose no time to polling."""
        return self._collect(list(message_ids), _PULL_SECONDS, FIRST_COMPLETED)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self._collect(self.push_messages(messages), timeout, ALL_COMPLETED)

    def _collect(self, ids: list[str], timeout: float | None, until: str) -> list[Message]:
        done = wait([self._pending[key] for key in ids], timeout, until).done
        return [self._pending.pop(key).result() for key in ids if self._pending[key] in done]
