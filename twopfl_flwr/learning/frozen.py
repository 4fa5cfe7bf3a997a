"""A frozen backbone: each image's features are computed once, and then stand in for it."""

import hashlib
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from twopfl_flwr.config.schema import Model
from twopfl_flwr.data.cache import cache_folder
from twopfl_flwr.data.images import Dataset, Images
from twopfl_flwr.host import cores
from twopfl_flwr.learning.backbones import Backbone
from twopfl_flwr.learning.devices import prepare_thread
from twopfl_flwr.learning.models import Blueprint
from twopfl_flwr.learning.network import to_tensor
from twopfl_flwr.storage import write_whole

_BATCH = 32
_lock = threading.Lock()
# For as long as the pixels that they came from are alive.
_in_memory: dict[tuple[int, int, Model], NDArray[np.float32]] = {}


def as_trained(model: Model, data: Dataset, device: torch.device) -> tuple[Blueprint, Dataset]:
    """The part of the model that trains, and the data as that part sees it."""
    shape, features = data.train.images.shape, None
    if model.frozen:
        with _lock:
            data = data.with_images(lambda images: _features(model, images, device))
        features = data.train.images.shape[2]
    return Blueprint(model, shape, len(data.classes), features), data


def _features(model: Model, images: Images, device: torch.device) -> Images:
    source, channels = images.source, images.shape[2]
    if (key := (id(source), channels, model)) not in _in_memory:
        content = hashlib.sha256(source.reshape(-1).data).hexdigest()
        with cache_folder("features", content, source.shape, channels, model) as folder:
            if not (path := folder / "features.npy").exists():
                file = io.BytesIO()
                np.save(file, _compute(model, Images.of(source).with_channels(channels), device))
                write_whole(path, file.getvalue())
            _in_memory[key] = np.load(path)
        weakref.finalize(source, _in_memory.pop, key)
    return images.from_source(_in_memory[key])


def _compute(model: Model, images: Images, device: torch.device) -> NDArray[np.float32]:
    backbone = _backbone(model, images.shape).to(device)

    @torch.no_grad()
    def batch(start: int) -> NDArray[np.float32]:
        return np.asarray(backbone(to_tensor(images[start : start + _BATCH], device)).cpu())

    # A thread for each batch, so that the features do not depend on the number of cores.
    workers = cores() if device.type == "cpu" else 1
    with ThreadPoolExecutor(workers, initializer=prepare_thread, initargs=(1,)) as pool:
        parts = list(pool.map(batch, range(0, len(images), _BATCH)))
    return np.concatenate([np.empty((0, backbone.features), np.float32), *parts])[:, None, None]


@lru_cache(maxsize=1)
def _backbone(model: Model, shape: tuple[int, int, int]) -> Backbone:
    return Backbone(model, shape, pretrained=True).eval()
