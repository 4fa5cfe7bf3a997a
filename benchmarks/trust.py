"""Measures calibration, warnings and the marking of unfamiliar images, on real federations."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import tasks
from benchmarks.harness import percent, print_table
from twopfl_flwr.api import Run

OWN, OTHER = 75, 25  # Test images from each site.


def sample(site: Path, count: int, seed: int) -> np.ndarray:
    files = np.random.default_rng(seed).permutation(sorted(site.glob("test/*/*")))[:count]
    pictures = (Image.open(file).convert("RGB") for file in files)
    return np.stack([one.resize((168, 168), Image.Resampling.BILINEAR) for one in pictures])


def with_stranger(root: Path, other: Path, seed: int) -> Path:
    """The same sites, and one more whose unlabelled images are of another task."""
    place = arguments.out / "data" / str(seed) / f"{root.name}-and-{other.name}"
    if not place.exists():
        shutil.copytree(root, place)
        (place / "stranger").mkdir()
        for number, file in enumerate(sorted(max(other.iterdir()).glob("train/*/*"))):
            shutil.copy(file, place / f"stranger/{number}{file.suffix}")
    return place


def balanced(run: Run) -> float:
    return np.mean([s.balanced_accuracy for s in run.result.sites if s.name != "stranger"])


def measure(task: str, seed: int) -> tuple[list[float], list[str], bool]:
    root = arguments.root / str(seed) / task
    run = Run(tasks.run(arguments, root, seed))
    sites, model = sorted(root.iterdir()), run.model
    others = [root.with_name(name) for name in arguments.tasks]
    others = [one for one in others if not any(one.glob(f"*/test/{model.classes[0]}"))]
    own = [model.predict(sample(site, OWN, seed), site.name).unfamiliar for site in sites]
    foreign = [sample(site, OTHER, seed) for other in others for site in sorted(other.iterdir())]
    joined = Run(tasks.run(arguments, with_stranger(root, others[0], seed), seed))
    figures = [
        run.result.calibration_error,
        np.concatenate(own).mean(),
        model.predict(np.concatenate(foreign)).unfamiliar.mean(),
        balanced(joined) - balanced(run),
    ]
    named = [site.name for site in run.result.sites if site.warnings]
    return figures, named, any(s.warnings for s in joined.result.sites if s.name == "stranger")


arguments = tasks.parser_for(__doc__).parse_args()
rows = []
for task in arguments.tasks:
    figures, named, found = zip(*(measure(task, seed) for seed in arguments.seeds), strict=True)
    *shares, cost = map(percent, np.transpose(figures).tolist())
    sites = "; ".join(", ".join(names) or "none" for names in named)
    rows.append([task, *shares, sites, f"{sum(found)} of {len(found)}", cost])
marked = ["Own images marked", "Other tasks' marked"]
stranger = ["Foreign site named", "Its effect on the others"]
print_table(["Task", "Calibration error", *marked, "Sites named, by seed", *stranger], rows)
