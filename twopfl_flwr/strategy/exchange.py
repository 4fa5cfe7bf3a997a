"""One exchange with the clients: its messages, and the sums of its valid replies."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from flwr.app import Error, Message, MessageType, RecordDict
from numpy.typing import NDArray

from twopfl_flwr import statistics
from twopfl_flwr.learning.network import fingerprint
from twopfl_flwr.messages import Profile, Weights, to_record, weights_in
from twopfl_flwr.methods import Update
from twopfl_flwr.statistics import Declared, Floats, Statistics
from twopfl_flwr.strategy.clients import ClientManager
from twopfl_flwr.strategy.requests import Requests
from twopfl_flwr.strategy.survey import Attachments
from twopfl_flwr.strategy.transport import TIMED_OUT

# Far beyond any trained weight or variance, and far below where float32 overflows.
_LARGEST_WEIGHT = 1e9


@dataclass(frozen=True)
class _Sent:
    client: Profile
    asked: Declared
    message: Message


class InvalidReply(Exception):
    """Says why a reply is dropped, in our own words and never the sender's."""


class Exchange:
    def __init__(
        self,
        requests: Requests,
        clients: ClientManager,
        trains: dict[int, bool],
        weights: Weights,
        frozen: Weights,
        attachments: Attachments,
    ) -> None:
        """`trains` has each node that is present, in the order to send in."""
        self.method, self.task, self.weights = requests.method, requests.task, weights
        self._clients, self._sent = clients, dict[int, _Sent]()
        self.totals: Statistics = {}
        self.bytes = 0  # Of weights, in either direction.
        trained_only = {"weights": to_record(weights)}
        whole, frozen_fingerprint = (
            trained_only | {"frozen": to_record(frozen)},
            fingerprint(frozen),
        )
        for node, train in trains.items():
            client = clients.present[node]
            declared = requests.of(client, train)
            self.totals = self.totals or statistics.zeros(declared)
            if asked := {name: one for name, one in declared.items() if one.limit}:
                task = self.task.but(statistics=asked, train=train, fingerprint=client.fingerprint)
                # A client whose model is built with the same frozen weights needs no copy.
                has_frozen = client.frozen == frozen_fingerprint or not len(frozen)
                content = task.pack(**(trained_only if has_frozen else whole), **attachments(node))
                kind = MessageType.TRAIN if train else MessageType.EVALUATE
                self._sent[node] = _Sent(client, asked, Message(content, node, kind))
                self.bytes += weights.nbytes + (0 if has_frozen else frozen.nbytes)
        self.missing = {*clients.absent(), *(sent.client.name for sent in self._sent.values())}
        self.sound = len(trains) - len(self._sent)  # Clients that are present and have not failed.
        self.trained: list[Profile] = []
        self.hits_by_site: dict[str, Floats | None] = {}

    @property
    def messages(self) -> list[Message]:
        return [sent.message for sent in self._sent.values()]

    def read(self, replies: Iterable[Message], variances: NDArray[np.bool_]) -> Iterator[Update]:
        """Yields the valid updates, and lets go of each reply once it is added."""
        for node, reply in self._in_order_sent(replies):
            sent = self._sent[node]
            if reply.has_error():
                self._clients.failed(node, reply)
                continue
            self.bytes += self.weights.nbytes * ("weights" in reply.content)
            try:
                values, weights = validate(reply.content, sent.asked, variances)
            except InvalidReply as reason:
                self._clients.drop(node, str(reason))
                continue
            self.missing.discard(sent.client.name)
            self.sound += 1
            statistics.add(self.totals, values)
            self.hits_by_site[sent.client.name] = values.get("test")
            if weights is not None:
                self.trained.append(sent.client)
                yield Update(sent.client, weights, float(values["weight"]))

    def _in_order_sent(self, replies: Iterable[Message]) -> Iterator[tuple[int, Message]]:
        """So that the order of arrival changes no sum. One that never comes has timed out."""
        # Flower answers for a dead node under its own id, so the message's id goes first.
        nodes = {sent.message.metadata.message_id: node for node, sent in self._sent.items()}
        nodes.pop("", None)
        coming, early = iter(replies), dict[int, Message]()
        for due, sent in self._sent.items():
            while due not in early and (reply := next(coming, None)):
                about = reply.metadata
                early[nodes.get(about.reply_to_message_id, about.src_node_id)] = reply
            if due not in early:
                early[due] = Message(Error(TIMED_OUT), reply_to=sent.message)
            yield due, early.pop(due)


def validate(
    content: RecordDict, asked: Declared, variances: NDArray[np.bool_]
) -> tuple[Statistics, Weights | None]:
    try:
        values = statistics.unpack(content.metric_records["statistics"], asked)
        weights = weights_in(content) if values.get("weight") else None
    except Exception as error:  # Whatever a reply holds, it must not end the run.
        raise InvalidReply("its reply is malformed, or its counts are impossible") from error
    if weights is None:
        if "weights" in content:
            raise InvalidReply("its update has no weight")
        return values, None
    # A wrapping strategy's arithmetic may have widened them.
    if weights.shape != variances.shape or weights.dtype not in (np.float32, np.float64):
        raise InvalidReply("its weights have the wrong shape or type")
    if not -_LARGEST_WEIGHT < weights.min() <= weights.max() < _LARGEST_WEIGHT:  # NaN fails too.
        raise InvalidReply("its weights hold NaN, infinity or huge values")
    if (weights[variances] < 0).any():
        raise InvalidReply("its weights hold a negative variance")
    return values, weights
