"""After the last round: calibrates the model, and has the sites score it and look for failure."""

from dataclasses import dataclass

import numpy as np

from twopfl_flwr import statistics
from twopfl_flwr.adaptation.site import declare_likeness
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.evaluation import decision, familiarity, scoring
from twopfl_flwr.messages import ASSESS, FAMILIARITY, Assessment, Profile, Weights, to_record
from twopfl_flwr.statistics import Declared, Statistic, Statistics
from twopfl_flwr.strategy.exchange import Exchange
from twopfl_flwr.strategy.setup import Setup

ARMS = ("labels_only", "alone")  # The other ways to train, which compare=true tries.


@dataclass(frozen=True)
class Scope:
    """What the sites are asked about."""

    settings: Settings
    sites_score: bool  # The server has no test set.
    sets_limit: bool  # Of the model's familiarity.
    trained_at: list[str] | None = None

    def declare(self, client: Profile) -> Declared:
        settings, classes, images = self.settings, len(client.labels_by_class), client.scored_on
        if self.trained_at is not None and client.name not in self.trained_at:
            images = client.labelled + client.validated_on + client.tested_on
        own = {"hits": Statistic(shape=(classes, 2), limit=images, exact=True)}
        own["correct"] = scoring.declare_moments(images)
        if settings.is_private:
            own["outcomes"] = Statistic(shape=(2,), limit=images)
        is_named = settings.dataset.source == "sites"
        if is_named or self.sites_score:
            own |= scoring.declare_details(classes, images)
        own["likeness"] = declare_likeness(settings, client)
        own["collapse"] = Statistic(
            shape=(classes,), limit=100 * is_named * bool(client.unlabelled)
        )
        for arm in ARMS if settings.compare else ():
            own[arm] = scoring.declare_moments(images, 3)  # Right, gained and lost.
        votes = self.sets_limit and client.takes_part(settings.method.types)
        return own | {"reach": familiarity.declare_reach(votes)}


def calibrate(setup: Setup, totals: Statistics) -> list[str]:
    """Fits the run's decision and familiarity to the final evaluation. Returns any warnings."""
    state, network, dataset = setup.state, setup.network, setup.dataset
    validation = {name: totals[name].copy() for name in ("losses", "margins")}
    validation["losses"] += np.array(state.progress.losses or 0)
    if dataset.val:
        statistics.add(validation, scoring.validation(network, [dataset.val]))
    expected, is_self_trained = state.expected_temperature, bool(state.progress.thresholds)
    temperature = decision.temperature(validation["losses"], expected, is_self_trained)
    state.decision, warnings = decision.fit(
        temperature, validation["margins"], setup.settings.operating_point, state.classes
    )
    if "feature_counts" in totals:
        fitted = familiarity.fit(totals)
    else:
        fitted = familiarity.fit_centrally(network, dataset.train)
    _set_familiarity(setup, fitted)
    return warnings


def assess(
    setup: Setup,
    weights: Weights,
    baseline: Weights | None = None,
    trained_at: list[str] | None = None,
) -> Exchange:
    """`baseline` is the model from labels only. `trained_at` is for a model of another run's."""
    settings, state = setup.settings, setup.state
    fitted = state.reference.get(FAMILIARITY)
    sets_limit = bool(fitted and np.isinf(fitted["limit"]).any())
    scope = Scope(settings, setup.dataset.test is None, sets_limit, trained_at)
    body = Assessment(
        settings=settings,
        run=state.name,
        decision=state.decision,
        federation=setup.federation(),
        trained_at=trained_at,
    )
    models = {"weights": weights} | ({} if baseline is None else {"baseline": baseline})
    arrays = {name: to_record(vector) for name, vector in models.items()}
    exchange = setup.ask(ASSESS, body, scope.declare, arrays)
    if fitted and sets_limit:
        _set_familiarity(setup, familiarity.with_limit(fitted, exchange.totals["reach"]))
    return exchange


def _set_familiarity(setup: Setup, arrays: Statistics | None) -> None:
    setup.state.reference.pop(FAMILIARITY, None)
    if arrays:
        setup.state.reference[FAMILIARITY] = arrays
