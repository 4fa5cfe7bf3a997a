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
from twopfl_flwr.config import saved
from twopfl_flwr.data.declaration import read_declaration
from twopfl_flwr.data.files import resized
from twopfl_flwr.data.images import Images, Pixels
from twopfl_flwr.data.npz import as_images, read_arrays
from twopfl_flwr.data.predictions import Predictions
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.data.walk import walk
from twopfl_flwr.errors import DataProblems, TwopflError, listing
from twopfl_flwr.host import user_path
from twopfl_flwr.layout import CONFIG, MODEL, RESULT, SITES
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.devices import select_devices
from twopfl_flwr.learning.network import Network
from twopfl_flwr.outcomes import read_result
from twopfl_flwr.run.restore import restore_model
from twopfl_flwr.use.reader import FileReader

log = logging.getLogger(__name__)
_BATCH = 256


@dataclass(frozen=True)
class Model:
    network: Network
    classes: tuple[str, ...]
    scales: ModelScales
    adaptations: dict[str, Adaptation]  # By site, if this is a site's own copy.
    folder: Path  # That its file is in.

    @classmethod
    def load(cls, run: str | PathLike[str], device: str = "auto") -> Self:
        """From a run's folder, or its model file."""
        if (path := user_path(run)).is_dir():
            restore_model(path)
            path /= MODEL
        network, about = model_file.read(path, select_devices(device)[0])
        return cls(network, about.classes, about.scales, about.adaptations, path.parent)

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
        export(self.network, self.classes, scales, self.adaptation(site), user_path(path))

    def adaptation(self, site: str | None) -> Adaptation:
        """That site's, from this file or from the copy that a simulated site left beside it."""
        copies = {path.parent.name: path for path in self.folder.glob(f"{SITES}/*/{MODEL}")}
        if not site:
            if adapted := sorted({*self.adaptations, *copies}):
                log.info("For images from %s, add --site to adapt to them", listing(adapted))
        elif site in self.adaptations:
            return self.adaptations[site]
        elif site in copies:
            return model_file.read_tensors(copies[site])[0].adaptations.get(site, Adaptation())
        else:
            self._check_unadapted(site)
        return Adaptation()

    def _check_unadapted(self, site: str) -> None:
        """A misspelt name, or the wrong copy, must not pass for a site that needs no adaptation."""
        if (self.folder / RESULT).exists():
            names = [one.name for one in read_result(self.folder).sites]
            if site not in names:
                raise TwopflError(
                    f"The run has no site {site!r}, only {listing(names)}. For images from "
                    "elsewhere, leave out --site."
                )
            settings = saved.read(self.folder / CONFIG)
            if settings.engine != "deployment" or not settings.dataset.adapt:
                return
        log.warning(
            "This copy of the model has no adaptation for %s. That is as it should be if it is "
            "that site's own copy. If not, use the site's own",
            site,
        )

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
        own = self.adaptation(site)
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
