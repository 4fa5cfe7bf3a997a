"""The Strategy. It runs any method, as a list of phases, with one exchange a round."""

import logging
import time
from collections.abc import Iterable, Iterator

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.learning.network import ParameterMasks
from twopfl_flwr.messages import Profile, Task, Training, Update, Weights, from_record, to_record
from twopfl_flwr.outcomes import PhaseRecord, RoundRecord
from twopfl_flwr.strategy.anchors import next_anchors
from twopfl_flwr.strategy.averaging import Average
from twopfl_flwr.strategy.bias import corrected
from twopfl_flwr.strategy.census import Census
from twopfl_flwr.strategy.exchange import exchange
from twopfl_flwr.strategy.records import Observer, Progress
from twopfl_flwr.strategy.roll import Roll
from twopfl_flwr.strategy.roster import of_types, sample
from twopfl_flwr.strategy.steering import Steering
from twopfl_flwr.strategy.tally import Tally
from twopfl_flwr.strategy.thresholds import Choice
from twopfl_flwr.strategy.unmixing import unmix
from twopfl_flwr.strategy.vetting import Unsound, vet

log = logging.getLogger(__name__)


class TwoPFL(Strategy):
    def __init__(
        self,
        settings: Settings,
        roll: Roll,
        progress: Progress,
        observer: Observer,
        masks: ParameterMasks,
    ) -> None:
        self._settings, self._roll, self._progress = settings, roll, progress
        self._observer, self._masks = observer, masks
        self._census = Census(settings, roll.known.values())
        self._classes = len(self._census.labels_by_class)
        self._steering = Steering(settings, self._classes, progress.course)
        # The rest belongs to the exchange in progress.
        self._phi: Choice | None = None
        self._survey: Choice | None = None
        self._orders: dict[int, tuple[Profile, Task]] = {}
        self._unanswered: set[str] = set()
        self._tally = Tally(self._classes)

    def summary(self) -> None:
        settings = self._settings
        log.info(
            "method=%s recipe=%s model=%s: %d rounds",
            settings.method.name,
            settings.recipe.name,
            settings.model.name,
            sum(settings.rounds),
        )

    def start(self, grid: Grid, initial_arrays: ArrayRecord) -> Result:  # type: ignore[override]
        """Unlike Flower's loop, this one takes its rounds from the method, goes on from wherever
        `progress` is, and sends no separate evaluation: a reply also reports on the model sent."""
        self.summary()
        arrays, progress = initial_arrays, self._progress
        number = progress.last_round.round + 1 if progress.last_round else 1
        while number <= len(self._steering.plan):
            started = time.perf_counter()
            arrays = self._exchange(grid, number, arrays) or arrays
            self._learn_from(number)
            weights = from_record(arrays)
            weights[self._masks.class_bias] = np.add(progress.bias or 0, progress.shift or 0)
            arrays = to_record(weights)
            progress.last_round = self._round_record(number, time.perf_counter() - started)
            self._observer.progressed(weights)
            number += 1
        self._roll.gather()
        self._exchange(grid, number, arrays)
        return Result(arrays=arrays)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        settings, current = self._settings, self._steering.round(server_round)
        self._roll.await_quorum(current.phase.types)
        self._census = Census(settings, self._roll.known.values())
        self._phi, self._survey = self._steering.begin(server_round)
        eligible = of_types(self._roll.present, current.phase.types)
        sampled = sample(eligible, settings.participation, settings.seed, server_round)
        sizes = {node: n for node, client in sampled.items() if (n := current.images_of(client))}
        # A site is not alone just because the others are missing or were not sampled.
        alone = np.count_nonzero([current.images_of(c) for c in self._roll.known.values()]) == 1
        # If large clients took more steps as well as weighing more, their classes would take over.
        mean_size = sum(sizes.values()) / max(len(sizes), 1)
        common_steps = settings.recipe.steps_for(mean_size, alone)
        training = Training(
            steps=common_steps if settings.recipe.equal_steps else None,
            learning_rates=current.learning_rates,
            label_worth=self._census.worth,
            thresholds=self._phi.by_class if self._phi else None,
        )
        task = self._task(server_round).but(
            validate_model=self._steering.can_validate(server_round),
            hold_out=current.hold_out,
            # The first models are too raw to learn a bias from.
            balance=settings.recipe.class_bias and server_round > 2,
            contests=self._steering.unmixes(server_round),
            score="accuracy" if server_round > 1 and not self._observer.has_test_set else None,
        )
        # The longest jobs go first, so that no worker is left with one at the end.
        longest_first = sorted(sizes, key=lambda node: -sizes[node])
        orders = dict.fromkeys(longest_first, task.but(training=training))
        # Clients that sit out still report, or rounds would be judged on different images.
        for node, client in self._roll.present.items():
            if node not in orders and _has_something_to_report(client, self._fitted(task, client)):
                orders[node] = task
        return self._messages(arrays, orders)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """The closing exchange, in which every client scores the final model."""
        self._roll.await_quorum(self._census.types)
        self._phi, self._survey = self._steering.begin(server_round)
        score = "accuracy" if self._observer.has_test_set else "all"
        task = self._task(server_round).but(score=score, closing=True)
        return self._messages(arrays, dict.fromkeys(self._roll.present, task))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        average, by_type = Average(), self._settings.recipe.weighting == "type"
        for client, update, weights in self._updates(replies):
            mass = self._census.label_mass(client) * update.true_labels + update.pseudo_labels
            average.add(client.type if by_type else "all", weights, mass)
        mean = average.result()
        metrics = MetricRecord({"images-trained": self._tally.images_trained})
        return None if mean is None else to_record(mean), metrics

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        return self.aggregate_train(server_round, replies)[1]

    def _exchange(self, grid: Grid, number: int, arrays: ArrayRecord) -> ArrayRecord | None:
        """Send a round until enough clients have answered it, and return their average."""
        closing, unreported = number > len(self._steering.plan), self._progress.last_round
        configure = self.configure_evaluate if closing else self.configure_train
        transfers = 0
        while True:
            messages = configure(number, arrays, ConfigRecord(), grid)
            there = {client.name for client in self._roll.present.values()}
            replies = exchange(grid, messages, self._settings.timeout, self._roll.waiting)
            if unreported:
                self._observer.round_ended(unreported, from_record(arrays))
                unreported = None
            average, _ = self.aggregate_train(number, replies)
            transfers += len(messages) + self._tally.uploads
            labels_lost = not closing and not self._tally.true_labels
            if self._roll.round_stands(number, len(there - self._unanswered), labels_lost):
                break
        self._tally.bytes = transfers * self._masks.variances.size * np.float32().nbytes
        ended = self._steering.follows_phase(number)
        self._observer.exchange_ended(
            self._tally, self._phase_record(number - 1) if ended else None
        )
        return average

    def _learn_from(self, number: int) -> None:
        progress, tally, labels = self._progress, self._tally, self._census.labels_by_class
        self._steering.conclude(number, self._phi, tally)
        if self._steering.round(number).stage:
            progress.anchors = next_anchors(progress.anchors, self._settings, tally, labels)
        # Without most of a class's labels, that class would seem to be given far too often.
        if self._census.hold_most_of_every_class(tally.in_balance):
            progress.bias = corrected(progress.bias, tally)
        asked = len(self._census.witnesses)
        progress.shift = unmix(progress.shift, tally.contests, asked, labels)
        if progress.course.stopped_after:
            progress.shift = None

    def _updates(self, replies: Iterable[Message]) -> Iterator[tuple[Profile, Update, Weights]]:
        """Tally the sound replies, which come in the order sent, and yield those that trained."""
        self._tally = Tally(self._classes)
        for (node, (client, task)), reply in zip(self._orders.items(), replies, strict=True):
            if reply.has_error():
                self._roll.failed(node, reply)
                continue
            self._tally.uploads += "weights" in reply.content
            try:
                report, weights = vet(reply.content, task, client, self._masks.variances)
            except Unsound as reason:
                self._roll.drop(node, str(reason))
                continue
            self._unanswered.discard(client.name)
            self._tally.add(client.name, report)
            if report.update and weights is not None:
                yield client, report.update, weights

    def _task(self, number: int) -> Task:
        survey = self._survey.by_class if self._survey else None
        labels = self._census.labels_by_class
        return Task(
            settings=self._settings,
            round=number,
            labels_by_class=labels,
            survey=survey,
            shift=self._progress.shift,
        )

    def _fitted(self, task: Task, client: Profile) -> Task:
        task = task.but(fingerprint=client.fingerprint)
        if client.type in self._census.types:
            return task.but(
                anchor=self._progress.anchors.get(client.name),
                contests=task.contests and client.name in self._census.witnesses,
            )
        # A client that the method leaves out only scores the model.
        return task.but(survey=None, validate_model=False, balance=False, contests=False)

    def _messages(self, arrays: ArrayRecord, orders: dict[int, Task]) -> list[Message]:
        present = self._roll.present
        self._orders = {
            node: (present[node], self._fitted(task, present[node]))
            for node, task in orders.items()
        }
        self._unanswered = {*self._roll.absent(), *(c.name for c, _ in self._orders.values())}
        return [
            Message(
                task.pack(arrays),
                node,
                MessageType.TRAIN if task.training else MessageType.EVALUATE,
            )
            for node, (_, task) in self._orders.items()
        ]

    def _round_record(self, number: int, seconds: float) -> RoundRecord:
        tally, phi = self._tally, self._phi
        return RoundRecord(
            round=number,
            rounds=len(self._steering.plan),
            phase=self._steering.round(number).phase.name,
            threshold=phi.mean if phi else None,
            class_thresholds=phi.by_class if phi else None,
            threshold_reason=phi.reason if phi else None,
            held_out_accuracy=tally.held_out_accuracy,
            ldr=self._census.ldr(tally.pseudo_labels.ratio) if phi else None,
            pseudo_label_ratio=tally.pseudo_labels.ratio if phi else None,
            pseudo_label_accuracy=tally.pseudo_labels.accuracy,
            clients=tally.clients_trained,
            missing=sorted(self._unanswered),
            images_trained=tally.images_trained,
            bytes=tally.bytes,
            seconds=seconds,
        )

    def _phase_record(self, last_round: int) -> PhaseRecord:
        phase, survey = self._steering.round(last_round).phase, self._tally.survey
        return PhaseRecord(
            name=phase.name,
            rounds=sum(turn.phase == phase for turn in self._steering.plan),
            threshold=self._survey.mean if self._survey else None,
            ldr=self._census.ldr(survey.ratio),
            pseudo_label_ratio=survey.ratio,
            pseudo_label_accuracy=survey.accuracy,
        )


def _has_something_to_report(client: Profile, task: Task) -> bool:
    return bool(
        task.contests
        or (task.survey and client.unlabelled)
        or (task.validate_model and client.held_out)
        or (task.balance and client.labelled)
        or (task.score and client.scored_on)
    )
