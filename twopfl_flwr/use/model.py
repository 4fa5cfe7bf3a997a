"""A trained model, with its preprocessing and class names."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twopfl_flwr.data.cache import decode_files
from twopfl_flwr.data.files import decode_problems, resized
from twopfl_flwr.data.images import Images, Pixels
from twopfl_flwr.data.npz import as_images, read_images
from twopfl_flwr.data.predictions import Predictions
from twopfl_flwr.data.walk import walk
from twopfl_flwr.errors import DataProblems
from twopfl_flwr.host import user_path
from twopfl_flwr.layout import MODEL
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.devices import select_devices
from twopfl_flwr.learning.network import Network

_BATCH = 256


@dataclass(frozen=True)
class Model:
    network: Network
    classes: tuple[str, ...]

    @classmethod
    def load(cls, run: str | PathLike[str], device: str = "auto") -> Self:
        """From a run's folder, or its model file."""
        path = user_path(run)
        return cls(
            *model_file.read(path / MODEL if path.is_dir() else path, select_devices(device)[0])
        )

    def predict(self, images: str | PathLike[str] | ArrayLike) -> Predictions:
        """A folder, an image file, an .npz, or uint8 pixels as (n, height, width[, 3])."""
        if not isinstance(images, str | PathLike):
            return self._predict_arrays({"": as_images("The array", np.asarray(images))})
        predictions = self.predict_files(user_path(images))
        if predictions.problems:
            raise DataProblems(images, predictions.problems)
        return predictions

    def predict_files(self, path: Path) -> Predictions:
        """Files that cannot be read are listed, and do not keep the rest from being labelled."""
        if path.suffix.lower() == ".npz":
            return self._predict_arrays(read_images(path))
        if path.is_file():
            root, files, problems = path.parent, [path.name], []
        else:
            found = walk(root := path)
            files, problems = list(found.images), found.problems
        if not files:
            raise DataProblems(path, problems)
        failures: dict[int, str] = {}
        probabilities = self._infer(self._batches([f"{root}/{file}" for file in files], failures))
        read = [file for position, file in enumerate(files) if position not in failures]
        return Predictions(
            read, self.classes, probabilities, problems + decode_problems(files, failures)
        )

    def export(self, path: str | PathLike[str]) -> None:
        from twopfl_flwr.use.onnx_file import export

        export(self.network, self.classes, user_path(path))

    def _predict_arrays(self, arrays: dict[str, Images]) -> Predictions:
        size = self.network.blueprint.shape[:2]
        batches = (
            resized(images[start : start + _BATCH], size)
            for images in arrays.values()
            for start in range(0, len(images), _BATCH)
        )
        names = [f"{name}[{row}]" for name, images in arrays.items() for row in range(len(images))]
        return Predictions(names, self.classes, self._infer(batches))

    def _batches(self, paths: list[str], failures: dict[int, str]) -> Iterator[Images]:
        def readable() -> Iterator[Pixels]:
            for position, found in enumerate(decode_files(paths, self.network.blueprint.shape[:2])):
                if isinstance(found, str):
                    failures[position] = found
                else:
                    yield found[0]

        stream = readable()
        while batch := list(itertools.islice(stream, _BATCH)):
            yield Images.of(np.stack(np.broadcast_arrays(*batch)))

    def _infer(self, batches: Iterable[Images]) -> NDArray[np.float32]:
        channels, parts = self.network.blueprint.shape[2], [np.empty((0, len(self.classes)), "f4")]
        for images in batches:
            logits, _ = self.network.infer(images.with_channels(channels))
            parts.append(logits.softmax(1).cpu().numpy())
        return np.concatenate(parts)
