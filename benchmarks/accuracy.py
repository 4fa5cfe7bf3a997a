"""Prints the tables of docs/results.md. Runs that have already finished are not repeated."""

import argparse
import json
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from benchmarks import derived
from benchmarks.harness import percent, print_table
from twopfl_flwr.config.compose import compose
from twopfl_flwr.engine.sweep import run_once, sweep
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.report.write import write_report

# The settings of each row, and the file under --root that it reads, if it is not a download.
ROWS = {
    "digits": ("dataset=digits", ""),
    "mnist": ("dataset=mnist", ""),
    "fashion": ("dataset=fashion-mnist", ""),
    "breast": ("dataset=medmnist dataset.name=breastmnist", ""),
    "pneumonia": ("dataset=files", "pneumonia.npz"),
    "mednist": ("dataset=files", "mednist.npz"),
    "fashion-one-labelled": ("dataset=fashion-mnist protocol=one-labelled", ""),
    "fashion-four-labelled": ("dataset=fashion-mnist protocol=four-labelled", ""),
    "fashion-half-percent": ("dataset=fashion-mnist protocol=half-percent", ""),
    "mnist-scarce": ("dataset=mnist protocol=scarce protocol.labels=120", ""),
    "fashion-scarce": ("dataset=fashion-mnist protocol=scarce protocol.labels=600", ""),
    "mednist-scarce": ("dataset=files protocol=scarce protocol.labels=90", "mednist.npz"),
    "pneumonia-scarce": ("dataset=files protocol=scarce protocol.labels=0.05", "pneumonia.npz"),
    # Data that `derived` makes.
    **{
        name: ("dataset=files protocol=scarce protocol.labels=0.02", f"{name}.npz")
        for name in ("photos", "letters", "shoes")
    },
    "fashion-subset": (
        "dataset=files protocol=half-percent protocol.labels=300 rounds=[8,3,2] "
        "dataset.mirror=true dataset.shift=0.05",
        "fashion-subset.npz",
    ),
    "mnist-subset": (
        "dataset=files protocol=scarce protocol.labels=120 rounds=[8,3,2] dataset.warp=0.15",
        "mnist-subset.npz",
    ),
    "letters-subset": (
        "dataset=files protocol=scarce protocol.labels=120 rounds=[8,3,2]",
        "letters-subset.npz",
    ),
    "cifar-subset": (
        "dataset=files protocol=scarce protocol.labels=600 rounds=[8,3,2] dataset.mirror=true",
        "cifar-subset.npz",
    ),
    "fashion-6000": (
        "dataset=files rounds=[6,6,3] dataset.mirror=true dataset.shift=0.05",
        "fashion-6000.npz",
    ),
    "cifar-6000": ("dataset=files rounds=[6,6,3] dataset.mirror=true", "cifar-6000.npz"),
}
MAIN_ROWS = [row for row, (_, file) in ROWS.items() if Path(file).stem not in derived.MAKERS]
ABLATIONS = [
    "method=labels-only",
    "recipe.strong=0",
    "recipe.adjust_logits=false",
    "recipe.weighting=images",
    "recipe.class_bias=false",
    "recipe.label_share=0",
    "recipe.labelling.neighbours=0",
    "recipe.labelling.align=false",
    *(f"threshold.schedule=fixed threshold.value={phi}" for phi in (0.5, 0.7, 0.9)),
]
POSTER_METHODS = ["ideal", "fedavg", "pl-fl", "lpl-fl", "2pfl"]


def row_settings(arguments, row: str) -> list[str]:
    words, file = ROWS[row]
    derived.ensure(Path(arguments.root).expanduser(), file)
    return [*words.split(), f"dataset.root='{Path(arguments.root, file)}'", "report=false"]


