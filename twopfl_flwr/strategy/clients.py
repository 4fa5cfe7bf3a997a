"""Keeps track of which clients are present. In a simulation all are, or the job has failed."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from twopfl_flwr.config.schema import ClientType, Settings
from twopfl_flwr.errors import DataChanged, MethodError, TwopflError
from twopfl_flwr.messages import Failure, Profile, Request
from twopfl_flwr.strategy.sampling import Clients
from twopfl_flwr.strategy.transport import POLL_SECONDS, TIMED_OUT, send_and_receive

log = logging.getLogger(__name__)


class ClientManager:
    def __init__(self, grid: Grid, settings: Settings, known: dict[str, Profile]) -> None:
        self._grid, self._settings = grid, settings
        self.known = known  # Every client that has ever answered in this run, by name.
        self.present: Clients = {}

    def gather(self) -> None:
        """Before the first exchange and the last: get as many clients here as can be."""
        deadline = time.monotonic() + self._settings.timeout
        while len(self.present) < max(
            (client.federation_size or 1 for client in self.present.values()), default=1
        ):
            if nodes := [node for node in self._grid.get_node_ids() if node not in self.present]:
                self._ask(nodes)
            elif time.monotonic() > deadline:
                raise TwopflError(
                    f"Only {len(self.present)} nodes joined within {self._settings.timeout:g} s. "
                    "Start the others, or raise timeout."
                )
            else:
                time.sleep(POLL_SECONDS)

    def await_quorum(self, types: Collection[ClientType]) -> None:
        """Return once a round among clients of these types is worth sending."""

    def send(self, messages: list[Message]) -> Iterator[Message]:
        """Sends now, and yields the replies in that order."""
        return send_and_receive(self._grid, messages, self._settings.timeout, self.waiting)

    def waiting(self, nodes: list[int], seconds: float) -> None:
        """Called while an exchange waits for these nodes."""

    def failed(self, node: int, reply: Message) -> None:
        error = reply.error
        if error.code == TIMED_OUT:
            raise TwopflError(
                f"A client did not answer within {self._settings.timeout:g} s. Raise timeout."
            )
        if error.code in Failure.__members__.values() and not error.reason:
            raise TwopflError("A deployed site failed; see its log. Set engine=deployment.")
        prefix = "" if error.code == Failure.EXPLAINED else "A client failed: "
        raise TwopflError(f"{prefix}{error.reason}")

    def drop(self, node: int, reason: str) -> None:
        log.warning("Dropped the update of %s: %s", self.present[node].name, reason)

    def suffice(self, answered: int, labels_lost: bool) -> bool:
        """`answered` clients did not fail. With `labels_lost`, none trained on true labels."""
        return not labels_lost

    def round_stands(
        self, number: int, answered: int, labels_lost: bool, fault: str | None
    ) -> bool:
        """If not, it is sent again. `fault` is why a masked sum failed, if it did."""
        if (labels_lost or fault) and answered < len(self.present):
            raise TwopflError(f"Training diverged in round {number}. Lower recipe.learning_rate.")
        if labels_lost:
            raise MethodError(
                f"No client with labels trained in round {number}. The method's `train` must call "
                "`fit`, with a weight above 0."
            )
        if fault:
            raise TwopflError(f"Round {number} failed, as {fault}.")
        return True

    def leave_out(self, name: str) -> None:
        """From training. It still scores the model, and gets it."""
        self.known[name] = self.known[name].but(left_out=True)
        self._add({node: client for node, client in self.present.items() if client.name == name})

    def absent(self) -> list[str]:
        return []

    def _questions(self, nodes: Iterable[int]) -> list[Message]:
        question = Request(settings=self._settings)
        return [Message(question.pack(), node, MessageType.QUERY) for node in nodes]

    def _ask(self, nodes: list[int]) -> None:
        answers = {}
        for node, reply in zip(nodes, self.send(self._questions(nodes)), strict=True):
            if reply.has_error():
                self.failed(node, reply)
            client = answers[node] = Profile.unpack(reply.content)
            if not client.federation_size:
                raise TwopflError("These nodes are deployed sites. Set engine=deployment.")
            if self._has_changed(client):
                raise DataChanged(client.name)
        self._add(answers)

    def _has_changed(self, client: Profile) -> bool:
        before = self.known.get(client.name, client)
        if before.fingerprint is not None:
            return before.fingerprint != client.fingerprint
        counts = {"labels_by_class", "unlabelled"}  # Format 1 recorded no fingerprint.
        return before.model_dump(include=counts) != client.model_dump(include=counts)

    def _add(self, answers: Clients) -> None:
        left_out = {name for name, client in self.known.items() if client.left_out}
        answers = {n: client.but(left_out=client.name in left_out) for n, client in answers.items()}
        self.known |= {client.name: client for client in answers.values()}
        self.present = dict(sorted((self.present | answers).items(), key=lambda item: item[1].name))
