"""Running out of memory ends in a message, whichever library notices it."""

import mmap
import subprocess
import sys

import numpy as np
import pytest
import torch

from twopfl_flwr import cli
from twopfl_flwr.errors import DeviceError, TwopflError, explained_memory_errors

ABSURD = 2**60


def blame_a_file():
    try:
        torch.empty(ABSURD)
    except RuntimeError as error:
        raise TwopflError("The file is damaged.") from error


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: bytearray(ABSURD),
        lambda: np.empty(ABSURD, np.uint8),
        lambda: torch.empty(ABSURD),
        lambda: mmap.mmap(-1, ABSURD),
        blame_a_file,
    ],
)
def test_every_allocator_is_explained(allocate):
    message = r"machine ran out of memory. Lower workers.*batch_size.*dataset\.size"
    with pytest.raises(DeviceError, match=message), explained_memory_errors():
        allocate()


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="must match"), explained_memory_errors():
        torch.ones(2) + torch.ones(3)


def test_a_job_in_this_process_is_explained(run, monkeypatch):
    monkeypatch.setattr("twopfl_flwr.learning.models.ModelSpec.build", lambda *_: blame_a_file())
    with pytest.raises(TwopflError, match="machine ran out of memory"):
        run()


@pytest.mark.parametrize(
    ("words", "function", "advice"),
    [
        ("run", "run._run", "Lower workers"),
        ("check images", "data._check", "Lower --size"),
        ("predict run images --out a.csv", "data._predict", "--device cpu"),
        ("export run --out a.onnx", "data._export", "model.min_size"),
    ],
)
def test_each_command_names_its_own_settings(words, function, advice, monkeypatch):
    monkeypatch.setattr(f"twopfl_flwr.cli.{function}", lambda _: torch.empty(ABSURD))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.argv", ["twopfl", *words.split()])
    with pytest.raises(SystemExit, match=f"^Error: This machine ran out of memory.*{advice}"):
        cli.main()


def test_the_command_loads_without_pytorch():
    code = "import sys, twopfl_flwr.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
