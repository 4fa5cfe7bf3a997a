"""Each site's part of a run's result, from what it said of the final model."""

from collections.abc import Iterable, Sequence

import numpy as np

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.evaluation import intervals, likeness, noisy, scoring
from twopfl_flwr.evaluation.intervals import Estimate
from twopfl_flwr.messages import Profile
from twopfl_flwr.outcomes import Comparison, Scores, SiteResult
from twopfl_flwr.privacy import releases
from twopfl_flwr.statistics import Statistics
from twopfl_flwr.strategy.assessment import ARMS

# A site is named if the model is surely this much less accurate there than at the others.
_FAR_BELOW = 0.15
_ENOUGH = 20  # Images, for a site's own score to settle the matter.


def site_result(
    site: Profile, own: Statistics, totals: Statistics, classes: Sequence[str], is_named: bool
) -> SiteResult:
    """A simulated client that is not `is_named` has nobody to warn."""
    accuracy = intervals.proportion(own["correct"]) if "correct" in own else None
    result = _unscored(site).but(
        **scoring.fields(accuracy=accuracy),
        balanced_accuracy=scoring.balanced_accuracy(own.get("hits")),
    )
    if accuracy:
        result = result.but(scored_on=round(own["correct"][1]))
    if not is_named:
        return result
    others = intervals.proportion(totals["correct"] - own["correct"]) if accuracy else None
    if accuracy:
        scores = scoring.scores(own, classes)
        result = result.but(
            balanced_accuracy_interval=scores.balanced_accuracy_interval, by_class=scores.by_class
        )
    if ARMS[0] in own:
        result = result.but(comparison=_comparison(own))
    faults = _faults(site, own, classes, accuracy, others)
    if not faults:
        return result
    if not accuracy:
        advice = "Do not use the model there until it is measured: label 30 images of its list."
    elif others and accuracy.high < others.value - _FAR_BELOW:
        advice = "Do not use the model there."
    elif result.scored_on < _ENOUGH:
        advice = "Too few of its images are labelled to tell whether the model works there."
    else:
        advice = f"Go by its own accuracy, {accuracy.value:.0%}, and not by the overall one."
    return result.but(warnings=[f"At {site.name}, {', and '.join(faults)}. {advice}"])


def noisy_result(
    site: Profile, own: Statistics, settings: Settings, classes: Sequence[str]
) -> SiteResult:
    """Under differential privacy."""
    result = _unscored(site).but(type=None)
    if not (scores := noisy_scores([own], settings, classes)):
        return result
    shared = ("accuracy", "accuracy_interval", "balanced_accuracy", "balanced_accuracy_interval")
    return result.but(scored_on=scores.images, **{name: getattr(scores, name) for name in shared})


def noisy_scores(
    sites: Iterable[Statistics], settings: Settings, classes: Sequence[str]
) -> Scores | None:
    """Of those that have anything but noise to give."""
    noise, by_class = (releases.spread(name, settings) for name in ("outcomes", "hits"))
    measured = [own for own in sites if own and noisy.is_measured(own["outcomes"], noise)]
    if not measured:
        return None
    outcomes, hits = (np.sum([own[name] for own in measured], 0) for name in ("outcomes", "hits"))
    root = len(measured) ** 0.5
    return noisy.scores(outcomes, hits, (noise * root, by_class * root), classes)


def _unscored(site: Profile) -> SiteResult:
    return SiteResult(
        name=site.name,
        type=site.type,
        labels_by_class=None if site.bounded else site.labels_by_class,
        unlabelled=None if site.bounded else site.unlabelled,
        scored_on=0 if site.bounded else site.scored_on,
        accuracy=None,
        warnings=[],
    )


def _faults(
    site: Profile,
    own: Statistics,
    classes: Sequence[str],
    accuracy: Estimate | None,
    others: Estimate | None,
) -> list[str]:
    found, look = [], own.get("likeness", likeness.ALIKE)
    if site.left_out:
        found.append("the images are so unlike the labelled ones that they were not trained on")
    elif look != likeness.ALIKE:
        found.append("the images are unlike the labelled ones")
    if np.any(collapse := own.get("collapse", np.zeros(1))):
        name, share = classes[int(collapse.argmax())], collapse.max()
        found.append(
            f"the predictions have collapsed: {share:.0f}% of the images are called {name}"
        )
    if accuracy and others and accuracy.high < others.value - _FAR_BELOW:
        found.append(
            f"the model is right on {accuracy.value:.0%}, against {others.value:.0%} elsewhere"
        )
    return found


def _comparison(own: Statistics) -> Comparison:
    estimates = {}
    for arm in ARMS:
        right, gained, lost = own[arm]
        estimates[arm] = intervals.proportion(right)
        estimates[f"gain_over_{arm}"] = intervals.paired_difference(gained, lost)
    return Comparison(**scoring.fields(**estimates))
