"""A deployed site's data. It is kept between messages, and what is slow also on disk."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from twopfl_flwr.client.simulation import partition_name, simulated_site
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data import cache
from twopfl_flwr.data.files import is_npz
from twopfl_flwr.data.findings import Findings
from twopfl_flwr.data.images import Dataset, Images, Labelled, Pixels
from twopfl_flwr.data.local import Site
from twopfl_flwr.data.repeats import with_validation
from twopfl_flwr.data.sites import read_site
from twopfl_flwr.data.walk import walk
from twopfl_flwr.errors import TwopflError

_held: dict[str, tuple[object, Site]] = {}  # By name, with what it was read from.


def own_site(name: str, path: Path, settings: Settings) -> Site:
    if settings.dataset.source != "sites":
        raise TwopflError(
            f"The job asks for dataset={settings.dataset.source}, but this site serves its own "
            "images. Run the job with dataset=sites, or start the site with --partition."
        )
    settings.dataset.declared()

    def read() -> Dataset:
        return read_site(path, settings.dataset, Findings())

    def site() -> Site:
        if is_npz(path) and path.exists():
            data = _kept(path, f"{settings.dataset!r} {cache.stamp(path.stat())}", read)
        else:
            data = read()
        return Site.of(name, with_validation(data) if settings.search else data)

    return _unless_unchanged(name, (path, settings.dataset, settings.search, _files(path)), site)


def benchmark_site(root: Path, index: int, clients: int, settings: Settings) -> Site:
    if settings.dataset.is_own:
        raise TwopflError(
            "The job asks for the sites' own images, but this one serves a benchmark's partition. "
            "Start it without --partition, or run the job with a data set such as dataset=mnist."
        )
    settings = settings.but(dataset=settings.dataset.but(root=str(root)))
    job = settings.model_dump_json(include={"dataset", "protocol", "method", "seed", "search"})
    name, key = partition_name(index), (root, index, clients)

    def site() -> Site:
        return Site(name, _kept(key, job, lambda: simulated_site(settings, index, clients)[0].data))

    return _unless_unchanged(name, (key, job), site)


def _unless_unchanged(name: str, source: object, read: Callable[[], Site]) -> Site:
    """The cache's files count too, since the site's pixels are mapped from them."""

    def version() -> object:
        return source, _stamps(cache.home().glob("*/*.pixels"))

    if name not in _held or _held[name][0] != version():
        _held.pop(name, None)
        site = read()
        _held[name] = version(), site
    return _held[name][1]


def _files(path: Path) -> object:
    """Changes with any file that reading the site may open."""
    if is_npz(path):
        return _stamps([path])
    found = walk(path)
    return found, _stamps(path / name for name in (*found.sheets, *found.others))


def _stamps(paths: Iterable[Path]) -> dict[Path, str]:
    stamps = {}
    for path in paths:
        with suppress(OSError):
            stamps[path] = cache.stamp(path.stat())
    return stamps


def _kept(key: object, version: str, read: Callable[[], Dataset]) -> Dataset:
    with cache.cache_folder(key) as folder:
        found = cache.load(folder)
        if not found or found[1]["version"] != version:
            found = _save(folder, version, read())
    pixels, arrays = found
    splits, start = {}, 0
    for name in arrays["splits"].tolist():
        columns = {k.partition(" ")[2]: v for k, v in arrays.items() if k.startswith(f"{name} ")}
        names = columns.pop("names").tolist()
        splits[name] = Labelled(Images.of(pixels[start : start + len(names)], names), **columns)
        start += len(names)
    data = Dataset(tuple(arrays["classes"].tolist()), splits["train"], None, None)
    fingerprint, repeats = arrays["counts"].tolist()
    return replace(data.with_splits(splits), fingerprint=fingerprint, repeats=repeats)


def _save(folder: Path, version: str, data: Dataset) -> tuple[Pixels, cache.Arrays]:
    arrays: cache.Arrays = {
        "version": np.array(version),
        "classes": np.array(data.classes),
        "splits": np.array(list(data.splits)),
        "counts": np.array([data.fingerprint, data.repeats]),
    }
    with cache.new_pixel_file(folder) as file:
        for name, part in data.splits.items():
            file.writelines(chunk.data for chunk in part.images.chunks())
            columns = part.columns | {"names": np.array(part.images.names(), str)}
            arrays |= {f"{name} {key}": column for key, column in columns.items()}
        shape = (sum(map(len, data.splits.values())), *data.train.images.shape)
        return cache.save(file, shape, arrays), arrays
