"""Adds up the counts in one exchange's reports. Sums of integers, so the order is immaterial."""

from dataclasses import dataclass

import numpy as np

from twopfl_flwr.messages import CONFIDENCE_BINS, Acceptance, Contests, Report, Scores
from twopfl_flwr.stopwatch import Stopwatch


@dataclass
class Accepted:
    unlabelled: int = 0
    accepted: int = 0
    marked: int = 0
    correct: int = 0

    def add(self, counts: Acceptance | None) -> None:
        if counts:
            self.unlabelled += counts.unlabelled
            self.accepted += counts.accepted
            if counts.correct is not None:
                self.marked += counts.accepted
                self.correct += counts.correct

    @property
    def ratio(self) -> float:
        return self.accepted / max(self.unlabelled, 1)

    @property
    def accuracy(self) -> float | None:
        return self.correct / self.marked if self.marked else None


class Tally:
    def __init__(self, classes: int) -> None:
        self.pseudo_labels, self.survey = Accepted(), Accepted()
        self.held_out = self.held_out_correct = 0
        self.true_labels = self.clients_trained = self.images_trained = 0
        self.uploads = self.bytes = 0  # Of weights. The bytes include those sent to the clients.
        self.unlabelled_confidence = np.zeros((classes, CONFIDENCE_BINS), np.int64)
        self.held_out_confidence = np.zeros_like(self.unlabelled_confidence)
        self.correct_confidence = np.zeros_like(self.unlabelled_confidence)
        self.predicted = np.zeros(classes, np.int64)
        self.balance = np.zeros((2, classes), np.int64)  # Due, and given.
        self.in_balance: set[str] = set()
        self.contests: list[Contests] = []
        self.clock = Stopwatch()
        # These are by client.
        self.class_totals: dict[str, list[int]] = {}  # Of its pseudo-labels.
        self.test: dict[str, Scores] = {}
        self.val: dict[str, Scores] = {}
        self.fit: dict[str, Scores] = {}

    def add(self, client: str, report: Report) -> None:
        self.pseudo_labels.add(report.pseudo_labels)
        self.survey.add(report.survey)
        self.clock.add(report.seconds)
        if report.update:
            self.clients_trained += 1
            self.true_labels += report.update.true_labels
            self.images_trained += report.update.images_trained
        if report.confidence:
            self.unlabelled_confidence += report.confidence
            self.class_totals[client] = list(map(sum, report.confidence))
        if report.predicted:
            self.predicted += report.predicted
        if report.contests:
            self.contests.append(report.contests)
        if report.balance:
            self.balance += [report.balance.due, report.balance.given]
            self.in_balance.add(client)
        if report.test:
            self.test[client] = report.test
        if report.val:
            self.val[client] = report.val
        if report.fit:
            self.fit[client] = report.fit
        if report.validation:
            self.held_out += report.validation.images
            self.held_out_correct += report.validation.correct
            self.held_out_confidence += report.validation.labelled
            self.correct_confidence += report.validation.labelled_correctly

    @property
    def held_out_accuracy(self) -> float | None:
        return self.held_out_correct / self.held_out if self.held_out else None