def results(arguments, row: str, method: str, change: str = "") -> list[dict]:
    found = []
    for seed in arguments.seeds:
        job = [f"method={method}", f"seed={seed}", *change.split()]
        settings = compose([*row_settings(arguments, row), *job, *arguments.set])
        with redirect_stdout(sys.stderr):
            folder = run_once(arguments.out, " ".join([row, *job]), settings)
        found.append(json.loads((folder / "result.json").read_text()))
    return found


def comparison(arguments) -> None:
    rows, has_gap = [], {"2pfl", "labels-only", "ideal"} <= set(arguments.methods)
    for row in arguments.rows:
        scores = {
            method: [result[arguments.score] for result in results(arguments, row, method)]
            for method in arguments.methods
        }
        rows.append([row, *map(percent, scores.values())])
        if has_gap:
            ours, floor, ceiling = (sum(scores[key]) for key in ("2pfl", "labels-only", "ideal"))
            rows[-1].append(f"{(ours - floor) / (ceiling - floor):.0%}" if ceiling > floor else "–")
    print_table(["Row", *arguments.methods, *["Gap closed"] * has_gap], rows)


def ablation(arguments) -> None:
    """Paired differences on validation data, as it decides what the recipe keeps."""

    def scores(change: str) -> np.ndarray:
        runs = [results(arguments, row, "2pfl", change) for row in arguments.rows]
        return np.array([[run["val_accuracy"] for run in seeds] for seeds in runs])

    whole = scores("")
    rows = [["The whole recipe", *map(percent, whole.tolist()), f"{100 * whole.mean():.2f}"]]
    for change in arguments.changes:
        gains = 100 * (scores(change) - whole)
        cells = (f"{row.mean():+.2f} ± {row.std(ddof=len(row) > 1):.2f}" for row in gains)
        rows.append([f"`{change}`", *cells, f"{gains.mean():+.2f}"])
    print_table(["Change", *arguments.rows, "Mean"], rows)


def rivals(arguments) -> None:
    for row in arguments.rows:
        out, seeds = arguments.out / f"rivals-{row}", ",".join(map(str, arguments.seeds))
        job = ["experiment=rivals", f"seed={seeds}", f"out={out}"]
        with redirect_stdout(sys.stderr):
            sweep([*row_settings(arguments, row), *job, *arguments.set])
        write_report(out, export=True)
        print(row, (out / "figures/comparison.md").read_text(), sep="\n\n")


def poster(arguments) -> None:
    for row in arguments.rows:
        # For each column, that phase as each seed ran it.
        columns = [
            phase
            for method in POSTER_METHODS
            for phase in zip(
                *(run["phases"] for run in results(arguments, row, method)), strict=True
            )
        ]
        print_table(
            [row, *(seeds[0]["name"] for seeds in columns)],
            [
                ["Accuracy %", *(percent([p["accuracy"] for p in seeds]) for seeds in columns)],
                ["LDR %", *(percent([p["ldr"] for p in seeds]) for seeds in columns)],
                [
                    "Rounds",
                    *(f"{statistics.mean(p['rounds'] for p in seeds):g}" for seeds in columns),
                ],
            ],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(table=comparison)
    for table, summary in (
        (poster, "the poster's table for each row"),
        (ablation, "the recipe, less one part"),
        (rivals, "experiment=rivals on each row"),
    ):
        parser.add_argument(
            f"--{table.__name__}", dest="table", action="store_const", const=table, help=summary
        )
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=MAIN_ROWS, metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--changes", nargs="+", default=ABLATIONS, help="for --ablation")
    parser.add_argument("--methods", nargs="+", default=["2pfl", "labels-only", "ideal"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--score", choices=["accuracy", "balanced_accuracy"], default="accuracy")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as recipe=poster"
    )
    parser.add_argument("--root", default="~/.cache/twopfl", help="where the data is")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    arguments = parser.parse_args()
    if arguments.table is ablation:
        arguments.set.append("search=true")
    try:
        arguments.table(arguments)
    except TwopflError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
