"""The commands, as processes."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from benchmarks.offline import BIN, ROOT, flower_environment
from tests.conftest import BRIEF


def test_a_run_prints_lines_and_a_table_and_is_never_overwritten(twopfl, tmp_path):
    first = twopfl("run", *BRIEF)
    (folder,) = (tmp_path / "runs").iterdir()
    assert (first.returncode, first.stderr) == (0, "")
    assert first.stdout.count("round 6/6") == 1
    assert all(text in first.stdout for text in (str(folder), "on cpu", "LDR %", "Phase 2+"))
    assert "\x1b" not in first.stdout

    before = {path: path.read_bytes() for path in folder.iterdir()}
    again = twopfl("run", f"out='{folder}'")
    assert again.returncode == 1
    assert again.stderr.startswith(f"Error: {folder} already holds a run")
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_a_terminal_gets_a_bar(tmp_path):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    shown = b""
    with subprocess.Popen(
        [BIN / "twopfl", "run", *BRIEF], cwd=tmp_path, stdout=terminal, env=environment
    ):
        os.close(terminal)
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert all(text in shown.decode() for text in ("━", "round 6/6", "φ", "pseudo", "left"))


def test_a_slip_gets_one_line(twopfl, tmp_path):
    for words in (["methd=ideal"], ["-m", "seed=0,1", "method=ideal,idael"]):
        failed = twopfl("run", *words)
        assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)
    assert not list(tmp_path.iterdir())


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    wheels, site = tmp_path / "wheels", tmp_path / "site"
    subprocess.run([BIN / "hatchling", "build", "-t", "wheel", "-d", wheels], cwd=ROOT, check=True)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", site, *wheels.iterdir()]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    script = "from twopfl_flwr import cli, config; print(config.__file__); cli.main()"
    output = subprocess.check_output(
        [sys.executable, "-c", script, "run", *BRIEF],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        text=True,
    )
    assert output.startswith(str(site))
    assert "images in the test set" in output


@pytest.fixture(scope="module")
def flwr_run():
    """A real `flwr run`. It exits 0 even on failure, so the run's status is looked up."""
    with flower_environment() as environment:

        def flwr(*words):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            return subprocess.run(
                [BIN / "flwr", *words], cwd=ROOT, env=environment, timeout=400, **options
            ).stdout

        def flwr_run(overrides, *options):
            log = flwr("run", ".", "--stream", "-c", f"overrides='{' '.join(overrides)}'", *options)
            runs = json.loads(flwr("ls", "--format", "json"))["runs"]
            return log, next(run["status"] for run in runs if str(run["run-id"]) in log)

        yield flwr_run


def test_flower_and_the_local_grid_train_the_same_model(flwr_run, run, tmp_path):
    federation = "num-supernodes=4 client-resources-num-cpus=1"
    log, status = flwr_run([*BRIEF, f"out={tmp_path}/flower"], "--federation-config", federation)
    assert status == "finished:completed", log
    assert f"Run folder: {tmp_path}/flower" in log
    assert "num-supernodes=10" in log
    assert (tmp_path / "flower/model.safetensors").read_bytes() == run("protocol.clients=4").model


def test_flower_refuses_a_relative_path(flwr_run):
    log, status = flwr_run(["out=somewhere"])
    assert status == "finished:failed"
    assert "out=somewhere is relative" in log
