"""The Strategy. It runs any method, with one exchange a round."""

import logging
import time
from collections import deque
from collections.abc import Collection, Iterable
from copy import deepcopy
from itertools import chain
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray
from torch import nn

from twopfl_flwr import methods
from twopfl_flwr.errors import listing
from twopfl_flwr.evaluation import familiarity, intervals, scoring
from twopfl_flwr.learning.network import fingerprint, halved
from twopfl_flwr.messages import Federation, Plan, Profile, Task, Weights, from_record, to_record
from twopfl_flwr.outcomes import PhaseRecord
from twopfl_flwr.privacy.policy import FEWEST
from twopfl_flwr.strategy import method_checks, records
from twopfl_flwr.strategy.exchange import Errand, Exchange
from twopfl_flwr.strategy.requests import Requests
from twopfl_flwr.strategy.sampling import of_types, sample
from twopfl_flwr.strategy.schedule import Schedule
from twopfl_flwr.strategy.setup import Setup

log = logging.getLogger(__name__)


class TwoPFL(Strategy):
    """It counts the rounds itself, and ignores `server_round`.

    So it goes on from a checkpoint, sends a round again that too few clients answered, and sends
    nothing once it is finished. The replies of a round also report on the model that was sent, so
    only the final model needs an exchange for evaluation.
    """

    def __init__(self, setup: Setup, weights: Weights | None = None) -> None:
        self._setup, self._settings, self._clients = setup, setup.settings, setup.clients
        self._state, self._progress = setup.state, setup.state.progress
        self._schedule = Schedule(self._settings, self._progress.stopping)
        masks = setup.network.masks
        self._variances = masks.variances[~masks.frozen]
        self._class_bias = masks.class_bias[~masks.frozen]
        trained, self._frozen = masks.split(setup.weights(weights))
        self.initial_arrays = to_record(trained)
        # The latest, and what it was sent with.
        self.exchange: Exchange
        self.task: Task
        self._sent_method: methods.Method
        self._sent_weights: Weights
        self.ended_phase: PhaseRecord | None = None  # The one whose final model it judged.
        self.is_finished = False
        # Of the attempts at the current round.
        self._started: float | None = None
        self._bytes = 0

    @classmethod
    def connect(cls, grid: Grid, *settings: str) -> Self:
        """For a ServerApp of your own. `settings` are the words of `twopfl run`."""
        return cls(Setup.without_folder(grid, settings))

    @property
    def num_rounds(self) -> int:
        return len(self._schedule)

    def weights(self, arrays: ArrayRecord) -> Weights:
        """All of them, as `arrays` lacks the frozen ones."""
        return self._setup.network.masks.join(_vector(arrays), self._frozen)

    def model(self, arrays: ArrayRecord) -> nn.Module:
        """It takes images scaled to 0–1. The next call reuses it."""
        self._setup.network.load(self.weights(arrays))
        return self._setup.network.whole_model().eval()

    def summary(self) -> None:
        settings = self._settings
        names = settings.method.label, settings.recipe.name, settings.model.name
        log.info("method=%s recipe=%s model=%s: %d rounds", *names, sum(settings.rounds))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self._state.is_trained:
            return []
        self._started = self._started or time.perf_counter()
        settings, clients = self._settings, self._clients
        current = self._schedule.round(self._state.rounds + 1)
        clients.await_quorum(method_checks.plan(self._method(), current).types)
        method = self._method()  # Clients may have joined.
        plan = method_checks.plan(method, current)
        eligible = of_types(clients.present, plan.types)
        sampled = sample(eligible, settings.participation, settings.seed, current.number)
        sizes = {node: size for node, client in sampled.items() if (size := _size(client, plan))}
        task = self._task(method, plan)
        if settings.recipe.equal_steps and sizes:
            # If large clients took more steps as well as weighing more, their classes would win.
            task = task.but(steps=settings.recipe.steps_for(self._mean_size(sizes.values(), plan)))
        # The largest go first, so that no worker is left with one at the end. Clients that sit out
        # still report, or rounds would be judged on different images.
        nodes = sorted(clients.present, key=lambda node: -sizes.get(node, 0))
        return self._send(method, task, arrays, {node: node in sizes for node in nodes})

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._state.is_trained:
            return None, None
        exchange, progress = self.exchange, self._progress
        method, task = self._sent_method, self.task
        updates = exchange.read(replies)
        first = next(updates, None)
        average = method.aggregate(task.round, chain([first], updates)) if first else None
        deque(updates, maxlen=0)  # The method need not have read them all.
        if not self._settle():
            return None, None

        weights = self._sent_weights.copy()
        if average is not None:
            weights = method_checks.weights(average, weights)
        weights = method.step(task.round, weights, exchange.totals)
        method.update(task.round, task.plan, exchange.totals)
        progress.method, progress.memory = method_checks.state(method), method.memory
        progress.thresholds = task.plan.thresholds or progress.thresholds
        if (accuracy := scoring.accuracy(exchange.totals["held_out"])) is not None:
            self._schedule.observe(task.round.number, accuracy)
        if exchange.totals["losses"].any():
            progress.losses = exchange.totals["losses"].tolist()
        seconds, self._started = time.perf_counter() - (self._started or 0), None
        counts = self._state.all_counts
        progress.last_round = records.of_round(task, exchange, counts, len(self._schedule), seconds)
        if self._settings.masks and 0 < len(exchange.trained) < FEWEST:
            progress.few_contributors.append(task.round.number)
        weights[self._class_bias] = 0 if (bias := method.class_bias()) is None else bias
        # So that the model which is scored and saved is the one that clients are sent.
        weights = self._as_sent(weights).astype(np.float32)
        return to_record(weights), _metrics(**progress.last_round.model_dump())

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self.is_finished or not self._state.is_trained:
            return []
        if not self._started:
            self._started = time.perf_counter()
            self._clients.gather()
        self._clients.await_quorum(self._settings.method.types)
        method = self._method()
        task = self._task(method, method.plan(self._schedule.round(self._state.rounds)))
        return self._send(method, task, arrays, dict.fromkeys(self._clients.present, False))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self.is_finished or not self._state.is_trained:
            return None
        deque(self.exchange.read(replies), maxlen=0)
        self.is_finished = self._settle()
        accuracy = intervals.proportion(self.exchange.totals["test"])
        return _metrics(accuracy=accuracy and accuracy.value) if self.is_finished else None

    def _as_sent(self, weights: Weights) -> NDArray[Any]:
        return halved(weights) if self._settings.sends_float16 else weights

    def _mean_size(self, sizes: Collection[int], plan: Plan) -> float:
        """Of the clients that train or, if they hide their counts, of all that could."""
        if not (counts := self._state.counts):
            return sum(sizes) / len(sizes)
        known = self._clients.known.values()
        able = [client for client in known if client.takes_part(plan.types) and _size(client, plan)]
        return _size(counts, plan) / len(able)

    def _method(self) -> methods.Method:
        federation = self._setup.federation()
        method = methods.create(self._settings, federation, self._progress.method)
        method.memory = deepcopy(self._progress.memory)  # The round may have to be sent again.
        return method

    def _task(self, method: methods.Method, plan: Plan) -> Task:
        """The final evaluation counts as one more round, with the last one's plan."""
        number, last = self._state.rounds + 1, len(self._schedule)
        thresholds = None
        if self._ends_phase(plan):
            thresholds = self._progress.thresholds or plan.thresholds
            # A phase before any pseudo-label is judged at the first thresholds, which come a round
            # later where rounds alternate.
            if not thresholds and "III" in plan.types and number < last:
                thresholds = method.plan(self._schedule.round(number + 1)).thresholds
        return Task(
            settings=self._settings,
            run=self._state.name,
            round=self._schedule.round(min(number, last)).but(number=number),
            plan=plan,
            federation=method.federation,
            state=self._progress.method,
            phase_thresholds=thresholds,
        )

    def _ends_phase(self, plan: Plan) -> bool:
        """Whether the model that goes out with this plan is the last of a phase."""
        last = self._progress.last_round
        return last is not None and (self._state.is_trained or last.phase != plan.phase)

    def _send(
        self, method: methods.Method, task: Task, arrays: ArrayRecord, trains: dict[int, bool]
    ) -> list[Message]:
        done = self._state.rounds
        requests = Requests(
            method,
            task,
            is_final=self._state.is_trained,
            sites_score=self._setup.dataset.test is None,
            held_out_is_unseen=done > 0 and self._schedule.round(done).hold_out,
            features=familiarity.width(self._setup.network) if self._state.is_trained else 0,
            head_inputs=self._setup.network.spec.features or 0,
        )
        self.task, self._sent_method, self._sent_weights = task, method, _vector(arrays)
        trained_only = {"weights": to_record(self._as_sent(self._sent_weights))}
        whole, frozen = (
            trained_only | {"frozen": to_record(self._frozen)},
            fingerprint(self._frozen),
        )

        def errand(node: int, train: bool) -> Errand:
            client = self._clients.present[node]
            # A client whose model is built with the same frozen weights needs no copy.
            weights = trained_only if frozen in (None, client.frozen) else whole
            return Errand(
                MessageType.TRAIN if train else MessageType.EVALUATE,
                task.but(statistics=requests.of(client, train), train=train),
                lambda: weights | self._setup.attachments(node),
            )

        errands = {node: errand(node, train) for node, train in trains.items()}
        needs_labels = not self._state.is_trained and {*task.plan.types} != {"III"}
        self.exchange = Exchange(self._clients, errands, self._variances, needs_labels)
        return self.exchange.messages

    def _settle(self) -> bool:
        """Whether enough clients have answered. If not, nothing changes."""
        exchange, progress, number = self.exchange, self._progress, self._state.rounds + 1
        self._bytes += exchange.bytes
        if not exchange.stands(number):
            return False
        if exchange.awaited and not self._state.is_trained:
            log.warning(
                "Round %d is skipped. Its sum was unmasked before, and to take it again without %s "
                "would expose them",
                *(number, listing(exchange.awaited)),
            )
        exchange.bytes, self._bytes, self.ended_phase = self._bytes, 0, None
        if progress.last_round and self._ends_phase(self.task.plan):
            name, rounds = progress.last_round.phase, number - progress.phase_began
            self.ended_phase = records.of_phase(
                self.task, exchange, self._state.all_counts, name, rounds
            )
            progress.phase_began = number
        return True


def _size(client: Profile | Federation, plan: Plan) -> int:
    """The most images that it has to train on."""
    return client.labelled + plan.unlabelled * client.unlabelled


def _vector(arrays: ArrayRecord) -> Weights:
    """A wrapping strategy's arithmetic may have widened it."""
    return from_record(arrays).astype(np.float32, copy=False)


def _metrics(**fields: object) -> MetricRecord:
    return MetricRecord({k: v for k, v in fields.items() if isinstance(v, int | float)})
