"""From logits to calibrated probabilities, and from those to a class.

Both are fitted to validation labels: those that the model has not trained on, and that give no
score.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from twopfl_flwr.config.schema import Fraction, Frozen, OperatingPoint
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.names import canonical
from twopfl_flwr.statistics import Declared, Floats, Statistic

if TYPE_CHECKING:
    from twopfl_flwr.data.images import Integers

_TEMPERATURES = 2 ** np.linspace(-2, 2, 41)
_LARGEST_LOSS = 5  # For one image, so that a wrong label cannot rule the fit.
_PRIOR_SPREAD = 0.3  # Of the log of the temperature, which a few labels should move only a little.
# Self-training makes a model confident of its own errors, so it makes more than it promises. Both
# figures were chosen on other splits of the real tasks.
_HIDDEN_ERRORS, _SELF_TRAINED_SPREAD = 1.35, 0.2
_MARGINS = np.linspace(-20, 20, 801)  # Between the logits of two classes: the edges of bins.


class Decision(Frozen):
    temperature: Annotated[float, Field(gt=0)] = 1  # Divides the logits (Guo et al., 2017).
    # An operating point: this one of two classes is chosen from this probability up.
    positive: str | None = None
    threshold: Fraction | None = None

    @property
    def operating_point(self) -> str | None:
        if self.positive is None:
            return None
        return f"An image is called {self.positive} from a probability of {self.threshold:.3g} up."

    def probabilities(self, logits: Floats) -> Floats:
        return np.asarray(np.exp(_log_softmax(logits / self.temperature)))

    def choose(self, probabilities: NDArray[np.floating], classes: Sequence[str]) -> "Integers":
        if self.positive is None or self.threshold is None:
            return np.asarray(probabilities.argmax(1))
        column = position(self.positive, classes)
        return np.where(probabilities[:, column] >= self.threshold, column, 1 - column)


def position(name: str, classes: Sequence[str]) -> int:
    return list(map(canonical, classes)).index(canonical(name))


def declare(images: int, wanted: OperatingPoint) -> Declared:
    """For a site with this many validation images."""
    steps = len(_TEMPERATURES)
    return {
        "losses": Statistic(shape=(2, steps), limit=images * steps * (_LARGEST_LOSS + 1)),
        "margins": Statistic(shape=(2, len(_MARGINS)), limit=images * bool(wanted.positive)),
    }


def losses(logits: Floats, labels: "Integers") -> Floats:
    """At each of `_TEMPERATURES`: the summed cross-entropy, and the errors that it promises."""
    rows, logits = np.arange(len(labels)), np.nan_to_num(logits)
    each = (-_log_softmax(logits / temperature) for temperature in _TEMPERATURES)
    return np.transpose(
        [
            (loss[rows, labels].clip(0, _LARGEST_LOSS).sum(), -np.expm1(-loss.min(1)).sum())
            for loss in each
        ]
    )


def margins(logits: Floats, labels: "Integers") -> Floats:
    """For each of two classes, a histogram of how far its images' logits favour it."""
    signed = np.nan_to_num(logits[:, 1] - logits[:, 0]) * (2 * labels - 1)
    counts = np.zeros((2, len(_MARGINS)))
    np.add.at(counts, (labels, (_MARGINS.searchsorted(signed, "right") - 1).clip(0)), 1)
    return counts


def temperature(losses: Floats, expected: float = 1, is_self_trained: bool = False) -> float:
    """From the total of `losses`. A few labels move it only a little from what is expected."""
    (entropies, errors), spread = losses, _PRIOR_SPREAD
    if is_self_trained and errors.all():
        likely = _HIDDEN_ERRORS * np.interp(1, _TEMPERATURES, errors)
        expected, spread = float(np.interp(likely, errors, _TEMPERATURES)), _SELF_TRAINED_SPREAD
    prior = np.square(np.log(_TEMPERATURES / expected) / spread) / 2
    return round(float(_TEMPERATURES[np.argmin(entropies + prior)]), 4)


def fit(
    temperature: float, margins: Floats, wanted: OperatingPoint, classes: Sequence[str]
) -> tuple[Decision, list[str]]:
    """From the total of `margins`. Also returns any warning."""
    decision = Decision(temperature=temperature)
    if wanted.positive is None:
        return decision, []
    positive = position(wanted.positive, classes)
    # Specificity is the sensitivity for the other class.
    kept = positive if wanted.sensitivity else 1 - positive
    share, counts = wanted.sensitivity or wanted.specificity or 0, margins[kept]
    goal = f"{share:.0%} {'sensitivity' if wanted.sensitivity else 'specificity'}"
    if not (images := round(counts.sum())):
        return decision, [f"No validation image is {classes[kept]}, so {goal} could not be set."]
    # A new image falls below the kth lowest of n with a chance of k / (n + 1).
    rank = math.floor((images + 1) * (1 - share) + 1e-9)
    margin = _MARGINS[counts.cumsum().searchsorted(max(rank, 1) - 0.5)]
    threshold = 1 / (1 + math.exp(-margin * (1 if kept == positive else -1) / decision.temperature))
    warning = (
        f"The operating point rests on {images} validation images of {classes[kept]}, too few to "
        f"expect {goal}. Add a val folder, or raise recipe.hold_out."
    )
    return decision.but(positive=classes[positive], threshold=threshold), [warning] * (rank < 1)


def check(wanted: OperatingPoint, classes: Sequence[str]) -> None:
    if wanted.positive is None:
        return
    if len(classes) != 2:
        raise TwopflError(f"operating_point is for two classes, not {len(classes)}. Leave it out.")
    if canonical(wanted.positive) not in map(canonical, classes):
        raise TwopflError(f"Set operating_point.positive to one of {listing(classes)}.")


def _log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
