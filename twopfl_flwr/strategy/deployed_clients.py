"""The client manager of a deployment, where sites come and go.

A site that fails in any way counts as absent, and is asked again for its profile. It is back once
it answers. That covers a restart, a late start and a slow round alike, and holds up no other site.
"""

import logging
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from twopfl_flwr.config.schema import ClientType, Settings
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.messages import Failure, OtherClasses, Profile
from twopfl_flwr.privacy.policy import Refusal
from twopfl_flwr.strategy.clients import ClientManager
from twopfl_flwr.strategy.transport import OFFLINE, TIMED_OUT, send

log = logging.getLogger(__name__)
Register = Callable[[], dict[int, str]]  # The names of the sites that may join, by node.
_REFRESH_SECONDS = 0.25
_RETRY_SECONDS = 10  # Before a site that could not say what it holds is asked again.
_REMINDER_SECONDS = 30
_MAX_ATTEMPTS = 5
_REASONS: dict[int, str] = {
    Failure.DATA: "it cannot use its data or its disk; its own log says why",
    Failure.DEVICE: "its GPU cannot be used, or it ran out of memory",
    Failure.CHANGED: "its data has changed since the run began; restore it, or start a new run",
    Failure.METHOD: "it lacks the method's file, or the method is at fault; its own log says which",
    Failure.MASKING: "it could not take a step of secure aggregation; its own log says why",
    Failure.UNEXPECTED: "it failed; its own log says why",
    Failure.KILLED: (
        "its worker was killed, most likely for lack of memory; "
        "lower recipe.batch_size, or have the site free some"
    ),
    OFFLINE: "it went offline, or was revoked",
    TIMED_OUT: "it did not answer in time",
}


