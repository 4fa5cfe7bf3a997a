"""A trained model, with its preprocessing and class names."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twopfl_flwr.adaptation.levels import table
from twopfl_flwr.adaptation.stored import Adaptation
from twopfl_flwr.data.declaration import read_declaration
from twopfl_flwr.data.files import resized
from twopfl_flwr.data.images import Images, Pixels
from twopfl_flwr.data.npz import as_images, read_arrays
from twopfl_flwr.data.predictions import Predictions
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.data.walk import walk
from twopfl_flwr.errors import DataProblems, listing
from twopfl_flwr.host import user_path
from twopfl_flwr.layout import MODEL, SITES
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.devices import select_devices
from twopfl_flwr.learning.network import Network
from twopfl_flwr.run.restore import restore_model
from twopfl_flwr.use.reader import FileReader

log = logging.getLogger(__name__)
_BATCH = 256


@dataclass(frozen=True)
class Model:
    network: Network
    classes: tuple[str, ...]
    scales: ModelScales
    adaptations: dict[str, Adaptation]  # By site.

    @classmethod
    def load(cls, run: str | PathLike[str], device: str = "auto") -> Self:
        """From a run's folder, or its model file."""
        adaptations: dict[str, Adaptation] = {}
        if (path := user_path(run)).is_dir():
            restore_model(path)
            path /= MODEL
        network, about = model_file.read(path, select_devices(device)[0])
        # Simulated sites keep their copies in the run's folder.
        for copy in sorted(path.parent.glob(f"{SITES}/*/{path.name}")):
            adaptations |= model_file.read_about(copy).adaptations
        return cls(network, about.classes, about.scales, adaptations | about.adaptations)

    def predict(
        self, images: str | PathLike[str] | ArrayLike, site: str | None = None
    ) -> Predictions:
        """A folder, an image file, an .npz, or uint8 pixels as (n, height, width[, 3])."""
        if not isinstance(images, str | PathLike):
            return self._predict_arrays({"": as_images("The array", np.asarray(images))}, site)
        predictions = self.predict_files(user_path(images), site)
        if predictions.problems:
            raise DataProblems(images, predictions.problems)
        return predictions

    def predict_files(self, path: Path, site: str | None = None) -> Predictions:
        """Files that cannot be read are listed, and do not keep the rest from being labelled."""
        if path.suffix.lower() == ".npz":
            return self._predict_arrays(read_arrays(path), site)
        if path.is_file():
            root, files, problems = path.parent, [path.name], []
            declared = read_declaration(root)
        else:
            found = walk(root := path)
            files, problems, declared = list(found.images), found.problems, found.declared
        if not files:
            raise DataProblems(path, problems)
        reader = FileReader(root, declared, self.scales, site)
        pixels = reader.read(files, self.network.spec.shape[:2])
        probabilities = self._infer(_batches(pixels), site)
        return Predictions(reader.files, self.classes, probabilities, problems + reader.finish())

    def export(self, path: str | PathLike[str], site: str | None = None) -> None:
        from twopfl_flwr.use.onnx_file import export

        scales = self.scales
        if site in scales.by_site:
            scales = scales.but(shared=scales.by_site[site], by_site={})
        export(self.network, self.classes, scales, self._adaptation(site), user_path(path))

    def _adaptation(self, site: str | None) -> Adaptation:
        if own := self.adaptations.get(site or ""):
            return own
        if site:
            known = f", only for {listing(self.adaptations)}" if self.adaptations else ""
            log.info(
                "This model has no adaptation for %s%s. A deployed site's is in its own copy",
                *(site, known),
            )
        elif self.adaptations:
            log.info("For images from %s, add --site to adapt to them", listing(self.adaptations))
        return Adaptation()

    def _predict_arrays(self, arrays: dict[str, Images], site: str | None) -> Predictions:
        size = self.network.spec.shape[:2]
        batches = (
            resized(images[start : start + _BATCH], size)
            for images in arrays.values()
            for start in range(0, len(images), _BATCH)
        )
        names = [f"{name}[{row}]" for name, images in arrays.items() for row in range(len(images))]
        return Predictions(names, self.classes, self._infer(batches, site))

    def _infer(self, batches: Iterable[Images], site: str | None) -> NDArray[np.float32]:
        channels, parts = self.network.spec.shape[2], [np.empty((0, len(self.classes)), "f4")]
        own = self._adaptation(site)
        for batch in batches:
            images = batch.with_channels(channels)
            logits, _ = self.network.infer(
                images.with_levels(table(own.levels)) if own.levels else images
            )
            parts.append((logits + logits.new_tensor(own.bias or 0)).softmax(1).cpu().numpy())
        return np.concatenate(parts)


def _batches(pixels: Iterator[Pixels]) -> Iterator[Images]:
    while batch := list(itertools.islice(pixels, _BATCH)):
        yield Images.of(np.stack(np.broadcast_arrays(*batch)))
