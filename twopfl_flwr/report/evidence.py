"""Scores over seeds and differences between runs, with 95% intervals, and what they rest on.

Seeds share their test images, so more seeds do not make up for a small test set. An interval is
therefore as wide as a single run's, widened by Student's interval for the mean over seeds.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from twopfl_flwr.config.schema import Frozen
from twopfl_flwr.errors import listing
from twopfl_flwr.evaluation import intervals
from twopfl_flwr.evaluation.intervals import Estimate, Interval
from twopfl_flwr.outcomes import RunResult, Scores, verdict, with_interval


class Score(NamedTuple):
    value: float
    interval: Interval | None  # None in format 1.

    def __str__(self) -> str:
        return with_interval(*self)

    @property
    def in_words(self) -> str:
        if not self.interval:
            return f"{self.value:.2%}"
        return f"{self.value:.2%} (95% interval {self.interval[0]:.1%} to {self.interval[1]:.1%})"


class Gain(NamedTuple):
    value: float
    interval: Interval | None  # None if the scores have none, or cover different images.

    def __str__(self) -> str:
        if not self.interval:
            return f"cannot tell: {100 * self.value:+.1f} (no interval)"
        return verdict(*self)

    @property
    def finding(self) -> str:
        """One of "better", "worse" and "cannot tell"."""
        return str(self).partition(":")[0]


def score(record: Frozen, name: str = "accuracy") -> Score | None:
    value = getattr(record, name)
    return None if value is None else Score(value, getattr(record, f"{name}_interval"))


def over_seeds(scores: Iterable[Score | None]) -> Score | None:
    if not (known := [one for one in scores if one]):
        return None
    return Score(*_pooled(known, least=0))


def difference(first: Score, second: Score) -> Gain:
    if not (first.interval and second.interval):
        return Gain(first.value - second.value, None)
    gap = intervals.difference(
        Estimate(first.value, *first.interval), Estimate(second.value, *second.interval)
    )
    return Gain(gap.value, gap.interval)


def gain(own: Mapping[int, RunResult], other: Mapping[int, RunResult]) -> Gain:
    """In accuracy, between scored results by seed, paired at the seeds that both have, if any."""
    seeds = own.keys() & other.keys()
    sides = [[side[seed] for seed in sorted(seeds or side)] for side in (own, other)]
    first, second = (list(filter(None, map(score, side))) for side in sides)
    if seeds:
        found = Gain(*_pooled(list(map(difference, first, second)), least=-1))
    else:
        found = difference(Score(*_pooled(first, least=0)), Score(*_pooled(second, least=0)))
    # If a site answered in only one run, the difference may be due to that site.
    places = [[result.measured_at for result in side] for side in sides]
    alike = places[0] == places[1] if seeds else all(a == b for a in places[0] for b in places[1])
    return found if alike else Gain(found.value, None)


def unlabelled_effect(gain: Gain) -> str:
    """A sentence on a gain over training on labels alone."""
    doubt = "Cannot tell whether unlabelled images helped: the difference from labels alone"
    points = f"{100 * gain.value:+.1f} points"
    if not gain.interval:
        return f"{doubt}, {points}, has no interval."
    low, high = (100 * end for end in gain.interval)
    if gain.finding == "cannot tell":
        return f"{doubt} is {points} (95% interval {low:+.1f} to {high:+.1f})."
    verb, (least, most) = "added" if low > 0 else "cost", sorted((abs(low), abs(high)))
    return (
        f"Unlabelled images {verb} {abs(100 * gain.value):.1f} points "
        f"(95% interval {least:.1f} to {most:.1f})."
    )


def images_scored(scores: Scores) -> int:
    """Format 1 has only the confusion matrix to tell."""
    return scores.images or sum(map(sum, scores.confusion or []))


def coverage(results: Sequence[RunResult]) -> str:
    """As in "714 images at north, south"."""
    counts = list(map(images_scored, results))
    images = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
    images += " image" if max(counts) == 1 else " images"
    if not max(counts):
        images = "an undisclosed number of images"
    if sites := sorted({site for result in results for site in result.measured_at}):
        return f"{images} at {listing(sites)}"
    return f"{images} {'in the test set' if results[0].scored_on == 'test set' else 'at the sites'}"


def _pooled(seeds: Sequence[Score | Gain], least: float) -> tuple[float, Interval | None]:
    values = [seed.value for seed in seeds]
    mean, ends = fmean(values), [seed.interval for seed in seeds if seed.interval]
    if len(ends) < len(seeds):
        return mean, None
    if len(seeds) == 1:
        return mean, ends[0]
    from scipy.special import stdtrit

    between = float(stdtrit(len(seeds) - 1, 0.975)) * stdev(values) / math.sqrt(len(seeds))
    below, above = (math.hypot(fmean(end) - mean, between) for end in zip(*ends, strict=True))
    return mean, (max(mean - below, least), min(mean + above, 1))
