"""A user's own data: a folder of images, or an .npz file."""

import logging
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from twopfl_flwr.data import cache
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.decode import Size, decode_all, resize
from twopfl_flwr.data.images import UNLABELLED, Dataset, Images, Integers, Labelled
from twopfl_flwr.data.npz import read_npz
from twopfl_flwr.errors import DataProblems, TwopflError
from twopfl_flwr.names import distinct, identity

log = logging.getLogger(__name__)
LARGEST_DEFAULT_SIZE = 64
_SAMPLE = 16


def is_npz(path: Path) -> bool:
    if path.is_file() and path.suffix.lower() != ".npz":
        raise TwopflError(f"{path} is a single file. Give the folder that holds it, or an .npz.")
    return path.suffix.lower() == ".npz"


def read_all(paths: Sequence[Path], side: int | None) -> list[Dataset]:
    """Each with its own classes, and all at one size: `side` or, by default, the images' own."""
    sources = [read_npz(path) if is_npz(path) else Catalogue(path) for path in paths]
    for source in sources:
        if isinstance(source, Catalogue) and source.problems:
            raise DataProblems(source.root, source.problems)
    size = (side, side) if side else default_size(sources)
    return [
        _read_folder(source, size)
        if isinstance(source, Catalogue)
        else source.with_images(partial(resized, size=size))
        for source in sources
    ]


def default_size(sources: Sequence[Catalogue | Dataset]) -> Size:
    for source in sources:
        if isinstance(source, Dataset):
            return source.train.images.shape[:2]
    catalogues = [source for source in sources if isinstance(source, Catalogue)]
    sample = [
        f"{catalogue.root}/{file}"
        for catalogue in catalogues
        for file in catalogue.files[:: len(catalogue.files) // _SAMPLE + 1]
    ]
    sides = [max(found[1]) for found in decode_all(sample, (1, 1)) if not isinstance(found, str)]
    side = min(statistics.median_low(sides or [1]), LARGEST_DEFAULT_SIZE)
    return side, side


def decode_problems(files: Sequence[str], failures: dict[int, str]) -> list[str]:
    return [
        f"{files[position]} cannot be read ({reason}). Replace or remove it."
        for position, reason in failures.items()
    ]


def assemble(catalogue: Catalogue, batch: cache.Batch) -> Dataset:
    """Unlabelled images in val/ and test/ can serve no purpose, and are left out."""
    classes = distinct(filter(None, catalogue.labels))
    positions = {identity(name): position for position, name in enumerate(classes)}
    numbers = {name: positions.get(identity(name), UNLABELLED) for name in set(catalogue.labels)}
    labels = np.array([numbers[name] for name in catalogue.labels], np.int64)
    images, requested = Images.of(batch.pixels, catalogue.files), np.array(catalogue.requested)
    everything = Labelled(images, labels, _groups(catalogue), requested)
    splits = np.array(catalogue.splits)
    val, test = (
        everything[np.flatnonzero((splits == split) & (labels != UNLABELLED))] or None
        for split in ("val", "test")
    )
    train = everything[np.flatnonzero(splits == "train")]
    return Dataset(classes, train, val, test, catalogue.root)


def left_out(catalogue: Catalogue, dataset: Dataset) -> str | None:
    count = len(catalogue.files) - sum(map(len, dataset.splits.values()))
    return f"{count:,} validation or test images have no label, so are left out." if count else None


def resized(images: Images, size: Size) -> Images:
    height, width, channels = images.shape
    if (height, width) == size:
        return images
    if len(images) * size[0] * size[1] * channels > cache.MAX_GIB * 2**30:
        raise TwopflError(f"The images would take over {cache.MAX_GIB} GiB. Lower dataset.size.")
    pixels = np.empty((len(images), *size, channels), np.uint8)
    for row in range(len(images)):
        one = images[row : row + 1].pixels()[0]
        pixels[row] = resize(Image.fromarray(one if channels == 3 else one[..., 0]), size)
    return Images.of(pixels, images.names())


def _read_folder(catalogue: Catalogue, size: Size) -> Dataset:
    batch = cache.read_images(catalogue.root, catalogue.files, catalogue.stamps, size)
    if batch.failures:
        raise DataProblems(catalogue.root, decode_problems(catalogue.files, batch.failures))
    dataset = assemble(catalogue, batch)
    for note in filter(None, [*catalogue.notes, left_out(catalogue, dataset)]):
        log.warning("%s: %s", catalogue.root, note)
    return dataset


def _groups(catalogue: Catalogue) -> Integers | None:
    """A group is numbered as its first listed image. An image without one is its own."""
    if not catalogue.groups:
        return None
    groups = np.arange(len(catalogue.files))
    firsts: dict[str, int] = {}
    for position, name in sorted(catalogue.groups.items()):
        groups[position] = firsts.setdefault(name, position)
    return groups
