"""A user's own data: a folder of images, or an .npz file."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from twopfl_flwr.config.schema import DatasetSettings, Scale
from twopfl_flwr.data import scales
from twopfl_flwr.data.batch import Batch, read_batch, sample
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.declaration import NAME
from twopfl_flwr.data.decode import Size, resize
from twopfl_flwr.data.findings import Findings
from twopfl_flwr.data.images import UNLABELLED, Dataset, Images, Labelled
from twopfl_flwr.data.limits import MAX_GIB
from twopfl_flwr.data.npz import image_size, read_npz
from twopfl_flwr.data.scales import SiteScale
from twopfl_flwr.data.walk import walk
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.names import canonical, distinct

LARGEST_DEFAULT_SIZE = 64
_SAMPLED_SITES = 16
Source = Catalogue | Dataset


def is_npz(path: Path) -> bool:
    if path.is_file() and path.suffix.lower() != ".npz":
        raise TwopflError(f"{path} is a single file. Give the folder that holds it, or an .npz.")
    return path.suffix.lower() == ".npz"


def open_source(path: Path) -> Source:
    return read_npz(path) if is_npz(path) else Catalogue(path)


def read_all(
    sources: dict[Path, Source], settings: DatasetSettings, findings: Findings, test: Path | None
) -> dict[Path, Dataset]:
    """Read each source with its own classes, but at a common size and intensity scale.

    A source that declares a range keeps it. The server's `test` set does not affect the scale.
    """
    folders = {path: source for path, source in sources.items() if isinstance(source, Catalogue)}
    known = settings.classes or {name for source in sources.values() for name in source.classes}
    for path, catalogue in folders.items():
        findings.problems(path, catalogue.problems(known))
    size = (settings.size,) * 2 if settings.size else _default_size(list(sources.values()))

    def read(catalogue: Catalogue, scale: Scale | None, require_scale: bool) -> Batch:
        return read_batch(catalogue.root, catalogue.stamps, size, scale, require_scale)

    folders = {path: catalogue for path, catalogue in folders.items() if catalogue.files}
    batches = {
        path: read(
            catalogue, catalogue.declared.range or settings.common_scale, require_scale=False
        )
        for path, catalogue in folders.items()
    }
    own = {path: _own_scale(folders[path], batch) for path, batch in batches.items()}
    common = settings.common_scale or scales.common_scale(own[p] for p in own.keys() - {test})
    found = {}
    for path, source in sources.items():
        if isinstance(source, Dataset):
            found[path] = _with_keys(source).with_images(partial(resized, size=size))
        elif path in batches:
            batch, site = batches[path], None if settings.format_1 else own[path]
            scale = site.under(common) if site else None
            if own[path] and scale != batch.scale:
                batch = read(source, scale, require_scale=True)
            findings.decoded(path, batch)
            dataset = _assemble(source, batch, settings.format_1)
            found[path] = replace(dataset, own_scale=site, scale=scale)
            _report(source, batch, found[path], common, findings)
    return found


def unreadable(file: str, reason: str) -> str:
    return f"{file} cannot be read ({reason}). Replace or remove it."


def resized(images: Images, size: Size) -> Images:
    height, width, channels = images.shape
    if (height, width) == size:
        return images
    if len(images) * size[0] * size[1] * channels > MAX_GIB * 2**30:
        raise TwopflError(f"The images would take over {MAX_GIB} GiB. Lower dataset.size.")
    pixels = np.empty((len(images), *size, channels), np.uint8)
    for row in range(len(images)):
        pixels[row] = resize(images.as_pil(row), size)
    return Images.of(pixels, images.names())


def median_side(paths: Sequence[Path]) -> int | None:
    """The longer side of a typical image in these folders and .npz files, without loading them."""
    sides = []
    for path in paths[:: len(paths) // _SAMPLED_SITES + 1]:
        sides += [max(image_size(path))] if is_npz(path) else _sides(path, walk(path).images)
    return statistics.median_low(sides) if sides else None


def _sides(root: Path, files: Iterable[str]) -> list[int]:
    return [max(one.size) for one in sample([f"{root}/{file}" for file in files])]


def _default_size(sources: Sequence[Source]) -> Size:
    sides = []
    for source in sources:
        if isinstance(source, Dataset):
            return source.train.images.shape[:2]
        sides += _sides(source.root, source.files)
    side = min(statistics.median_low(sides or [1]), LARGEST_DEFAULT_SIZE)
    return side, side


def _with_keys(data: Dataset) -> Dataset:
    splits = data.splits.items()
    return data.with_splits({name: replace(s, keys=s.images.digests()) for name, s in splits})


def _own_scale(catalogue: Catalogue, batch: Batch) -> SiteScale | None:
    fitted, stated = scales.fit(batch.metadata["extent"]), catalogue.declared.range
    # A stated one counts even without a deep image, or it would reveal whether there is one.
    return SiteScale(own=own, stated=bool(stated)) if (own := stated or fitted) else None


def _assemble(catalogue: Catalogue, batch: Batch, format_1: bool) -> Dataset:
    """Unlabelled images in val/ and test/ can serve no purpose, and are left out."""
    names = [
        name if is_image else ""
        for name, is_image in zip(catalogue.labels, batch.is_image.tolist(), strict=True)
    ]
    classes = distinct(filter(None, names))
    positions = {canonical(name): position for position, name in enumerate(classes)}
    numbers = {name: positions.get(canonical(name), UNLABELLED) for name in set(names)}
    labels = np.array([numbers[name] for name in names], np.int64)
    patients = catalogue.patients(batch.metadata["patient"], format_1)
    everything = Labelled(
        Images.of(batch.pixels, catalogue.files),
        labels,
        requested=np.array(catalogue.requested),
        keys=batch.metadata["digest"],
        links=np.column_stack([np.zeros_like(labels), patients]),
    )
    splits = np.array(catalogue.splits)
    val, test, random_sample = (
        everything[np.flatnonzero(splits == split)].only_labelled() or None
        for split in ("val", "test", "sample")
    )
    train = everything[np.flatnonzero((splits == "train") & batch.is_image)]
    return Dataset(classes, train, val, test, catalogue.root, sample=random_sample)


def _report(
    catalogue: Catalogue, batch: Batch, data: Dataset, common: Scale | None, findings: Findings
) -> None:
    def files(chosen: np.ndarray) -> list[str]:
        return [catalogue.files[position] for position in np.flatnonzero(chosen)]

    problems = [unreadable(catalogue.files[at], reason) for at, reason in batch.failures.items()]
    notes = catalogue.notes.copy()
    if documents := files(~batch.is_image & (batch.metadata["version"] != 0)):
        notes.append(f"DICOM files without an image, so left out: {listing(documents)}.")
    if count := int(batch.is_image.sum()) - sum(map(len, data.splits.values())):
        notes.append(f"{count:,} validation or test images have no label, so are left out.")
    if (scale := data.scale) and data.own_scale and not data.own_scale.stated:
        fix = f"state range = [black, white] in {NAME}"
        if misfit := data.own_scale.misfit(common):
            problems.append(misfit)
        elif off := files(scales.beyond(batch.metadata["extent"], scale)):
            problems.append(
                f"{listing(off)}: far outside the other images' values, {scales.span(scale)}. "
                f"Convert or remove them, or {fix}."
            )
        elif dark := files(scales.faint(batch.metadata["extent"], scale)):
            notes.append(
                f"Nearly black, as values run from {scales.span(scale)}: {listing(dark)}. If they "
                f"are in other units, convert them; or {fix}."
            )
    findings.problems(catalogue.root, problems)
    for note in notes:
        findings.note(catalogue.root, note)
