"""Reads image files on a trained model's scale, so that no file affects another's prediction."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from twopfl_flwr.config.schema import Scale
from twopfl_flwr.data import scales
from twopfl_flwr.data.batch import decode_files
from twopfl_flwr.data.declaration import Ambiguity, Declaration, offer
from twopfl_flwr.data.decode import Size
from twopfl_flwr.data.files import unreadable
from twopfl_flwr.data.images import Pixels
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.errors import listing

log = logging.getLogger(__name__)


class FileReader:
    def __init__(
        self, root: Path, declared: Declaration, model: ModelScales, site: str | None
    ) -> None:
        self._root, self._declared, self._model = root, declared, model
        self._scale = declared.range or model.for_site(site)
        self.files: list[str] = []  # Those that have been yielded.
        self._problems: list[str] = []
        self._documents: list[str] = []
        self._deep: dict[str, Scale] = {}  # Value ranges of the images of more than 8 bits.
        self._unscaled: dict[str, Scale] = {}

    def read(self, files: Sequence[str], size: Size) -> Iterator[Pixels]:
        paths = [f"{self._root}/{file}" for file in files]
        for file, found in zip(files, decode_files(paths, size, self._scale), strict=True):
            if isinstance(found, str):
                self._problems.append(unreadable(file, found))
            elif found.pixels is None:
                self._documents.append(file)
            elif found.is_deep and not self._can_scale(found.extent):
                self._unscaled[file] = found.extent
            else:
                if found.is_deep:
                    self._deep[file] = found.extent
                self.files.append(file)
                yield found.pixels

    def finish(self) -> list[str]:
        """Log warnings, and return the problems that kept files from being read."""
        if self._documents:
            log.warning("DICOM files without an image, so left out: %s", listing(self._documents))
        if self._deep and not self._scale:
            log.warning(
                "This model is from format 1, which scales each deep image by itself. If they look "
                "too dark or light, state their range in twopfl.toml, or train the model again"
            )
        elif self._deep and self._scale:
            faint = scales.faint(np.array(list(self._deep.values())), self._scale)
            if dark := [file for file, is_faint in zip(self._deep, faint, strict=True) if is_faint]:
                log.warning(
                    "Nearly black on the scale %s: %s. If they are in other units, state their "
                    "range in twopfl.toml",
                    *(scales.span(self._scale), listing(dark)),
                )
        return self._problems + ([self._ask_for_scale()] if self._unscaled else [])

    def _can_scale(self, extent: Scale) -> bool:
        if not self._scale:
            return self._model.per_image
        is_stated = self._model.stated or bool(self._declared.range)
        return is_stated or not scales.beyond(np.array([extent]), self._scale)[0]

    def _ask_for_scale(self) -> str:
        fitted = scales.fit(np.array(list(self._unscaled.values())))
        assert fitted
        if self._scale:
            why = f"far outside the model's values, {scales.span(self._scale)}."
        elif sites := self._model.by_site:
            why = f"the model's sites differ in scale. Add --site, with one of {listing(sites)}."
        else:
            why = "more than 8 bits, while the model was trained on images that need no scale."
        cause = (
            f"{listing(self._unscaled)}: {why} Black and white may be {scales.span(fitted)}; "
            "`twopfl check --preview` shows whether they then look like the training images."
        )
        return offer(self._root, self._declared, [Ambiguity(cause, range=scales.as_list(fitted))])
