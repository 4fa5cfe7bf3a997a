"""`twopfl check --preview`: images as a model will see them."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from twopfl_flwr.data.images import Dataset
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.storage import write_whole

MAX_IMAGES = 200


def check_apart(root: Path, folder: Path) -> None:
    if folder.resolve().is_relative_to(root.resolve()):
        raise TwopflError(
            f"{folder} is inside {root}, where the previews would pass for data. Choose another."
        )


def write_previews(root: Path, datasets: Mapping[Path, Dataset], folder: Path) -> int:
    """Save an evenly spaced sample, each under its path from `root`. Returns how many."""
    parts = [
        (path.relative_to(root) / ("" if data.folder else f"{split}_images"), part.images)
        for path, data in datasets.items()
        for split, part in data.splits.items()
    ]
    starts = np.cumsum([0, *(len(images) for _, images in parts)])
    count = min(int(starts[-1]), MAX_IMAGES)
    for pick in np.arange(count) * starts[-1] // max(count, 1):
        index = starts.searchsorted(pick, "right") - 1
        place, images = parts[index]
        image, file = images[np.array([pick - starts[index]])], io.BytesIO()
        image.as_pil(0).save(file, "PNG")
        write_whole(folder / place / f"{image.names()[0]}.png", file.getvalue())
    return count