class DeployedClientManager(ClientManager):
    def __init__(
        self,
        grid: Grid,
        settings: Settings,
        known: dict[str, Profile],
        classes: int,
        register: Register,
        finished: bool,
    ) -> None:
        """A `finished` run only delivers its model: to whoever is here, whatever data they hold."""
        super().__init__(grid, settings, known)
        self._classes, self._register = classes, register
        self._names: dict[int, str] = {}
        self._asked: dict[str, tuple[int, float]] = {}  # Open questions: to whom, and when.
        self._retry_at: dict[int, float] = {}
        self._absent_because: dict[str, str] = {}
        self._other_classes: dict[int, int] = {}
        self._finished = self._begun = finished
        self._attempts = 0  # At the current round.
        self._failures: dict[str, str] = {}
        self._refreshed = self._reminded = -math.inf

    def gather(self) -> None:
        """Offline sites get `grace`. One that is first reading its data gets `timeout`."""
        started = self._reminded = time.monotonic()
        self._refresh()
        if not self._begun and (reason := self._impossible_quorum()):
            raise TwopflError(f"{reason}. Lower quorum, or add sites with `twopfl deploy add`.")
        if absent := self.absent():
            log.info("Waiting for %s", listing(absent))
        while self.absent() or self._asked:
            fresh = any(
                self._name(node) not in self._absent_because for node, _ in self._asked.values()
            )
            patience = self._settings.timeout if fresh and not self._begun else self._settings.grace
            if time.monotonic() - started > patience:
                break
            if self._other_classes and not self._begun and not fresh:
                break
            self._remind(f"Waiting for {self._absentees()}")
            self._pause()
        if not self._begun:
            self.await_quorum(self._settings.method.first_types)
        self._begun = True

    def await_quorum(self, types: Collection[ClientType]) -> None:
        deadline = time.monotonic() + self._settings.wait
        self._refresh()
        while True:
            self._refuse_other_classes()
            with_labels = any(c.labelled and c.type in types for c in self.present.values())
            with_labels |= set(types) == {"III"}  # Such a round needs none.
            if not (shortfall := self._shortfall(len(self.present), with_labels)):
                return
            if time.monotonic() > deadline:
                raise TwopflError(
                    f"Stopped after waiting {self._settings.wait:g} s, as {shortfall}. "
                    f"Missing: {self._absentees()}. Start those sites, or lower quorum."
                )
            self._remind(f"Waiting, as {shortfall}. Missing: {self._absentees()}")
            self._pause()

    def waiting(self, nodes: list[int], seconds: float) -> None:
        if time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            self._refresh()
        if seconds > _REMINDER_SECONDS:
            self._remind(f"Waiting for {listing(map(self._name, nodes))} ({seconds:.0f} s so far)")

    def failed(self, node: int, reply: Message) -> None:
        # Only the code is read. The text is the sender's, and has no place in our log.
        if refusal := Refusal.of(reply.error.code):
            self._remove(node, f"it refuses by {refusal.reason}")
        else:
            self._remove(node, _REASONS.get(reply.error.code, "it went offline or crashed"))

    def drop(self, node: int, reason: str) -> None:
        self._remove(node, f"its update was dropped, as {reason}")

    def suffice(self, answered: int, labels_lost: bool) -> bool:
        return not self._shortfall(answered, not labels_lost)

    def round_stands(
        self, number: int, answered: int, labels_lost: bool, fault: str | None
    ) -> bool:
        if not (shortfall := self._shortfall(answered, not labels_lost) or fault):
            self._attempts, self._failures = 0, {}
            return True
        self._attempts += 1
        if self._attempts == _MAX_ATTEMPTS:
            failures = listing(f"{name} ({reason})" for name, reason in self._failures.items())
            diverged = " If training diverged, start again with a lower recipe.learning_rate."
            cause = f"at {failures}" if failures else f"as {shortfall}"
            raise TwopflError(
                f"Round {number} failed {_MAX_ATTEMPTS} times, {cause}."
                + (diverged if "NaN" in failures else " Put that right, or lower quorum.")
            )
        log.warning("Round %d will be sent again, as %s", number, shortfall)
        self._reminded = -math.inf
        return False

    def absent(self) -> list[str]:
        return sorted(self._members() - {client.name for client in self.present.values()})

    def _members(self) -> set[str]:
        """A revoked site is no longer waited for."""
        return set(self._names.values()) or set(self.known)

    def _name(self, node: int) -> str:
        client = self.present.get(node)
        return client.name if client else self._names.get(node, f"node {node}")

    def _absentees(self) -> str:
        names = (
            f"{name} ({self._absent_because.get(name, 'no answer yet')})" for name in self.absent()
        )
        return listing(names) or "nobody who is registered"

    def _shortfall(self, sites: int, with_labels: bool) -> str | None:
        needed = self._settings.quorum or max(1, math.ceil(len(self._members()) / 2))
        if sites < needed:
            return self._impossible_quorum() or f"{sites} of the {needed} sites needed are here"
        return None if with_labels else "no site with labels is here"

    def _impossible_quorum(self) -> str | None:
        quorum, registered = self._settings.quorum or 0, len(self._names)
        if 0 < registered < quorum:
            return f"quorum={quorum} is above the number of registered sites, {registered}"
        return None

    def _refuse_other_classes(self) -> None:
        if self._other_classes and not self._begun:
            counts = (f"{self._name(node)} has {n}" for node, n in self._other_classes.items())
            raise TwopflError(
                f"Some sites have class names that dataset.classes lacks: {listing(counts)}. "
                "Each one's own log names them. Have them renamed, or declare them."
            )

    def _remind(self, line: str) -> None:
        if time.monotonic() - self._reminded > _REMINDER_SECONDS:
            self._reminded = time.monotonic()
            log.info("%s", line)

    def _pause(self) -> None:
        time.sleep(_REFRESH_SECONDS)
        self._refresh()

    def _remove(self, node: int, reason: str) -> None:
        name = self._name(node)
        self.present = {key: client for key, client in self.present.items() if key != node}
        if self._absent_because.get(name) != reason:
            log.warning("%s is missing: %s", name, reason)
        self._absent_because[name] = self._failures[name] = reason

    def _refresh(self) -> None:
        """Take in the answers that have come, and ask whoever is online and not present."""
        now = self._refreshed = time.monotonic()
        online, self._names = set(self._grid.get_node_ids()), self._register()
        for node in {*self.present, *(node for node, _ in self._asked.values())} - online:
            self._remove(node, _REASONS[OFFLINE])
        self._asked = {key: ask for key, ask in self._asked.items() if ask[0] in online}
        for reply in self._grid.pull_messages(list(self._asked)) if self._asked else ():
            node, _ = self._asked.pop(reply.metadata.reply_to_message_id)
            if reply.has_error():
                self.failed(node, reply)
            else:
                self._admit(node, reply.content)
            if node not in self.present:
                self._retry_at[node] = now + _RETRY_SECONDS
        # A node that restarts between two looks forgets its question, so none stays open for ever.
        limit = self._settings.timeout
        self._asked = {key: ask for key, ask in self._asked.items() if now - ask[1] < limit}
        unknown = online - self.present.keys() - {node for node, _ in self._asked.values()}
        if due := [node for node in unknown if self._retry_at.get(node, 0) <= now]:
            sent = zip(send(self._grid, self._questions(due), limit), due, strict=True)
            self._asked |= {key: (node, now) for key, node in sent if key}

    def _admit(self, node: int, content: RecordDict) -> None:
        with suppress(KeyError, ValueError):
            count = self._other_classes[node] = OtherClasses.unpack(content).count
            self._remove(node, f"{count} of its class names are not in dataset.classes")
            return
        self._other_classes.pop(node, None)
        client = self._profile(node, content)
        if client is None:
            self._remove(node, "its answer is malformed")
        elif any(other.name == client.name for other in self.present.values()):
            self._remove(node, "another site has its name")
        elif self._has_changed(client) and not self._finished:
            # It would be scored on other images than before, or on some that it has trained on.
            self._remove(node, _REASONS[Failure.CHANGED])
        else:
            kind = "" if self._settings.is_private else f": Type {client.type}"
            log.info("%s joined%s", client.name, kind)
            self._absent_because.pop(client.name, None)
            self._add({node: client})

    def _profile(self, node: int, content: RecordDict) -> Profile | None:
        try:
            client = Profile.unpack(content)
        except (KeyError, ValueError):
            return None
        if len(client.labels_by_class) != self._classes or client.held_out > client.labelled:
            return None
        if not client.labelled + client.unlabelled:
            return None
        # The name that goes with its key outranks the one that it gives itself.
        return client.but(name=self._names.get(node, client.name), device=None)
