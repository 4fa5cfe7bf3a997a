"""For notebooks and scripts: train on arrays or paths, read the result, and use the model."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from twopfl_flwr.config.compose import compose, quoted
from twopfl_flwr.data.images import UNLABELLED
from twopfl_flwr.data.predictions import Predictions
from twopfl_flwr.engine.launch import launch
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import user_path
from twopfl_flwr.names import canonical, distinct, spelling
from twopfl_flwr.outcomes import RunResult, Scores, read_result
from twopfl_flwr.use.model import Model

__all__ = ["Arrays", "Model", "Predictions", "Run", "RunResult", "Scores", "TwopflError", "train"]


@dataclass(frozen=True)
class Arrays:
    """uint8 images, and a class name or number for each. None, "", NaN or -1 is no label."""

    images: ArrayLike
    labels: Sequence[object] | ArrayLike | None = None


class Run:
    """A finished run, from its folder."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = user_path(folder)
        self.result: RunResult = read_result(self.folder)

    @cached_property
    def model(self) -> Model:
        return Model.load(self.folder)


def train(
    *settings: str,
    data: str | PathLike[str] | Arrays | None = None,
    sites: str | PathLike[str] | Mapping[str, Arrays] | None = None,
    test: Arrays | None = None,
) -> Run:
    """`settings` are the words of `twopfl run`.

    `data` is dealt to simulated clients, as dataset=files does; `sites` are the clients.
    """
    if data is not None and sites is not None:
        raise TwopflError("Give data or sites, not both.")
    if test and not (isinstance(data, Arrays) or sites is not None):
        raise TwopflError("test goes with sites, or with data that is Arrays.")
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as scratch:
        words = []
        if isinstance(data, Arrays):
            data = _save(Path(scratch, "data.npz"), train=data, **({"test": test} if test else {}))
        elif test:
            words.append(_word("dataset.test", _save(Path(scratch, "test.npz"), test=test)))
        if isinstance(sites, Mapping):
            for name, arrays in sites.items():
                _save(Path(scratch, "sites", f"{_site_name(name)}.npz"), train=arrays)
            sites = Path(scratch, "sites")
        for source, root in (("files", data), ("sites", sites)):
            if root is not None:
                words += [f"dataset={source}", _word("dataset.root", root)]
        try:
            return Run(launch(compose([*words, *settings])))
        finally:
            torch.set_num_threads(threads)


def _word(key: str, path: str | PathLike[str]) -> str:
    return f"{key}={quoted(str(Path(path)))}"


def _site_name(name: str) -> str:
    if Path(name).name != name or name.startswith("."):
        raise TwopflError(f"A site cannot be called {name!r}. Use a name that a folder could have.")
    return name


def _save(path: Path, **splits: Arrays) -> Path:
    names = {split: _label_names(arrays) for split, arrays in splits.items()}
    classes = distinct(name for labels in names.values() for name in labels if name)
    numbers = {canonical(name): number for number, name in enumerate(classes)}
    content = {"classes": np.array(classes, str)}
    for split, arrays in splits.items():
        content[f"{split}_images"] = np.asarray(arrays.images)
        content[f"{split}_labels"] = np.array(
            [numbers.get(canonical(n), UNLABELLED) for n in names[split]]
        )
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **content)  # type: ignore[arg-type]
    return path


def _label_names(arrays: Arrays) -> list[str]:
    if arrays.labels is None:
        return [""] * len(np.asarray(arrays.images))
    labels = np.asarray(arrays.labels, object).ravel()
    # Only NaN differs from itself.
    names = ["" if label is None or label != label else spelling(str(label)) for label in labels]
    return ["" if name == "-1" else name for name in names]
