"""A trained model, with its preprocessing and class names."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from twopfl_flwr.adaptation.stored import Adaptation
from twopfl_flwr.config import saved
from twopfl_flwr.data.declaration import read_declaration
from twopfl_flwr.data.files import resized
from twopfl_flwr.data.images import Images, Pixels
from twopfl_flwr.data.npz import as_images, read_arrays
from twopfl_flwr.data.predictions import Predictions
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.data.sites import read_labelled
from twopfl_flwr.data.walk import walk
from twopfl_flwr.errors import DataProblems, TwopflError, listing
from twopfl_flwr.evaluation import scoring
from twopfl_flwr.evaluation.scoring import Scored
from twopfl_flwr.host import user_path
from twopfl_flwr.layout import CONFIG, MODEL, RESULT, SITES, TRAINED_ON
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.devices import select_devices
from twopfl_flwr.learning.model_file import Usage
from twopfl_flwr.learning.network import Network
from twopfl_flwr.outcomes import Scores, read_result
from twopfl_flwr.run.restore import restore_model
from twopfl_flwr.use.inference import Inference
from twopfl_flwr.use.predictor import Predictor
from twopfl_flwr.use.reader import FileReader

log = logging.getLogger(__name__)
_BATCH = 256
_MANY_UNFAMILIAR = 0.2


@dataclass(frozen=True)
class Model:
    network: Network
    classes: tuple[str, ...]
    scales: ModelScales
    adaptations: dict[str, Adaptation]  # By site, if this is a site's own copy.
    usage: Usage
    folder: Path  # That its file is in.

    @classmethod
    def load(cls, run: str | PathLike[str], device: str = "auto") -> Self:
        """From a run's folder, or its model file."""
        if (path := user_path(run)).is_dir():
            restore_model(path)
            path /= MODEL
        network, about, usage = model_file.read(path, select_devices(device)[0])
        return cls(network, about.classes, about.scales, about.adaptations, usage, path.parent)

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
        made = self._predict_listed(FileReader(root, declared, self.scales, site), files, site)
        return replace(made, problems=problems + made.problems)

    def evaluate(self, data: str | PathLike[str], site: str | None = None) -> Scores:
        """On a labelled folder or .npz: its test split if it has one, or else every label."""
        path, side = user_path(data), max(self.network.spec.shape[:2])
        dataset = read_labelled(path, self.classes, side, self.scales.for_site(site))
        parts = dataset.scored or [part.only_labelled() for part in dataset.splits.values()]
        if not (parts := list(filter(None, parts))):
            raise TwopflError(f"{path} has no labels. Label some images, or use `twopfl predict`.")
        if dataset.folder:
            reader = FileReader(path, read_declaration(path), self.scales, site)
            files = [file for part in parts for file in part.images.names()]
            found = self._predict_listed(reader, files, site)
        else:
            found = self._predict_arrays({str(n): p.images for n, p in enumerate(parts)}, site)
        if found.problems:
            raise DataProblems(path, found.problems)
        scored = Scored.against(parts, found.probabilities.astype(float), found.positions)
        warnings = []
        if not dataset.scored and self._was_trained_on(path):
            warnings.append(
                "The model was trained on these labels, so the scores are too high. Score it on "
                "other patients' images."
            )
        if (share := found.unfamiliar.mean()) > _MANY_UNFAMILIAR:
            warnings.append(f"{share:.0%} of these images are unlike those it was trained on.")
        result = scoring.scores(scored.details(), self.classes)
        return result.but(warnings=warnings, decision=self.usage.decision)

    def export(self, path: str | PathLike[str], site: str | None = None) -> None:
        from twopfl_flwr.use.onnx_file import export

        scales = self.scales
        if site in scales.by_site:
            scales = scales.but(shared=scales.by_site[site], by_site={})
        export(self._predictor(site), self.network, self.classes, scales, user_path(path))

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

    def _was_trained_on(self, path: Path) -> bool:
        """As far as its folder tells."""
        if (own := self.folder / TRAINED_ON).exists():
            return path.resolve().is_relative_to(os.fsdecode(own.read_bytes()))
        if not (self.folder / CONFIG).exists():
            return False
        root = saved.read(self.folder / CONFIG).dataset.root
        return root is not None and path.resolve().is_relative_to(root)

    @cached_property
    def _inference(self) -> Inference:
        return Inference(self.network)

    def _predictor(self, site: str | None) -> Predictor:
        return Predictor(self.network.spec, self.classes, self.usage, self.adaptation(site))

    def _predict_listed(
        self, reader: FileReader, files: list[str], site: str | None
    ) -> Predictions:
        found = self._infer(_batches(reader.read(files, self.network.spec.shape[:2])), site)
        return replace(found, files=reader.files, problems=reader.finish())

    def _predict_arrays(self, arrays: dict[str, Images], site: str | None) -> Predictions:
        size = self.network.spec.shape[:2]
        batches = (
            resized(images[start : start + _BATCH], size)
            for images in arrays.values()
            for start in range(0, len(images), _BATCH)
        )
        names = [f"{name}[{row}]" for name, images in arrays.items() for row in range(len(images))]
        return replace(self._infer(batches, site), files=names)

    def _infer(self, batches: Iterable[Images], site: str | None) -> Predictions:
        network, predictor = self.network, self._predictor(site)
        probabilities, unfamiliar = (
            [torch.empty(0, len(self.classes))],
            [torch.empty(0, dtype=torch.bool)],
        )
        for batch in batches:
            pixels = torch.from_numpy(batch.with_channels(network.spec.shape[2]).pixels())
            shares, odd = self._inference(predictor, pixels)
            probabilities.append(shares)
            unfamiliar.append(odd)
        columns = torch.cat(probabilities).numpy(), torch.cat(unfamiliar).numpy()
        return Predictions([], self.classes, *columns, self.usage.decision)


def _batches(pixels: Iterator[Pixels]) -> Iterator[Images]:
    while batch := list(itertools.islice(pixels, _BATCH)):
        yield Images.of(np.stack(np.broadcast_arrays(*batch)))
