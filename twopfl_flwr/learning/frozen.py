"""A frozen backbone: each image's features are computed once, and replace it in training."""

import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from twopfl_flwr.config.schema import Model
from twopfl_flwr.console import progress
from twopfl_flwr.data.cache import cache_folder
from twopfl_flwr.data.images import Dataset, Images
from twopfl_flwr.host import cores
from twopfl_flwr.learning.backbones import Backbone
from twopfl_flwr.learning.cancellation import stop_if_cancelled
from twopfl_flwr.learning.devices import inference_batch, prepare_thread
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import to_tensor
from twopfl_flwr.storage import checksum, write_whole

_CHECKSUM_BYTES = len(checksum([]))
_lock = threading.Lock()
# An entry lives as long as the pixel array that it came from.
_in_memory: dict[tuple[int, int, Model], NDArray[np.float32]] = {}


def as_trained(model: Model, data: Dataset, device: torch.device) -> tuple[ModelSpec, Dataset]:
    """The part of the model that trains, and the data as that part sees it."""
    shape, features = data.train.images.shape, None
    if model.frozen:
        with _lock:
            data = data.with_images(lambda images: _features(model, images, device))
        features = data.train.images.shape[2]
    return ModelSpec(model, shape, len(data.classes), features), data


def _features(model: Model, images: Images, device: torch.device) -> Images:
    source, channels = images.source, images.shape[2]
    if (key := (id(source), channels, model)) not in _in_memory:
        stop_if_cancelled()
        content = checksum([source.reshape(-1)])
        with cache_folder("features", content, source.shape, channels, model) as folder:
            if (features := _read(path := folder / "features.bin")) is None:
                features = _compute(model, Images.of(source).with_channels(channels), device)
                _write(path, features)
        _in_memory[key] = features
        weakref.finalize(source, _in_memory.pop, key)
    return images.from_source(_in_memory[key])


def _write(path: Path, features: NDArray[np.float32]) -> None:
    """An .npy file, followed by its checksum."""
    file = io.BytesIO()
    np.save(file, features)
    file.write(checksum([file.getvalue()]).encode())
    write_whole(path, file.getvalue())


def _read(path: Path) -> NDArray[np.float32] | None:
    """None if it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if checksum([memoryview(content)[:-_CHECKSUM_BYTES]]).encode() != content[-_CHECKSUM_BYTES:]:
        return None
    features: NDArray[np.float32] = np.load(io.BytesIO(content))
    return features


def _compute(model: Model, images: Images, device: torch.device) -> NDArray[np.float32]:
    backbone = _backbone(model, images.shape).to(device)
    step = inference_batch(device, backbone.size)
    features = np.empty((len(images), backbone.features), np.float32)
    caller = copy_context()

    @torch.no_grad()
    def compute(start: int) -> int:
        caller.copy().run(stop_if_cancelled)
        batch = to_tensor(images[start : start + step], device)
        features[start : start + step] = backbone(batch).cpu().numpy()
        return len(batch)

    # Each batch runs on one thread, so that the features do not depend on the number of cores.
    workers = cores() if device.type == "cpu" else 1
    pool = ThreadPoolExecutor(workers, initializer=prepare_thread, initargs=(1,))
    try:
        with progress(f"Computing the features of {len(images):,} images", len(images)) as advance:
            for count in pool.map(compute, range(0, len(images), step)):
                advance(count)
    finally:
        pool.shutdown(cancel_futures=True)
    return features[:, None, None]


@lru_cache(maxsize=1)
def _backbone(model: Model, shape: tuple[int, int, int]) -> Backbone:
    return Backbone(model, shape, pretrained=True).eval()
