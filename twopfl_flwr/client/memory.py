"""What a method keeps at a site between rounds. It is on disk, so that it survives a restart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError
from torch import Tensor

from twopfl_flwr.errors import TwopflError
from twopfl_flwr.storage import write_whole

Arrays = dict[str, NDArray[Any]]


class Memory:
    """A file a round. A round that is sent again starts from the same file as the first time."""

    def __init__(self, folder: Path, round_number: int) -> None:
        self._path = folder / f"{round_number:06}.safetensors"
        files = sorted(folder.glob("*.safetensors"))
        self._earlier = [path for path in files if path < self._path]

    def load(self) -> Arrays:
        if not self._earlier:
            return {}
        try:
            arrays = safetensors.numpy.load(self._earlier[-1].read_bytes())
        except (OSError, SafetensorError) as error:
            raise TwopflError(
                f"{self._earlier[-1]} is damaged. Restore it, or delete it to go on without."
            ) from error
        return {name: array.copy() for name, array in arrays.items()}

    def save(self, arrays: Arrays) -> None:
        if arrays or self._earlier:
            write_whole(self._path, safetensors.numpy.save(contiguous(arrays)))
            for path in self._earlier[:-1]:
                path.unlink(missing_ok=True)


def as_array(values: ArrayLike | Tensor) -> NDArray[Any]:
    """In C order, as safetensors writes an array's memory as it lies."""
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values, order="C")


def contiguous(arrays: Mapping[str, ArrayLike | Tensor]) -> Arrays:
    return {name: as_array(array) for name, array in arrays.items()}
