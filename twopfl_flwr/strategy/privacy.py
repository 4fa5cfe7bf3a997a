"""What a job's privacy settings ask of its method and its size, and what the run says of them."""

import itertools
from collections.abc import Collection

from twopfl_flwr import methods
from twopfl_flwr.config.private import TURNED_OFF
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.messages import Profile
from twopfl_flwr.outcomes import PrivacyResult
from twopfl_flwr.privacy import accounting
from twopfl_flwr.privacy.policy import FEWEST
from twopfl_flwr.privacy.secagg.masks import MOST_SITES
from twopfl_flwr.strategy.state import RunState


def check(settings: Settings, sites: int = 0) -> None:
    if not settings.masks:
        return
    fix = "or set privacy.secure_aggregation=false, and the server will see each site's update"
    if sites > MOST_SITES:
        raise TwopflError(f"Secure aggregation takes up to {MOST_SITES} sites. Use fewer, {fix}.")
    if not settings.is_private and methods.method_class(settings.method).needs_single_updates(
        settings
    ):
        cause, other = f"method={settings.method.label}", "Choose another method"
        if settings.recipe.weighting == "type":
            cause, other = "recipe.weighting=type", "Set recipe.weighting=images"
        raise TwopflError(f"{cause} needs single updates, which masks hide. {other}, {fix}.")


def check_scores_leave(sites: Collection[Profile], has_test_set: bool) -> None:
    rules = sorted({f"{site.name} by rule {rule}" for site in sites for rule in site.withholds})
    if rules and not has_test_set and not any(site.scored_on for site in sites):
        raise TwopflError(
            f"Nothing can score the model, as sites withhold their scores: {listing(rules)}. "
            "Set dataset.test, or have a site change its policy."
        )


def result(settings: Settings, state: RunState) -> PrivacyResult:
    sites, notes, privacy = state.sites.values(), [], settings.privacy
    labelled = [site.name for site in sites if site.labelled]
    if settings.masks and len(labelled) < FEWEST and not settings.is_private:
        notes.append(f"The sums over labelled images rest on {listing(labelled)} alone.")
    for rule, withholding in itertools.groupby(
        sorted((rule, site.name) for site in sites for rule in site.withholds), lambda pair: pair[0]
    ):
        notes.append(f"Scores are withheld by rule {rule} at {listing(n for _, n in withholding)}.")
    found = PrivacyResult(
        secure_aggregation=settings.masks,
        epsilon=None,
        delta=None,
        rounds_with_few_contributors=state.progress.few_contributors,
        notes=notes,
    )
    if not settings.is_private:
        return found
    spent = accounting.epsilon(accounting.budget(privacy), privacy.delta)
    noisy = "Counts and the sites' scores carry noise, and count each patient once."
    return found.but(
        epsilon=round(spent, 5), delta=privacy.delta, notes=[TURNED_OFF, noisy, *notes]
    )
