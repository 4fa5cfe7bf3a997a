"""What a job would have a site send, worked out from the job's own declarations."""

import math
from collections.abc import Iterator

from twopfl_flwr import methods
from twopfl_flwr.adaptation import site as adaptation
from twopfl_flwr.adaptation.levels import LEVELS
from twopfl_flwr.client import handlers
from twopfl_flwr.client.node import Node
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.models import frozen_backbone
from twopfl_flwr.messages import Federation, Profile, Request, Task
from twopfl_flwr.statistics import Declared
from twopfl_flwr.strategy.requests import Requests
from twopfl_flwr.strategy.schedule import EarlyStopping, Schedule


def declarations(settings: Settings, profile: Profile) -> Iterator[tuple[str, Declared]]:
    """For each message that the job may send this site: when, and what it asks for."""
    if settings.dataset.adapt:
        width = (settings.dataset.channels or profile.channels) * LEVELS
        yield "Once, of its brightness", adaptation.declare(settings, "levels", profile, width)
    if settings.model.name == "pretrained":
        side = settings.dataset.size or 224
        width = frozen_backbone(settings.model, (side, side, 3), pretrained=False).features
        yield "Once, of its features", adaptation.declare(settings, "features", profile, width)

    # The other sites are unknown. They change no name or shape, but a method needs some labels.
    labels = [count + 1 for count in profile.labels_by_class]
    federation = Federation(labels_by_class=labels, unlabelled=profile.unlabelled)
    method, schedule = methods.create(settings, federation, {}), Schedule(settings, EarlyStopping())
    for number in range(1, len(schedule) + 2):
        is_final, current = number > len(schedule), schedule.round(min(number, len(schedule)))
        plan = method.plan(current)
        task = Task(
            settings=settings,
            run="preview",
            round=current,
            plan=plan,
            federation=federation,
            state={},
            phase_thresholds=[1.0] * len(labels) if settings.method.uses_unlabelled else None,
        )
        requests = Requests(method, task, is_final, not settings.dataset.test, number > 1)
        has_images = profile.labelled or plan.unlabelled
        trains = not is_final and profile.type in plan.types and bool(has_images)
        yield "At the end" if is_final else "In a round, at most", requests.of(profile, trains)


def describe(settings: Settings, node: Node) -> Iterator[str]:
    """Reads the site's data as the job would. Nothing is sent."""
    try:
        profile = Profile.unpack(handlers.describe(Request(settings=settings).pack(), node))
    except ValueError as error:
        raise TwopflError(
            "The job would get only the number of this site's class names that it lacks."
        ) from error
    yield "When it joins:"
    for name, value in profile.model_dump(exclude_none=True).items():
        yield f"  {name}: {value}"
    asked: dict[str, dict[str, str]] = {}
    for when, declared in declarations(settings, profile):
        for name, one in declared.items():
            if one.limit:
                size = " × ".join(map(str, one.shape))
                amount = f"{size} numbers" if math.prod(one.shape) > 1 else "1 number"
                asked.setdefault(when, {})[name] = amount
                if name == "weight":
                    asked[when]["weights"] = "the part of the model that trains"
    for when, fields in asked.items():
        yield f"{when}:"
        yield from (f"  {name}: {amount}" for name, amount in fields.items())
