"""Scores a model on a data set's own test or validation split. No decision ever reads it."""

import numpy as np

from twopfl_flwr.data.images import Integers, Labelled
from twopfl_flwr.learning.network import Network


def confusion_matrix(network: Network, data: Labelled) -> Integers:
    classes = network.blueprint.classes
    predicted = network.infer(data.images)[0].argmax(1).cpu().numpy()
    cells = np.bincount(data.labels * classes + predicted, minlength=classes**2)
    return cells.reshape(classes, classes)


def accuracy(confusion: Integers) -> float:
    return float(confusion.trace() / confusion.sum())


def balanced_accuracy(confusion: Integers) -> float:
    """Mean recall over the classes that occur."""
    totals = confusion.sum(1)
    return float(np.mean(confusion.diagonal()[totals > 0] / totals[totals > 0]))
