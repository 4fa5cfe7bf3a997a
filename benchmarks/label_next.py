"""Do 300 labels chosen by the label-next lists help more than 300 random ones?"""

import argparse
import csv
import sys
import tempfile
from contextlib import redirect_stdout

import numpy as np

from benchmarks.derived import public
from benchmarks.harness import percent, print_table
from twopfl_flwr.api import Arrays, Run, train
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.partition import partition

BUDGET = 300
SETTINGS = [
    "dataset.mirror=true",
    "dataset.shift=0.05",
    "threshold.range=[0.5,0.7]",
    "report=false",
]


def one_seed(fashion, seed: int, words: list[str]) -> list[float]:
    """The clients of protocol=scarce become sites, and share the budget by their sizes."""
    shares = partition(fashion.train.labels, compose(["protocol=scarce"]).protocol, seed)
    test = Arrays(fashion.test.images.pixels(), fashion.test.labels)
    ends = np.cumsum([len(share.unlabelled) for share in shares])
    quotas = np.diff(np.rint(BUDGET * ends / ends[-1]), prepend=0).astype(int)

    def run(added, out: str) -> Run:
        sites = {}
        for number, (share, rows) in enumerate(zip(shares, added, strict=True)):
            own = fashion.train[np.concatenate([share.labelled, share.unlabelled])]
            known = np.isin(np.arange(len(own)), [*range(len(share.labelled)), *rows])
            sites[f"site-{number}"] = Arrays(own.images.pixels(), np.where(known, own.labels, -1))
        return train(*SETTINGS, *words, f"seed={seed}", f"out={out}", sites=sites, test=test)

    with tempfile.TemporaryDirectory() as scratch:
        first, rng, listed, drawn = (
            run([[]] * len(shares), f"{scratch}/0"),
            np.random.default_rng(seed),
            [],
            [],
        )
        for number, (share, quota) in enumerate(zip(shares, quotas, strict=True)):
            path = first.folder / f"sites/site-{number}/label-next.csv"
            rows = list(csv.DictReader(path.read_text().splitlines())) if quota else []
            listed.append(
                [int(row["file"]) for row in rows if row["purpose"] == "training"][:quota]
            )
            drawn.append(len(share.labelled) + rng.permutation(len(share.unlabelled))[:quota])
        runs = [first, run(drawn, f"{scratch}/1"), run(listed, f"{scratch}/2")]
    return [finished.result.accuracy for finished in runs]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--root", default="~/.cache/twopfl", help="where the data is")
parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
arguments = parser.parse_args()
with redirect_stdout(sys.stderr):
    data = public("fashion-mnist", arguments.root)
    by_seed = [one_seed(data, seed, arguments.set) for seed in range(3)]
print_table(
    ["Labels", "Test accuracy %", "Seeds 0, 1, 2"],
    [
        [name, percent(scores), ", ".join(f"{100 * score:.2f}" for score in scores)]
        for name, scores in zip(
            ("600", "and 300 random", "and 300 listed"), zip(*by_seed, strict=True), strict=True
        )
    ],
)
