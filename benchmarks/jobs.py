"""Where the time and memory of whole 2PFL jobs go."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Measurement, measure, print_table, spread, twopfl
from benchmarks.offline import BIN

ACTIVITIES = ["training", "pseudo_labelling", "evaluation", "scoring"]


def on_gpu(dataset: str, root: Path, repeats: int) -> None:
    """By the clock, as processor time says nothing of a GPU's work."""
    runs = {"report=false": [], "report=true": []}
    for _ in range(repeats):
        for report, found in runs.items():
            job = twopfl([f"dataset={dataset}", f"dataset.root={root}", report], gpu=True)
            seconds, start_up = job.result["seconds"], job.result["timing"]["start_up"]
            accuracy = 100 * job.result["accuracy"]
            found.append([start_up, seconds - start_up, seconds, job.process.seconds, accuracy])
    print(f"dataset={dataset} on {job.result['environment']['device']}, in seconds\n")
    print_table(
        ["", "Start-up", "Rounds", "Job", "Whole process", "Accuracy %"],
        [
            [report, *(spread(column, ".1f") for column in zip(*found, strict=True))]
            for report, found in runs.items()
        ],
    )


def breakdown(dataset: str, root: Path) -> None:
    rows = []
    for engine in ("twopfl run", "flwr run"):
        job = twopfl([f"dataset={dataset}", f"dataset.root={root}"], engine)
        timing, cores = job.result["timing"], len(os.sched_getaffinity(0))
        rounds = job.result["seconds"] - timing["start_up"]
        training, labelling, validation, scoring = (timing[name] / cores for name in ACTIVITIES)
        parts = [training, labelling, validation + scoring]
        rows.append(
            [
                engine,
                *(f"{seconds:.1f}" for seconds in (job.process.seconds - rounds, rounds, *parts)),
                f"{1 - sum(parts) / rounds:.1%}",
                f"{job.process.peak_mb:,.0f}",
                f"{job.result['accuracy']:.2%}",
            ]
        )
    print(f"dataset={dataset}, in seconds; work is processor time divided by the cores\n")
    header = ["Start-up", "Rounds", "Training", "Pseudo-labelling", "Evaluation"]
    print_table(["Engine", *header, "Messages and waiting", "Peak MB", "Accuracy"], rows)


def scale(root: Path, scratch: Path, gpu: bool) -> None:
    rng, colour = np.random.default_rng(0), scratch / "colour.npz"
    arrays = {}
    for split, count in (("train", 2000), ("test", 200)):
        labels = arrays[f"{split}_labels"] = rng.integers(3, size=count)
        images = arrays[f"{split}_images"] = rng.integers(
            200, size=(count, 224, 224, 3), dtype="u1"
        )
        images[np.arange(count), :, :, labels] += 55
    np.savez(colour, **arrays)

    mnist = f"dataset=mnist dataset.root={root}"
    cases = {
        "MNIST, 10 clients, all each round": (mnist, 10, 1, 10),
        "MNIST, 100 clients, a tenth each round": (mnist, 100, 0.1, 10),
        "MNIST, 1,000 clients, 1% each round": (mnist, 1000, 0.01, 10),
        "MNIST, 1,000 clients, all each round": (mnist, 1000, 1, 1),
        "2,000 colour images of 224×224, 10 clients": (
            f"dataset=files dataset.root={colour}",
            10,
            1,
            1,
        ),
    }
    rows = []
    for name, (data, clients, share, steps) in cases.items():
        words = (
            f"{data} protocol.clients={clients} participation={share} rounds=[1,2,0] "
            f"recipe.min_steps={steps} recipe.max_steps={steps}"
        )
        job = twopfl(words.split(), gpu=gpu)
        per_round = np.mean([record["seconds"] for record in job.rounds])
        start_up = job.result["timing"]["start_up"]
        rows.append(
            [name, steps, f"{start_up:.1f}", f"{per_round:.2f}", f"{job.process.peak_mb:,.0f}"]
        )
    print_table(["Job", "Steps", "Loading, s", "Round, s", "Peak MB"], rows)

    rows = []
    for rounds in (20, 300):
        steps = "recipe.min_steps=2 recipe.max_steps=2"
        job = twopfl([f"rounds=[2,{rounds - 2},0]", *steps.split()], gpu=gpu)
        last_ten = np.mean([record["seconds"] for record in job.rounds[-10:]])
        rows.append([rounds, f"{last_ten:.3f}", f"{job.process.peak_mb:,.0f}"])
    print_table(["Rounds on digits", "Mean of the last ten, s", "Peak MB"], rows)


def memory(scratch: Path) -> None:
    """The largest promised folders, and small ones that show what the model itself needs."""
    rows = []
    for count, side in ((200_000, 64), (20_000, 224)):
        small, large = (_peak(scratch / f"many-{n}-{side}", n, side) for n in (600, count))
        cells = (small.peak_mb, large.peak_mb, large.peak_mb - small.peak_mb, large.seconds)
        rows.append([f"{count:,} of {side}×{side}", *(f"{cell:,.0f}" for cell in cells)])
    print_table(["Colour images", "Peak MB with 600", "Peak MB", "Difference", "Seconds"], rows)


def _peak(folder: Path, count: int, side: int) -> Measurement:
    """Files are links to a few, which spares the disk alone."""
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / (f"class-{number % 2}" if number < 300 else "unlabelled") / f"{number}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < 50:
            Image.fromarray(rng.integers(256, size=(side, side, 3), dtype="u1")).save(path)
        else:
            path.hardlink_to(folder / f"class-{number % 2}/{number % 50}.bmp")
    words = f"dataset=files dataset.root={folder} dataset.size={side} rounds=[1,1,0]"
    words += f" recipe.min_steps=2 recipe.max_steps=2 out={folder}-run"
    return measure([BIN / "twopfl", "run", *words.split()], TWOPFL_CACHE=f"{folder}-cache")


def answers(repeats: int) -> None:
    rows = []
    for words in ("--help", "run sede=1", "run recipe.batch_size=0"):
        command = ["sh", "-c", f'"$0" {words} || true', BIN / "twopfl"]
        seconds = [measure(command).seconds for _ in range(repeats)]
        rows.append([f"`twopfl {words}`", spread(seconds, ".2f")])
    print_table(["Command", "Seconds"], rows)
