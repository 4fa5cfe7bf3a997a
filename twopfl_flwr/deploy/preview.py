"""What a job would have a site send, worked out from the job's own declarations."""

import math
from collections.abc import Iterator

import torch

from twopfl_flwr import methods
from twopfl_flwr.adaptation import site as adaptation
from twopfl_flwr.adaptation.levels import LEVELS
from twopfl_flwr.client import handlers
from twopfl_flwr.client.node import Node
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.evaluation import familiarity, likeness
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.learning.models import ModelSpec, frozen_backbone
from twopfl_flwr.learning.network import Network
from twopfl_flwr.messages import (
    Assessment,
    Federation,
    Profile,
    Question,
    Request,
    Subject,
    Survey,
    Task,
)
from twopfl_flwr.strategy.assessment import Scope
from twopfl_flwr.strategy.exchange import as_sent
from twopfl_flwr.strategy.requests import Requests
from twopfl_flwr.strategy.schedule import EarlyStopping, Schedule

_RUN = "preview"


def describe(settings: Settings, node: Node) -> Iterator[str]:
    """Reads the site's data as the job would. Nothing is sent."""
    try:
        profile = Profile.unpack(handlers.describe(Request(settings=settings).pack(), node))
    except ValueError as error:
        raise TwopflError(
            "The job would get only the number of this site's class names that it lacks."
        ) from error
    yield f"When it joins{', with a bound in place of each count' * profile.bounded}:"
    for name, value in profile.model_dump(exclude_none=True).items():
        yield f"  {name}: {value}"
    asked: dict[str, dict[str, str]] = {}
    for when, question in _questions(settings, profile):
        if fields := dict(_fields(as_sent(question, profile))):
            asked.setdefault(when, {}).update(fields)
    for when, fields in asked.items():
        yield f"{when}:"
        yield from (f"  {name}: {amount}" for name, amount in fields.items())
    if settings.masks:
        yield "With each masked sum: fresh public keys, and shares of the sites' masking secrets."


def _fields(question: Question) -> Iterator[tuple[str, str]]:
    for name, one in question.statistics.items():
        size = " × ".join(map(str, one.shape))
        amount = f"{size} numbers" if math.prod(one.shape) > 1 else "1 number"
        how = ", with noise" * question.settings.is_private
        how += ", masked" if name in question.masked else ", as this site's own"
        yield name, amount + how
        if name == "weight":
            yield "weights", "the part of the model that trains" + how


def _questions(settings: Settings, profile: Profile) -> Iterator[tuple[str, Question]]:
    """Each that the job may send this site, and when."""
    side, classes = settings.dataset.size or 224, len(profile.labels_by_class)
    spec = ModelSpec(settings.model, (side, side, profile.channels), classes)
    if settings.model.frozen:
        width = frozen_backbone(spec.model, spec.shape, pretrained=False).width
        spec = ModelSpec(spec.model, spec.shape, classes, width)
    network = Network(spec, torch.device("cpu"))
    # The other sites are unknown. They change no name or shape, but a method needs some labels.
    labels = [count + 1 for count in profile.labels_by_class]
    federation = Federation(labels_by_class=labels, unlabelled=profile.unlabelled)
    for subject, width in _surveys(settings, network).items():
        declared = adaptation.declare(settings, subject, profile, width)
        survey = Survey(settings=settings, run=_RUN, subject=subject, statistics=declared)
        yield f"Once, of its {subject}", survey
    if settings.trains:
        yield from _tasks(settings, profile, federation, network)
    sets_limit = settings.trains and not settings.is_private
    scope = Scope(settings, not settings.dataset.test, sets_limit, None if settings.trains else [])
    assessment = Assessment(settings=settings, run=_RUN, decision=Decision(), federation=federation)
    yield "Of the final model", assessment.but(statistics=scope.declare(profile))


def _surveys(settings: Settings, network: Network) -> dict[Subject, int]:
    standardise = network.model.standardise
    features = len(standardise.mean) if standardise else 0
    widths: dict[Subject, int] = {"counts": 0} if settings.hides_counts else {}
    if settings.trains and settings.dataset.adapt:
        widths["levels"] = (settings.dataset.channels or network.spec.shape[2]) * LEVELS
    if settings.trains:
        widths |= {"appearance": likeness.width(settings.model, features), "features": features}
    return widths


def _tasks(
    settings: Settings, profile: Profile, federation: Federation, network: Network
) -> Iterator[tuple[str, Task]]:
    method, schedule = methods.create(settings, federation, {}), Schedule(settings, EarlyStopping())
    widths = familiarity.width(network), network.spec.features or 0
    for number in range(1, len(schedule) + 2):
        is_final, current = number > len(schedule), schedule.round(min(number, len(schedule)))
        plan = method.plan(current)
        task = Task(
            settings=settings,
            run=_RUN,
            round=current.but(number=number),
            plan=plan,
            federation=federation,
            state={},
            phase_thresholds=[1.0] * federation.classes if plan.thresholds else None,
        )
        requests = Requests(method, task, is_final, not settings.dataset.test, number > 1, *widths)
        has_images = profile.labelled or plan.unlabelled
        trains = not is_final and profile.type in plan.types and bool(has_images)
        when = "After the last round" if is_final else "In a round, at most"
        yield when, task.but(statistics=requests.of(profile, trains))
