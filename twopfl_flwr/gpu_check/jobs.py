"""Checks of a whole job, and of its model's predictions. Each returns what it measured."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from twopfl_flwr.api import Model, train
from twopfl_flwr.config.compose import quoted
from twopfl_flwr.gpu_check.bench import Bench, require

_BRIEF = ("rounds=[2,1,1]", "protocol.clients=3", "recipe.min_steps=10", "recipe.max_steps=10")
_ACCURACY_MARGIN = 0.04
_PROBABILITY_MARGIN = 0.02


def job(bench: Bench, device: str, folder: Path) -> str:
    words = ("dataset=digits", "report=false", *(() if bench.on_gpu else _BRIEF))
    reference, found = (
        train(*words, f"device={where}", f"out={quoted(str(folder / name))}").result
        for name, where in (("reference", "cpu"), ("run", device))
    )
    measured = (
        f"accuracy {found.accuracy:.1%} in {found.seconds:.0f} s; "
        f"on the CPU, {reference.accuracy:.1%} in {reference.seconds:.0f} s"
    )
    require((found.accuracy or 0) >= (reference.accuracy or 1) - _ACCURACY_MARGIN, measured)
    return measured


def predict(device: str, folder: Path) -> str:
    images = np.rint(load_digits().images * 255 / 16).astype(np.uint8)
    found, expected = (
        Model.load(folder / "run", where).predict(images).probabilities for where in (device, "cpu")
    )
    gap = np.abs(found - expected).max()
    measured = f"probabilities within {gap:.4f} of the CPU's, on {len(images):,} images"
    require(gap <= _PROBABILITY_MARGIN, measured)
    return measured
