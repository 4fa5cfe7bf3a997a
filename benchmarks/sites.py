"""Prints the tables of docs/results.md on federations of real images."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import tasks
from benchmarks.harness import percent, print_table
from twopfl_flwr.api import Model
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.images import Dataset
from twopfl_flwr.data.sources import cached_sites
from twopfl_flwr.learning import backbone_files, devices
from twopfl_flwr.learning.frozen import as_trained
from twopfl_flwr.outcomes import read_result

# These two put the labels of all sites in one place, which a federation may not.
CENTRAL = {"Pooled labels": "", "Every label": "-all-labels"}


def federated(root: Path, seed: int, words: str) -> dict[str, float]:
    folder = tasks.run(arguments, root, seed, words)
    if (result := read_result(folder)).privacy.epsilon is None:
        return {site.name: site.balanced_accuracy for site in result.sites}
    # The scores that sites send are noisy, so these are worked out from their test images.
    model, scores = Model.load(folder, "cpu").network.model, {}
    for name, data in encoded_sites(root):
        logits = model.head(model.standardise(torch.from_numpy(data.test.images.pixels()[:, 0, 0])))
        scores[name] = balanced_accuracy(data.test.labels, logits.argmax(1).numpy())
    return scores


def balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    return recall_score(labels, predicted, labels=np.unique(labels), average="macro")


def encoded_sites(root: Path) -> Iterator[tuple[str, Dataset]]:
    """Their labelled images, as the backbone's features."""
    settings = compose(["dataset=sites", f"dataset.root='{root}'", "model=pretrained"])
    settings = settings.but(model=settings.model.but(sha256=backbone_files.publish(settings.model)))
    for name, data in cached_sites(settings.dataset).members.items():
        labelled = data.with_splits({"train": data.train.only_labelled(), "test": data.test})
        with redirect_stdout(sys.stderr):
            _, encoded = as_trained(settings, labelled, devices.select_devices("auto")[0])
        yield name, encoded


def central(root: Path) -> dict[str, float]:
    """Logistic regression on the backbone's last class token and mean patch, without adaptation."""
    train, tests = [], {}

    def last_block(part):
        return np.split(part.images.pixels()[:, 0, 0], 3, axis=1)[-1], part.labels

    for name, data in encoded_sites(root):
        tests[name] = last_block(data.test)
        train += [last_block(data.train)] if len(data.train) else []
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    model.fit(*map(np.concatenate, zip(*train, strict=True)))
    return {name: balanced_accuracy(y, model.predict(x)) for name, (x, y) in tests.items()}


def measure(task: str, column: str) -> dict[str, list[float]]:
    """By site, the balanced accuracy at each seed."""
    seeds = []
    for seed in arguments.seeds:
        root = arguments.root / str(seed) / (task + CENTRAL.get(column, ""))
        seeds.append(central(root) if column in CENTRAL else federated(root, seed, column))
    return {site: [scores[site] for scores in seeds] for site in seeds[0]}


parser = tasks.parser_for(__doc__)
parser.add_argument(
    "--columns",
    nargs="+",
    default=["method=2pfl", "method=labels-only", *CENTRAL],
    help=f"each is a run's settings, or one of: {', '.join(CENTRAL)}",
)
arguments = parser.parse_args()

by_task, by_site, has_gap = [], [], CENTRAL.keys() < set(arguments.columns)
for task in arguments.tasks:
    scores = {column: measure(task, column) for column in arguments.columns}
    means = {column: np.mean(list(sites.values()), 0) for column, sites in scores.items()}
    by_task.append([task, *(percent(seeds.tolist()) for seeds in means.values())])
    if has_gap:
        ours, floor, ceiling = (means[key].mean() for key in (arguments.columns[0], *CENTRAL))
        by_task[-1].append(f"{(ours - floor) / (ceiling - floor):.0%}" if ceiling > floor else "–")
    for site in scores[arguments.columns[0]]:
        by_site.append([task, site, *(percent(sites[site]) for sites in scores.values())])
print_table(["Task", *arguments.columns, *["Gap closed"] * has_gap], by_task)
print_table(["Task", "Site", *arguments.columns], by_site)
