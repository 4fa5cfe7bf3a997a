"""What a method keeps at a site between rounds. It is on disk, so that it survives a restart."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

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
        if arrays:
            write_whole(self._path, safetensors.numpy.save(contiguous(arrays)))
            for path in self._earlier[:-1]:
                path.unlink(missing_ok=True)


def contiguous(arrays: Arrays) -> Arrays:
    """safetensors would write a transposed or sliced array's memory as it lies."""
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}
