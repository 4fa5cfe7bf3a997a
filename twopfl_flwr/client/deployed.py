"""A deployed site's data. Every message starts a new process, so what is slow is kept on disk."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from twopfl_flwr.client.simulation import partition_name, simulated_site
from twopfl_flwr.client.site import Site
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.cache import cache_folder, stamp
from twopfl_flwr.data.classes import renumber
from twopfl_flwr.data.files import is_npz, read_all
from twopfl_flwr.data.images import Dataset, Images, Labelled
from twopfl_flwr.data.sites import check_trainable
from twopfl_flwr.data.sources import with_validation
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.names import digest
from twopfl_flwr.storage import write_whole


def own_site(name: str, path: Path, settings: Settings) -> Site:
    if settings.dataset.source != "sites":
        raise TwopflError(
            f"The job asks for dataset={settings.dataset.source}, but this site serves its own "
            "images. Run the job with dataset=sites, or start the site with --partition."
        )
    classes, side = settings.dataset.declared()

    def read() -> Dataset:
        return read_all([path], side)[0]

    is_archive = is_npz(path) and path.exists()
    data = _kept(path, f"{side} {stamp(path.stat())}", read) if is_archive else read()
    check_trainable(data, path)
    data = renumber(data, classes, path)
    data = data.with_channels(settings.dataset.channels or data.train.images.shape[2])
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
    with cache_folder(key) as folder:
        index = folder / f"{digest(version)}.json"
        if not index.exists():
            data = read()
            for stale in folder.glob("*.json"):
                stale.unlink()
            for name, part in data.splits.items():
                part.images.save(folder / f"{name}-images.npy")
                np.save(folder / f"{name}-labels.npy", part.labels)
            names = {name: part.images.names() for name, part in data.splits.items()}
            write_whole(index, json.dumps([data.classes, names]).encode())
        classes, names = json.loads(index.read_bytes())
        splits = {
            name: Labelled(
                Images.of(np.load(folder / f"{name}-images.npy", mmap_mode="r"), files),
                np.load(folder / f"{name}-labels.npy"),
            )
            for name, files in names.items()
        }
    return Dataset(tuple(classes), splits["train"], None, None).with_splits(splits)
