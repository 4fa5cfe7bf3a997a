"""A model's predictions, and the CSV file that holds them."""

from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data.sheets import GUESS_COLUMNS, as_csv
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.host import user_path
from twopfl_flwr.storage import explained, write_whole

_UNFAMILIAR = "unfamiliar"


@dataclass(frozen=True)
class Predictions:
    files: list[str]  # For an array, its row numbers.
    classes: tuple[str, ...]
    probabilities: NDArray[np.float32]  # By image, then by class.
    unfamiliar: NDArray[np.bool_]  # Unlike the training images, so its label means little.
    decision: Decision
    problems: list[str] = field(default_factory=list)  # About files that are not in `files`.

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Of each image's label, among `classes`."""
        return self.decision.choose(self.probabilities, self.classes)

    @property
    def labels(self) -> list[str]:
        return [self.classes[best] for best in self.positions]

    @property
    def suggested(self) -> list[str]:
        """An unfamiliar image gets no label."""
        return ["" if odd else name for name, odd in zip(self.labels, self.unfamiliar, strict=True)]

    @property
    def confidences(self) -> NDArray[np.float32]:
        return self.probabilities[np.arange(len(self.files)), self.positions]

    def as_csv(self) -> bytes:
        first = (*GUESS_COLUMNS, _UNFAMILIAR)
        header = [*first, *(f"{c} probability" if c in first else c for c in self.classes)]
        columns = self.files, self.labels, self.confidences, self.unfamiliar, self.probabilities
        rows = (
            (file, label, _share(confidence), str(odd).lower(), *map(_share, shares.tolist()))
            for file, label, confidence, odd, shares in zip(*columns, strict=True)
        )
        return as_csv(header, rows)

    def as_suggestions(self) -> bytes:
        rows = zip(self.files, self.suggested, self.confidences, strict=True)
        return as_csv(GUESS_COLUMNS, ((f, name, name and _share(c)) for f, name, c in rows))

    def save(self, path: str | PathLike[str]) -> None:
        path = user_path(path)
        check_replaceable(path)
        write_whole(path, self.as_csv())


def _share(share: float) -> str:
    return f"{share:.4f}"


def check_replaceable(path: Path) -> None:
    """Refuse to overwrite anything but predictions, so that a typo cannot destroy labels."""
    if path.exists():
        with explained(path), path.open(encoding="utf-8-sig", errors="replace") as file:
            header, usual = file.readline(100).strip(), ",".join(GUESS_COLUMNS)
            if header not in ("", usual) and not header.startswith(f"{usual},{_UNFAMILIAR},"):
                raise TwopflError(
                    f"{path} exists, and does not hold predictions. Choose another name."
                )
