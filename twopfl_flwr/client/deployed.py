"""A deployed site's data. Every message starts a new process, so what is slow is kept on disk."""

from collections.abc import Callable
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
from twopfl_flwr.errors import TwopflError


def own_site(name: str, path: Path, settings: Settings) -> Site:
    if settings.dataset.source != "sites":
        raise TwopflError(
            f"The job asks for dataset={settings.dataset.source}, but this site serves its own "
            "images. Run the job with dataset=sites, or start the site with --partition."
        )
    settings.dataset.declared()

    def read() -> Dataset:
        return read_site(path, settings.dataset, Findings())

    if is_npz(path) and path.exists():
        data = _kept(path, f"{settings.dataset!r} {cache.stamp(path.stat())}", read)
    else:
        data = read()
    return Site.of(name, with_validation(data) if settings.search else data)


def benchmark_site(root: Path, index: int, clients: int, settings: Settings) -> Site:
    if settings.dataset.is_own:
        raise TwopflError(
            "The job asks for the sites' own images, but this one serves a benchmark's partition. "
            "Start it without --partition, or run the job with a data set such as dataset=mnist."
        )
    settings = settings.but(dataset=settings.dataset.but(root=str(root)))
    job = settings.model_dump_json(include={"dataset", "protocol", "method", "seed", "search"})
    data = _kept(
        (root, index, clients), job, lambda: simulated_site(settings, index, clients)[0].data
    )
    return Site(partition_name(index), data)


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
