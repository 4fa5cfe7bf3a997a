"""What a site would get without the federation: the same method, on its own images only.

It runs within the site, so this model never leaves it.
"""

from typing import Any

import numpy as np
from pydantic import JsonValue

from twopfl_flwr import methods, statistics
from twopfl_flwr.adaptation.site import Look, feature_sums
from twopfl_flwr.client.memory import contiguous
from twopfl_flwr.client.profile import profile_of
from twopfl_flwr.client.work import perform
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.local import Site
from twopfl_flwr.learning.network import initial_weights
from twopfl_flwr.learning.trainer import Trainer
from twopfl_flwr.messages import Federation, Task, Weights
from twopfl_flwr.strategy.requests import Requests
from twopfl_flwr.strategy.schedule import EarlyStopping, Schedule


def train_alone(settings: Settings, site: Site, trainer: Trainer) -> Weights | None:
    """None if the method finds no label of the site's to start from."""
    own, network = profile_of(site, settings), trainer.network
    if not (own.labelled and own.type in settings.method.first_types):
        return None
    trained, frozen = network.masks.split(initial_weights(network.spec, settings.seed))
    if network.model.standardise:
        # With blocks to tune, the pooled features are not at hand, so the federation's sums stay.
        if not settings.model.tuned_blocks:
            network.model.standardise.fit(feature_sums(site.images))
        frozen = network.masks.split(network.weights())[1]
    weights = network.masks.join(trained, frozen)

    federation = Federation(labels_by_class=own.labels_by_class, unlabelled=own.unlabelled)
    schedule = Schedule(settings, EarlyStopping())
    state: dict[str, JsonValue] = {}
    memory: dict[str, Any] = {}
    for number in range(1, len(schedule) + 1):
        method, current = methods.create(settings, federation, state), schedule.round(number)
        plan = method.plan(current)
        task = Task(
            settings=settings,
            run="alone",
            round=current,
            plan=plan,
            federation=federation,
            state=state,
            train=own.type in plan.types,
        )
        declared = Requests(method, task).of(own, task.train)
        task = task.but(statistics={name: one for name, one in declared.items() if one.limit})
        network.load(weights)
        client = methods.Client(task, site, trainer, weights, memory, None)
        values = statistics.checked(contiguous(perform(task, site, Look(), client)), declared)
        method.update(current, plan, statistics.zeros(declared) | values)
        state, memory = method.state.model_dump(mode="json"), contiguous(client.memory)
        weights = network.weights() if values.get("weight") else weights.copy()
        weights[network.masks.class_bias] = np.array(method.class_bias() or 0)
    return weights
