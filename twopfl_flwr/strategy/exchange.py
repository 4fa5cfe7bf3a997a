"""One exchange with the clients: its messages, and the sums of its valid replies."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Error, Message, RecordDict
from numpy.typing import NDArray

from twopfl_flwr import statistics
from twopfl_flwr.errors import InvalidUpdate, MaskingError
from twopfl_flwr.messages import (
    Failure,
    Profile,
    Question,
    Weights,
    check_weights,
    weight_bytes,
    weights_in,
)
from twopfl_flwr.methods import Update
from twopfl_flwr.privacy import releases
from twopfl_flwr.privacy.secagg.masks import UPDATE
from twopfl_flwr.privacy.secagg.messages import MASKED, MASKING, UPDATES
from twopfl_flwr.privacy.secagg.server import SecureSum
from twopfl_flwr.statistics import Declared, Statistics
from twopfl_flwr.strategy.clients import ClientManager
from twopfl_flwr.strategy.transport import TIMED_OUT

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
    body: Question
    message: Message


class Exchange:
    def __init__(
        self,
        clients: ClientManager,
        errands: dict[int, Errand],
        variances: NDArray[np.bool_] = _NO_WEIGHTS,
        needs_labels: bool = False,
    ) -> None:
        """`errands` has each node that is present, in the order to send in.

        `variances` marks those among the weights that an update holds. With `needs_labels`, it
        does not stand without a client that has some.
        """
        self._clients, self._variances, self._needs_labels = clients, variances, needs_labels
        self._profiles = {node: clients.present[node] for node in errands}
        self._nodes = {client.name: node for node, client in self._profiles.items()}
        self._failed: set[int] = set()
        self._fault: str | None = None  # Of the masked sum as a whole.
        self.bytes = 0  # Of weights, in either direction.
        self.trained: list[Profile] = []
        self.by_site: dict[str, Statistics] = {}
        declared = (errand.body.statistics for errand in errands.values())
        self.totals = statistics.zeros(next(declared, {}))
        self._bodies = {
            node: body
            for node, errand in errands.items()
            if (body := as_sent(errand.body, self._profiles[node])).statistics
        }
        self.missing = {*clients.absent(), *(self._profiles[node].name for node in self._bodies)}
        self._sum = self._prepare_masks()
        self._sent: dict[int, _Sent] = {}
        for node, body in self._bodies.items():
            client, is_masked = self._profiles[node], bool(body.masked)
            if node not in clients.present:
                self._failed.add(node)
            elif not is_masked or (self._sum and client.name in self._sum.sharers):
                content = body.pack(**errands[node].arrays())
                if is_masked and self._sum:
                    content[MASKING] = self._sum.masking(client.name)
                self._sent[node] = _Sent(client, body, Message(content, node, errands[node].kind))
                self.bytes += weight_bytes(content)

    @property
    def messages(self) -> list[Message]:
        return [sent.message for sent in self._sent.values()]

    @property
    def awaited(self) -> list[str]:
        """Absent sites that were in this sum before. To take it again would expose them."""
        return self._sum.awaited if self._sum else []

    def read(self, replies: Iterable[Message]) -> Iterator[Update]:
        """Yields the valid updates, or under masks their mean. It lets go of each reply read."""
        for node, reply in self._in_order_sent(replies):
            if self._is_answer(node, reply):
                try:
                    yield from self._add(self._sent[node], reply.content)
                except InvalidUpdate as reason:
                    self._drop(self._sent[node].client.name, str(reason))
        # A sum that will be asked for again is not unmasked, or the two could be compared.
        if self._sum and self._sum.survivors and self._clients.suffice(*self._turnout()):
            try:
                yield from self._unmask(self._sum)
            except MaskingError as error:
                self._fault = str(error)

    def stands(self, number: int) -> bool:
        """Whether enough clients have answered. If not, it is to be sent again."""
        return self._clients.round_stands(number, *self._turnout(), self._fault)

    def _turnout(self) -> tuple[int, bool]:
        """How many clients have not failed, and whether all those with labels have."""
        sound = [client for node, client in self._profiles.items() if node not in self._failed]
        counted = self.trained if len(self._variances) and not self.awaited else sound
        return len(sound), self._needs_labels and not any(c.labelled for c in counted)

    def _add(self, sent: _Sent, content: RecordDict) -> Iterator[Update]:
        client, body = sent.client, sent.body
        in_clear = {name: one for name, one in body.statistics.items() if name not in body.masked}
        values, weights = validate(content, in_clear, self._variances)
        has_trained = weights is not None or "gradient" in body.statistics
        if body.masked and self._sum:
            self._sum.add(client.name, content)
            self.bytes += len(content.array_records[MASKED]["flat"].data)
            has_trained = bool(UPDATES & body.masked) and "trained" in content
        self.missing.discard(client.name)
        statistics.add(self.totals, values)
        self.by_site[client.name] = {n: array for n, array in values.items() if body.is_by_site(n)}
        self.trained += [client] * has_trained
        if weights is not None:
            self.bytes += weight_bytes(RecordDict({"weights": content["weights"]}))
            yield Update(client, weights, float(values["weight"]))

    def _prepare_masks(self) -> SecureSum | None:
        bodies = {self._profiles[n].name: body for n, body in self._bodies.items() if body.masked}
        if not bodies:
            return None
        gives = {name: sorted(body.masked) for name, body in bodies.items()}
        layout = {name: self.totals[name].shape for names in gives.values() for name in names}
        layout |= {UPDATE: self._variances.shape} if "weight" in layout else {}
        secure = SecureSum(next(iter(bodies.values())), layout, self._ask, self._drop)
        try:
            secure.prepare(gives)
        except MaskingError as error:
            self._fault = str(error)
            return None
        return secure

    def _unmask(self, secure: SecureSum) -> Iterator[Update]:
        sums, declared = secure.unmask(), Declared()
        weighted = sums.pop(UPDATE, None)
        for name in secure.survivors:
            for key, one in self._bodies[self._nodes[name]].statistics.items():
                before = declared[key].limit if key in declared else 0
                declared[key] = one.but(limit=before + one.limit, exact=False)
        try:
            statistics.checked(sums, declared)
            if weighted is not None and (weight := float(sums["weight"])):
                check_weights(mean := weighted / weight, self._variances)
                yield Update(self.trained[0], mean, weight)
        except (ValueError, IndexError, InvalidUpdate) as error:
            raise MaskingError("the unmasked sum is not valid, so a site is at fault") from error
        statistics.add(self.totals, sums)

    def _ask(
        self, kind: str, contents: Mapping[str, RecordDict]
    ) -> Iterator[tuple[str, RecordDict]]:
        nodes = [self._nodes[name] for name in contents]
        messages = [Message(one, n, kind) for one, n in zip(contents.values(), nodes, strict=True)]
        for node, reply in zip(nodes, self._clients.send(messages), strict=True):
            if self._is_answer(node, reply):
                yield self._profiles[node].name, reply.content

    def _is_answer(self, node: int, reply: Message) -> bool:
        if not reply.has_error():
            return True
        if reply.error.code == Failure.DIVERGED:
            self._drop(self._profiles[node].name, "it found NaN, infinity or huge values in it")
        else:
            self._failed.add(node)
            self._clients.failed(node, reply)
        return False

    def _drop(self, name: str, reason: str) -> None:
        self._failed.add(self._nodes[name])
        self._clients.drop(self._nodes[name], reason)

    def _in_order_sent(self, replies: Iterable[Message]) -> Iterator[tuple[int, Message]]:
        """So that the order of arrival changes nothing. One that never comes has timed out."""
        # An error that stands in for a reply may have the server's id, so the message's goes first.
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


def as_sent(body: Question, client: Profile) -> Question:
    asked = {name: one for name, one in body.statistics.items() if one.limit}
    if body.settings.is_private:
        asked = releases.allowed(asked)
    if client.bounded or client.withholds:
        asked = {name: one.but(exact=False) for name, one in asked.items()}
    return body.but(statistics=asked, fingerprint=client.fingerprint)


def validate(
    content: RecordDict, asked: Declared, variances: NDArray[np.bool_]
) -> tuple[Statistics, Weights | None]:
    try:
        values = statistics.unpack(content.metric_records["statistics"], asked)
        weights = weights_in(content) if values.get("weight") else None
    except Exception as error:  # Whatever a reply holds, it must not end the run.
        raise InvalidUpdate("its reply is malformed, or its counts are impossible") from error
    if weights is not None:
        check_weights(weights, variances)
    elif "weights" in content:
        raise InvalidUpdate("its update has no weight")
    return values, weights
