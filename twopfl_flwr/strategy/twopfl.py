"""The Strategy. It runs any method, as a list of phases, with one exchange a round."""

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
from twopfl_flwr.strategy import thresholds
from twopfl_flwr.strategy.averaging import Average, label_worth
from twopfl_flwr.strategy.exchange import exchange
from twopfl_flwr.strategy.plan import Round, plan_rounds
from twopfl_flwr.strategy.records import Observer, PhaseRecord, RoundRecord
from twopfl_flwr.strategy.roster import Roster, of_types, sample
from twopfl_flwr.strategy.tally import Tally

log = logging.getLogger(__name__)


class TwoPFL(Strategy):
    def __init__(self, settings: Settings, roster: Roster, observer: Observer) -> None:
        self._settings = settings
        self._observer = observer
        self._plan = plan_rounds(settings)
        self._roster = of_types(
            roster, {kind for phase in settings.method.phases for kind in phase.types}
        )
        self._classes = len(next(iter(roster.values())).labels_by_class)
        self._images = sum(client.labelled + client.unlabelled for client in roster.values())
        self._labelled = sum(client.labelled for client in self._roster.values())
        self._unlabelled = sum(client.unlabelled for client in self._roster.values())
        self._worth = label_worth(settings.recipe.label_share, self._labelled, self._unlabelled)
        self._phi: thresholds.Choice | None = None
        self._survey: thresholds.Choice | None = None
        self._class_bias = np.zeros(self._classes)
        self._tally = Tally(self._classes)

    def summary(self) -> None:
        settings = self._settings
        log.info(
            "method=%s recipe=%s model=%s: %d rounds",
            *(settings.method.name, settings.recipe.name, settings.model.name, len(self._plan)),
        )

    def start(self, grid: Grid, initial_arrays: ArrayRecord) -> Result:  # type: ignore[override]
        """Unlike Flower's loop, this one takes its rounds from the method, and sends no separate
        evaluation: each reply also reports on the model that it was sent."""
        self.summary()
        arrays, timeout = initial_arrays, self._settings.timeout
        finished: RoundRecord | None = None
        for number in range(1, len(self._plan) + 2):
            started, closing = time.perf_counter(), number > len(self._plan)
            configure = self.configure_evaluate if closing else self.configure_train
            replies = exchange(grid, configure(number, arrays, ConfigRecord(), grid), timeout)
            if finished:
                self._observer.round_ended(finished, from_record(arrays))
            if closing:
                self.aggregate_evaluate(number, replies)
            else:
                arrays = self.aggregate_train(number, replies)[0] or arrays
                finished = self._round_record(number, time.perf_counter() - started)
            if self._follows_phase(number):
                self._observer.phase_ended(self._phase_record(number - 1))
        return Result(arrays=arrays)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        settings, current = self._settings, self._plan[server_round - 1]
        self._survey = self._survey_thresholds(server_round)
        if current.pseudo_label:
            self._phi = self._choose_thresholds(server_round)
        eligible = of_types(self._roster, current.phase.types)
        trainers = {
            node: client
            for node, client in sample(
                eligible, settings.participation, settings.seed, server_round
            ).items()
            if client.labelled or current.pseudo_label
        }
        training = Training(
            learning_rates=current.learning_rates,
            label_worth=self._worth,
            thresholds=self._phi.by_class if self._phi and current.pseudo_label else None,
        )
        return self._messages(server_round, arrays, trainers, training)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._survey = self._survey_thresholds(server_round)
        return self._messages(server_round, arrays, {}, None)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        self._tally, average = Tally(self._classes), Average()
        by_type = self._settings.recipe.weighting == "type"
        for reply in replies:
            report = Report.unpack(reply.content)
            self._tally.add(report)
            if update := report.update:
                client = self._roster[reply.metadata.src_node_id]
                weights = weights_in(reply.content)
                self._tally.bytes += 2 * weights.nbytes
                mass = self._worth * update.true_labels + update.pseudo_labels
                average.add(client.type if by_type else "all", weights, mass)
        self._align_classes()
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
        self, number: int, arrays: ArrayRecord, trainers: Roster, training: Training | None
    ) -> list[Message]:
        """The longest jobs go first, so that no worker is left with one at the end."""
        current = self._plan[number - 1] if training else None
        task = Task(
            settings=self._settings,
            round=number,
            validate_model=bool(current) and number > 1 and self._plan[number - 2].hold_out,
            hold_out=bool(current and current.hold_out),
            class_bias=self._class_bias.tolist() if self._class_bias.any() else None,
            survey=self._survey.by_class if self._survey else None,
            training=training,
        )
        labelling = bool(training and training.thresholds)
        longest_first = sorted(
            trainers,
            key=lambda node: -trainers[node].labelled - labelling * trainers[node].unlabelled,
        )
        onlookers = [
            node
            for node, client in self._roster.items()
            if self._survey and client.unlabelled and node not in trainers
        ]
        look = task.but(training=None)
        return [Message(task.pack(arrays), node, MessageType.TRAIN) for node in longest_first] + [
            Message(look.pack(arrays), node, MessageType.EVALUATE) for node in onlookers
        ]

    def _choose_thresholds(self, number: int) -> thresholds.Choice:
        turns = [index for index, turn in enumerate(self._plan, 1) if turn.pseudo_label]
        progress = sum(turn < number for turn in turns) / max(len(turns) - 1, 1)
        schedule = next(
            turn.phase.threshold for turn in self._plan[number - 1 :] if turn.phase.threshold
        )
        return thresholds.choose(schedule, self._settings.threshold, progress, self._classes)

    def _survey_thresholds(self, number: int) -> thresholds.Choice | None:
        """A phase is judged at its last φ or, before there was one, at the first."""
        if not self._follows_phase(number) or not any(turn.phase.threshold for turn in self._plan):
            return None
        return self._phi or self._choose_thresholds(min(number, len(self._plan)))

    def _align_classes(self) -> None:
        """Nudge pseudo-labels toward the class shares that the user gave."""
        totals = self._tally.unlabelled_confidence.sum(1)
        if self._settings.class_shares and totals.any():
            shares = np.array(self._settings.class_shares) / sum(self._settings.class_shares)
            self._class_bias += np.log((shares * totals.sum() + 1) / (totals + 1)).clip(-1, 1)

    def _follows_phase(self, number: int) -> bool:
        """Whether this exchange sends out a phase's final model."""
        return number > len(self._plan) or (
            number > 1 and self._plan[number - 2].phase != self._plan[number - 1].phase
        )

    def _ldr(self, pseudo_label_ratio: float) -> float:
        return (self._labelled + pseudo_label_ratio * self._unlabelled) / self._images

    def _round_record(self, number: int, seconds: float) -> RoundRecord:
        current: Round = self._plan[number - 1]
        tally, phi = self._tally, self._phi if current.pseudo_label else None
        return RoundRecord(
            round=number,
            phase=current.phase.name,
            threshold=phi.mean if phi else None,
            class_thresholds=phi.by_class if phi else None,
            threshold_reason=phi.reason if phi else None,
            held_out_accuracy=tally.held_out_accuracy,
            ldr=self._ldr(tally.pseudo_labels.ratio),
            pseudo_label_ratio=tally.pseudo_labels.ratio if phi else None,
            pseudo_label_accuracy=tally.pseudo_labels.accuracy,
            clients=tally.clients_trained,
            images_trained=tally.images_trained,
            bytes=tally.bytes,
            seconds=seconds,
            client_seconds=tally.clock.seconds,
        )

    def _phase_record(self, last_round: int) -> PhaseRecord:
        phase, survey = self._plan[last_round - 1].phase, self._tally.survey
        return PhaseRecord(
            name=phase.name,
            rounds=sum(turn.phase == phase for turn in self._plan),
            threshold=self._survey.mean if self._survey else None,
            ldr=self._ldr(survey.ratio),
            pseudo_label_ratio=survey.ratio,
            pseudo_label_accuracy=survey.accuracy,
        )
