"""Reading and predicting on folders of images, beside torchvision's ImageFolder."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import measure, print_table, spread
from benchmarks.offline import BIN, ROOT

# Files, their side and format, and the side that they are read at.
CASES = [(10_000, 28, "png", 28), (10_000, 256, "jpg", 64), (500, 1024, "png", 224)]
OURS = """
import sys, time
from pathlib import Path
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.findings import Findings
from twopfl_flwr.data.sites import read_site
settings = compose(["dataset=sites", f"dataset.size={sys.argv[2]}"]).dataset
started = time.perf_counter()
images = read_site(Path(sys.argv[1]), settings, Findings()).train.images
max(chunk.max() for chunk in images.chunks())
print(time.perf_counter() - started)
"""


def compare(scratch: Path, repeats: int) -> None:
    peer, reading, predicting = [sys.executable, ROOT / "benchmarks/peers/image_folder.py"], [], []
    for count, side, suffix, size in CASES:
        folder, run = scratch / f"images-{side}", scratch / f"run-{side}"
        _write(folder, count, side, suffix)
        seconds = []
        for repeat in range(repeats):
            cache = {"TWOPFL_CACHE": str(scratch / f"cache-{side}-{repeat}")}
            ours = [sys.executable, "-c", OURS, folder, size]
            seconds.append(
                [
                    float(measure(words, **cache).output.split()[-1])
                    for words in ([*peer, folder, size], ours, ours)
                ]
            )
        name = f"{count:,} {suffix.upper()} of {side}×{side}, at {size}"
        reading.append([name, *_cells(seconds)])
        if count < 10_000:
            continue
        job = f"dataset=files dataset.root={folder} dataset.size={size} out={run}"
        job += " rounds=[1,0,0] recipe.max_steps=25"
        measure([BIN / "twopfl", "run", *job.split()], **cache)
        commands = (
            [*peer, folder, size, run],
            [BIN / "twopfl", "predict", run, folder, "--out", run / "guesses.csv"],
        )
        predicting.append(
            [
                name,
                *_cells([[measure(words).seconds for words in commands] for _ in range(repeats)]),
            ]
        )
    print_table(
        ["Reading, s", "ImageFolder", "First time", "Lead", "From the cache", "Lead"], reading
    )
    print_table(["Predicting, s", "Plain loop", "`twopfl predict`", "Lead"], predicting)


def _cells(seconds: list[list[float]]) -> list[str]:
    peer, *ours = np.transpose(seconds).tolist()
    cells = [spread(peer, ".2f")]
    for times in ours:
        cells += [spread(times, ".2f"), f"{np.median(peer) / np.median(times):.1f}×"]
    return cells


def _write(folder: Path, count: int, side: int, suffix: str) -> None:
    """Smooth colour fields with some grain, which compress about as photographs do."""
    rng = np.random.default_rng(0)
    grain = rng.integers(12, size=(side, side, 3), dtype="u1")
    for number in range(count):
        path = folder / f"class-{number % 4}" / f"{number}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        field = Image.fromarray(rng.integers(240, size=(6, 6, 3), dtype="u1")).resize((side, side))
        Image.fromarray(np.asarray(field) + grain).save(path, compress_level=1)
