import itertools
import json
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from benchmarks.offline import BIN
from twopfl_flwr.config.compose import compose
from twopfl_flwr.engine.launch import launch
from twopfl_flwr.outcomes import RunResult

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
os.environ["HF_HUB_OFFLINE"] = "1"
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PATH"] += f"{os.pathsep}/usr/sbin"  # Debian keeps nginx and ip there.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Long enough to pass through every phase and to accept pseudo-labels, and no longer.
BRIEF = [
    "rounds=[2,2,2]",
    "recipe.min_steps=6",
    "recipe.max_steps=6",
    "recipe.batch_size=32",
    "threshold.range=[0.2,0.3]",
    "device=cpu",
    "report=false",
]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any skip but a GPU test's")


def pytest_collection_modifyitems(items):
    for item in items:
        programs = [program for mark in item.iter_markers("needs") for program in mark.args]
        if missing := [program for program in programs if not shutil.which(program)]:
            item.add_marker(pytest.mark.skip(f"needs {' and '.join(missing)}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1]
        if "GPU" not in reason:
            report.outcome, report.longrepr = "failed", f"{reason}, but --no-skips is set"
    return report


@dataclass
class Finished:
    folder: Path

    @property
    def result(self):
        return RunResult.model_validate_json((self.folder / "result.json").read_bytes())

    @property
    def model(self):
        return (self.folder / "model.safetensors").read_bytes()

    @property
    def rounds(self):
        return [
            json.loads(line) for line in (self.folder / "rounds.jsonl").read_text().splitlines()
        ]


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TWOPFL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def run(tmp_path):
    """Runs a brief job in this process."""
    folders = (tmp_path / f"run-{number}" for number in itertools.count())

    def run(*words):
        return Finished(launch(compose([*BRIEF, f"out='{next(folders)}'", *words])))

    return run


@pytest.fixture
def twopfl(tmp_path):
    """Runs the installed command in an empty folder."""

    def twopfl(*words):
        command = [BIN / "twopfl", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return twopfl


@pytest.fixture
def npz(tmp_path):
    """Writes images whose brightness is their class, and returns the settings that read them."""

    def npz(shape=(8, 8), classes=3, count=120, **changes):
        rng, arrays = np.random.default_rng(0), {}
        for split, size in (("train", count), ("val", 12), ("test", 30)):
            labels = np.arange(size) % classes
            levels = (labels * (220 // classes)).reshape(-1, *[1] * len(shape))
            arrays[f"{split}_images"] = (levels + rng.integers(20, size=(size, *shape))).astype(
                "u1"
            )
            arrays[f"{split}_labels"] = labels[:, None]
        kept = {name: array for name, array in (arrays | changes).items() if array is not None}
        np.savez(tmp_path / "data.npz", **kept)
        return ["dataset=files", f"dataset.root='{tmp_path / 'data.npz'}'"]

    return npz
