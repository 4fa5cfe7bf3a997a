"""One exchange with the clients: its messages, and the sums of its valid replies."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Error, Message, RecordDict
from numpy.typing import NDArray

from twopfl_flwr import statistics
from twopfl_flwr.messages import Profile, Question, Weights, weight_bytes, weights_in
from twopfl_flwr.methods import Update
from twopfl_flwr.statistics import Declared, Statistics
from twopfl_flwr.strategy.clients import ClientManager
from twopfl_flwr.strategy.transport import TIMED_OUT

# Far beyond any trained weight or variance, and far below where float32 overflows.
_LARGEST_WEIGHT = 1e9
_NO_WEIGHTS = np.zeros(0, bool)


@dataclass(frozen=True)
class Errand:
    """What one node is to be sent. Every node's statistics have the same names and shapes."""

    kind: str  # The message's type.
    body: Question
    arrays: Callable[[], dict[str, ArrayRecord]]  # Not called if nothing is asked of the node.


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
        clients: ClientManager,
        errands: dict[int, Errand],
        variances: NDArray[np.bool_] = _NO_WEIGHTS,
    ) -> None:
        """`errands` has each node that is present, in the order to send in.

        `variances` marks those among the weights that an update holds.
        """
        self._clients, self._variances, self._sent = clients, variances, dict[int, _Sent]()
        self.totals: Statistics = {}
        self.bytes = 0  # Of weights, in either direction.
        for node, errand in errands.items():
            client, declared = clients.present[node], errand.body.statistics
            self.totals = self.totals or statistics.zeros(declared)
            if asked := {name: one for name, one in declared.items() if one.limit}:
                body = errand.body.but(statistics=asked, fingerprint=client.fingerprint)
                content = body.pack(**errand.arrays())
                self._sent[node] = _Sent(client, asked, Message(content, node, errand.kind))
                self.bytes += weight_bytes(content)
        self.missing = {*clients.absent(), *(sent.client.name for sent in self._sent.values())}
        self.sound = len(errands) - len(self._sent)  # Clients that are present and have not failed.
        self.answered: list[Profile] = []
        self.trained: list[Profile] = []
        self.by_site: dict[str, Statistics] = {}

    @property
    def messages(self) -> list[Message]:
        return [sent.message for sent in self._sent.values()]

    def read(self, replies: Iterable[Message]) -> Iterator[Update]:
        """Yields the valid updates, and lets go of each reply once it is added."""
        for node, reply in self._in_order_sent(replies):
            sent = self._sent[node]
            if reply.has_error():
                self._clients.failed(node, reply)
                continue
            self.bytes += 4 * len(self._variances) * ("weights" in reply.content)
            try:
                values, weights = validate(reply.content, sent.asked, self._variances)
            except InvalidReply as reason:
                self._clients.drop(node, str(reason))
                continue
            self.missing.discard(sent.client.name)
            self.sound += 1
            self.answered.append(sent.client)
            statistics.add(self.totals, values)
            self.by_site[sent.client.name] = {
                name: array for name, array in values.items() if sent.asked[name].by_site
            }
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
