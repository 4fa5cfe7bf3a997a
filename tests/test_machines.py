"""Machines that lack something: POSIX, or a program that a test needs."""

import platform
import subprocess
import sys
from argparse import Namespace

import pytest

from benchmarks.offline import ROOT
from twopfl_flwr.deploy import actions
from twopfl_flwr.errors import TwopflError

SKIPPING = """
import pytest

@pytest.mark.needs("no-such-program")
def test_program(): ...

@pytest.mark.skip("needs a GPU")
def test_card(): ...
"""


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")


@pytest.mark.parametrize("engine", ["simulation", "deployment"])
def test_windows_refuses_flowers_engines(windows, run, tmp_path, engine):
    with pytest.raises(TwopflError, match=f"engine={engine} cannot run on Windows.*engine=local"):
        run(f"engine={engine}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("action", [actions.server, actions.site])
def test_windows_refuses_a_server_and_a_site(windows, action):
    with pytest.raises(TwopflError, match=r"cannot run on Windows\. Run it under WSL"):
        action(Namespace())


def test_ci_may_skip_a_gpu_test_and_no_other(tmp_path):
    (path := tmp_path / "test_skipping.py").write_text(SKIPPING)
    options = ["-c", ROOT / "pyproject.toml", "--rootdir", tmp_path, "-p", "tests.conftest"]
    command = [sys.executable, "-m", "pytest", *options, "--no-skips", path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs no-such-program, but --no-skips is set" in done.stdout
    assert "test_card - Skipped: needs a GPU" in done.stdout
