"""Prints the tables of docs/results.md on federations of real images."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import tasks
from benchmarks.harness import percent, print_table
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.sources import cached_sites
from twopfl_flwr.learning import backbone_files, devices
from twopfl_flwr.learning.frozen import as_trained
from twopfl_flwr.outcomes import read_result

# These two put the labels of all sites in one place, which a federation may not.
CENTRAL = {"Pooled labels": "", "Every label": "-all-labels"}


def federated(root: Path, seed: int, words: str) -> dict[str, float]:
    folder = tasks.run(arguments, root, seed, words)
    return {site.name: site.balanced_accuracy for site in read_result(folder).sites}


def central(root: Path) -> dict[str, float]:
    """Logistic regression on the backbone's last class token and mean patch, without adaptation."""
    settings = compose(["dataset=sites", f"dataset.root='{root}'", "model=pretrained"])
    settings = settings.but(model=settings.model.but(sha256=backbone_files.publish(settings.model)))
    device, train, tests = devices.select_devices("auto")[0], [], {}

    def last_block(part):
        return np.split(part.images.pixels()[:, 0, 0], 3, axis=1)[-1], part.labels

    with redirect_stdout(sys.stderr):
        for name, data in cached_sites(settings.dataset).members.items():
            labelled = data.with_splits({"train": data.train.only_labelled(), "test": data.test})
            _, encoded = as_trained(settings, labelled, device)
            tests[name] = last_block(encoded.test)
            train += [last_block(encoded.train)] if len(encoded.train) else []
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    model.fit(*map(np.concatenate, zip(*train, strict=True)))
    return {
        name: recall_score(y, model.predict(x), labels=np.unique(y), average="macro")
        for name, (x, y) in tests.items()
    }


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
