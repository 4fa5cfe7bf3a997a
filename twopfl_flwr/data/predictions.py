"""A model's predictions, and the CSV file that holds them."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data.sheets import GUESS_COLUMNS, as_csv
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import user_path
from twopfl_flwr.storage import explained, write_whole


@dataclass(frozen=True)
class Predictions:
    files: list[str]  # For an array, its row numbers.
    classes: tuple[str, ...]
    probabilities: NDArray[np.float32]  # By image, then by class.
    problems: list[str] = field(default_factory=list)  # About files that are not in `files`.

    @property
    def labels(self) -> list[str]:
        return [self.classes[best] for best in self.probabilities.argmax(1)]

    @property
    def confidences(self) -> NDArray[np.float32]:
        return np.asarray(self.probabilities.max(1))

    def as_csv(self) -> bytes:
        confidences = (f"{share:.4f}" for share in self.confidences)
        return as_csv(GUESS_COLUMNS, zip(self.files, self.labels, confidences, strict=True))

    def save(self, path: str | PathLike[str]) -> None:
        path = user_path(path)
        check_replaceable(path)
        write_whole(path, self.as_csv())


def check_replaceable(path: Path) -> None:
    """Refuse to overwrite anything but predictions, so that a typo cannot destroy labels."""
    if path.exists():
        with explained(path), path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline(100).strip() not in ("", ",".join(GUESS_COLUMNS)):
                raise TwopflError(
                    f"{path} exists, and does not hold predictions. Choose another name."
                )
