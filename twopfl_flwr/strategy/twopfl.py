"""The Strategy. It runs any method, as a list of phases, with one exchange a round."""

import itertools
import logging
import time
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import Report, Task, Training, from_record, to_record, weights_in
from twopfl_flwr.strategy.anchors import Anchors
from twopfl_flwr.strategy.averaging import Average, label_worth
from twopfl_flwr.strategy.exchange import exchange
from twopfl_flwr.strategy.records import Observer, PhaseRecord, RoundRecord
from twopfl_flwr.strategy.roster import Roster, of_types, sample
from twopfl_flwr.strategy.steering import Steering
from twopfl_flwr.strategy.tally import Tally
from twopfl_flwr.strategy.thresholds import Choice

log = logging.getLogger(__name__)


class TwoPFL(Strategy):
    def __init__(self, settings: Settings, roster: Roster, observer: Observer) -> None:
        self._settings = settings
        self._observer = observer
        self._roster = of_types(
            roster, {kind for phase in settings.method.phases for kind in phase.types}
        )
        self._classes = len(next(iter(roster.values())).labels_by_class)
        self._images = sum(client.labelled + client.unlabelled for client in roster.values())
        self._labelled = sum(client.labelled for client in self._roster.values())
        self._unlabelled = sum(client.unlabelled for client in self._roster.values())
        counts = 1 + np.sum([client.labels_by_class for client in self._roster.values()], axis=0)
        self._label_frequency = (counts / counts.mean()).tolist()
        self._worth = label_worth(settings.recipe.label_share, self._labelled, self._unlabelled)
        self._steering = Steering(settings, self._classes, self._labelled)
        self._anchors = Anchors(settings)
        # These three belong to the exchange in progress.
        self._phi: Choice | None = None
        self._survey: Choice | None = None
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
        """Unlike Flower's loop, this one takes its rounds from the method, and sends no separate
        evaluation: each reply also reports on the model that it was sent."""
        self.summary()
        arrays, timeout = initial_arrays, self._settings.timeout
        finished: RoundRecord | None = None
        for number in itertools.count(1):
            started, closing = time.perf_counter(), number > len(self._steering.plan)
            configure = self.configure_evaluate if closing else self.configure_train
            replies = exchange(grid, configure(number, arrays, ConfigRecord(), grid), timeout)
            if finished:
                self._observer.round_ended(finished, from_record(arrays))
            if closing:
                self.aggregate_evaluate(number, replies)
            else:
                arrays = self.aggregate_train(number, replies)[0] or arrays
                finished = self._round_record(number, time.perf_counter() - started)
            self._observer.clients_spent(self._tally.clock.seconds)
            if self._steering.follows_phase(number):
                self._observer.phase_ended(self._phase_record(number - 1))
            if closing:
                break
        return Result(arrays=arrays)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        settings, current = self._settings, self._steering.round(server_round)
        self._phi, self._survey = self._steering.begin(server_round)
        eligible = of_types(self._roster, current.phase.types)
        sampled = sample(eligible, settings.participation, settings.seed, server_round)
        sizes = {
            node: size
            for node, client in sampled.items()
            if (size := client.labelled + current.pseudo_label * client.unlabelled)
        }
        # If large clients took more steps as well as weighing more, their classes would take over.
        common_steps = settings.recipe.steps_for(sum(sizes.values()) / max(len(sizes), 1))
        training = Training(
            steps=common_steps if settings.recipe.equal_steps else None,
            learning_rates=current.learning_rates,
            label_frequency=self._label_frequency,
            label_worth=self._worth,
            thresholds=self._phi.by_class if self._phi else None,
        )
        # The longest jobs go first, so that no worker is left with one at the end.
        longest_first = sorted(sizes, key=lambda node: -sizes[node])
        return self._messages(server_round, arrays, longest_first, training)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._phi, self._survey = self._steering.begin(server_round)
        return self._messages(server_round, arrays, [], None)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        self._tally, average = Tally(self._classes), Average()
        by_type = self._settings.recipe.weighting == "type"
        for reply in replies:
            report = Report.unpack(reply.content)
            self._tally.add(report)
            client = self._roster[reply.metadata.src_node_id]
            if report.confidence and self._steering.round(server_round).stage:
                self._anchors.observe(client.name, report.confidence)
            if update := report.update:
                weights = weights_in(reply.content)
                self._tally.bytes += 2 * weights.nbytes
                mass = self._worth * update.true_labels + update.pseudo_labels
                average.add(client.type if by_type else "all", weights, mass)
        self._steering.conclude(server_round, self._tally)
        mean = average.result()
        if mean is not None and not np.isfinite(mean).all():
            raise TwopflError(
                f"Training diverged in round {server_round}. Lower recipe.learning_rate."
            )
        metrics = MetricRecord({"images-trained": self._tally.images_trained})
        return None if mean is None else to_record(mean), metrics

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        self._tally = Tally(self._classes)
        for reply in replies:
            self._tally.add(Report.unpack(reply.content))
        return MetricRecord({"pseudo-label-ratio": self._tally.survey.ratio})

    def _messages(
        self, number: int, arrays: ArrayRecord, trainers: list[int], training: Training | None
    ) -> list[Message]:
        steering = self._steering
        task = Task(
            settings=self._settings,
            round=number,
            validate_model=training is not None and steering.can_validate(number),
            hold_out=training is not None and steering.round(number).hold_out,
            anchor=None,
            survey=self._survey.by_class if self._survey else None,
            training=training,
        )
        # Clients that sit out still validate, or rounds would be judged on different images.
        busy = set(trainers)
        onlookers = [
            node
            for node, client in self._roster.items()
            if node not in busy
            and ((self._survey and client.unlabelled) or (task.validate_model and client.held_out))
        ]
        look = task.but(training=None)
        orders = [(node, task, MessageType.TRAIN) for node in trainers]
        orders += [(node, look, MessageType.EVALUATE) for node in onlookers]
        anchors = self._anchors.by_client()
        return [
            Message(body.but(anchor=anchors.get(self._roster[node].name)).pack(arrays), node, kind)
            for node, body, kind in orders
        ]

    def _ldr(self, pseudo_label_ratio: float) -> float:
        return (self._labelled + pseudo_label_ratio * self._unlabelled) / self._images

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
            ldr=self._ldr(tally.pseudo_labels.ratio) if phi else None,
            pseudo_label_ratio=tally.pseudo_labels.ratio if phi else None,
            pseudo_label_accuracy=tally.pseudo_labels.accuracy,
            clients=tally.clients_trained,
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
            ldr=self._ldr(survey.ratio),
            pseudo_label_ratio=survey.ratio,
            pseudo_label_accuracy=survey.accuracy,
        )
