"""A client's round: score the global model, then let the method measure and train it."""

import numpy as np
from numpy.typing import ArrayLike

from twopfl_flwr.adaptation.site import Look
from twopfl_flwr.data.images import Labelled, rank_in_class
from twopfl_flwr.data.local import Site, enough
from twopfl_flwr.evaluation import familiarity, scoring
from twopfl_flwr.evaluation.scoring import Scored, validation
from twopfl_flwr.messages import ACTIVITIES, Task
from twopfl_flwr.methods import create
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.parts.pseudo_labels import accept


def perform(task: Task, site: Site, look: Look, client: Client) -> dict[str, ArrayLike]:
    """Returns the statistics, which strategy/requests.py and the method have declared."""
    method, asked = create(task.settings, task.federation, task.state), task.statistics
    with client.clock.timing("evaluation"):
        values = _scores(task, site, look, client)
        if any(statistic.everyone for statistic in asked.values()):
            values |= method.evaluate(client)
    with client.clock.timing("pseudo_labelling"):
        if "phase_pseudo_labels" in asked and task.phase_thresholds and len(client.unlabelled):
            labels = accept(method.predict(client), task.phase_thresholds)
            values["phase_pseudo_labels"] = client.count_pseudo_labels(labels)
        if task.train:
            values |= method.train(client) or {}
    if "seconds" in asked:
        values["seconds"] = [client.clock.seconds.get(activity, 0) for activity in ACTIVITIES]
    return values | client.statistics


def _scores(task: Task, site: Site, look: Look, client: Client) -> dict[str, ArrayLike]:
    asked, network = task.statistics, client.network
    values: dict[str, ArrayLike] = {}
    if "held_out" in asked:
        values["held_out"] = scoring.hits(client.held_out_probabilities, client.held_out.labels)
    if "test" in asked:
        values["test"] = Scored.of(network, site.scored(task.settings.recipe.hold_out)).moments()
    if "val" in asked:
        values["val"] = Scored.of(network, [site.val]).moments()
    if "losses" in asked:
        unseen = {"held_out": client.held_out, "val": site.val}
        if task.settings.init:
            unseen.pop("held_out")
        measured = validation(network, [part for name, part in unseen.items() if name in asked])
        values |= {name: measured[name] for name in measured.keys() & asked.keys()}
    if "feature_counts" in asked:
        images, _ = familiarity.split(site.data.train[site.usable(task.settings.recipe.hold_out)])
        logits, features = network.infer(images)
        values |= familiarity.sums(network.spec, logits, look.unshifted(features, network.model))
    if "fit" in asked:
        every_class = np.argsort(rank_in_class(client.labels), kind="stable")
        picks = every_class[: int(asked["fit"].limit)]
        sample = enough(Labelled(client.images[picks], client.labels[picks]), site.fewest_validated)
        probabilities = scoring.predict(network, sample)
        values["fit"] = scoring.hits(probabilities, sample.labels)
        values["fit_ranks"] = scoring.ranks(probabilities, sample.labels)
    return values
