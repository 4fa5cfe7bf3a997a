"""`twopfl run -m`, on Hydra's own launchers and sweepers."""

import subprocess
import time

import psutil
import pytest

from benchmarks.offline import BIN
from tests.conftest import BRIEF, Finished
from twopfl_flwr.config import grids
from twopfl_flwr.config.compose import CONF_DIR, compose
from twopfl_flwr.data import public, sources
from twopfl_flwr.engine.sweep import run_once
from twopfl_flwr.errors import TwopflError

OPTUNA = "hydra/sweeper=optuna"


def test_a_sweep_matches_single_runs_and_repeats_only_what_is_missing(twopfl, run, tmp_path):
    words = ["run", "-m", *BRIEF, "seed=0,1", "out=sweep"]
    assert twopfl(*words).returncode == 0
    first, second = sorted((tmp_path / "sweep").glob("seed=*"))
    model = (second / "model.safetensors").read_bytes()
    assert model == run("seed=1").model

    (second / "result.json").unlink()
    again = twopfl(*words)
    assert (again.returncode, again.stdout.count("round 6/6")) == (0, 1)
    assert f"Already finished: {first}" in again.stdout
    assert (second / "model.safetensors").read_bytes() == model
    assert len((second / "rounds.jsonl").read_text().splitlines()) == 6


def test_a_failed_job_does_not_stop_a_sweep(twopfl, tmp_path):
    swept = twopfl("run", *BRIEF, "-m", "protocol=one-labelled", "method=pl-fl,fedavg", "out=sweep")
    assert swept.returncode == 1
    assert "Error in method=pl-fl" in swept.stderr
    assert "Traceback" not in swept.stderr
    assert len(list(tmp_path.glob("sweep/method=fedavg*/result.json"))) == 1


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_gives_the_same_models_and_names_what_failed(twopfl, run, tmp_path, launcher):
    job = [*BRIEF, "protocol=one-labelled"]
    swept = twopfl("run", "-m", f"hydra/launcher={launcher}", *job, "method=pl-fl,2pfl", "out=s")
    assert swept.returncode == 1
    assert "retry only those.\n  method=pl-fl: " in swept.stderr
    (folder,) = tmp_path.glob("s/method=2pfl*")
    assert Finished(folder).model == run(*job).model
    assert "round 6/6" in (folder / "log.txt").read_text()


def test_joblib_goes_on_after_a_worker_is_killed(tmp_path):
    words = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", *BRIEF, "seed=0,1,2", "out=s"]
    command = [BIN / "twopfl", "run", "-m", *words]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as swept:
        while swept.poll() is None and len(list(tmp_path.glob("s/seed=*/log.txt"))) < 2:
            time.sleep(0.05)
        children = psutil.Process(swept.pid).children()
        next(child for child in children if "popen_loky" in str(child.cmdline())).kill()
        errors = swept.communicate(timeout=200)[1]
    assert swept.returncode == 1
    assert "seed=0: It was killed" in errors
    assert list(tmp_path.glob("s/seed=2*/result.json"))


def test_a_search_maximises_validation_accuracy_and_repeats_no_job(twopfl, tmp_path):
    words = ["run", "-m", OPTUNA, "hydra.sweeper.n_trials=3", *BRIEF, "out=s"]
    words.append("recipe.learning_rate=tag(log,interval(0.0001,0.1))")
    searched = twopfl(*words)
    assert searched.returncode == 0, searched.stderr
    results = {f: Finished(f).result for f in tmp_path.glob("s/recipe.learning_rate=*")}
    folder = max(results, key=lambda folder: results[folder].val_accuracy)
    best = results[folder].val_accuracy
    assert len({result.val_accuracy for result in results.values()}) == 3
    assert best != results[folder].accuracy
    assert f"best_value: {best}" in (tmp_path / "s/.hydra/optimization_results.yaml").read_text()
    assert f"Best validation accuracy, {best:.2%}: {folder.name[:-13]}" in searched.stdout
    assert twopfl(*words).stdout.count("Already finished") == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([OPTUNA, "seed=0,1"], "luckiest seed"),
        ([OPTUNA, "hydra.sweeper.direction=minimize"], "maximises validation accuracy"),
        ([OPTUNA, "search=false"], "maximises validation accuracy"),
        ([OPTUNA, "recipe.strong=interval(0,2)"], "recipe.strong=2"),
        ([OPTUNA, "hydra.sweeper.storage=sqlite:///a.db"], "Leave hydra.sweeper.storage out"),
        (["recipe.strong=interval(0,1)"], "Add hydra/sweeper=optuna"),
        (["out=a,b"], "one value"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(words, message):
    with pytest.raises(TwopflError, match=message):
        grids.plan(words)


def test_a_plug_in_needs_a_sweep_and_its_extra(monkeypatch):
    with pytest.raises(TwopflError, match="Add -m"):
        compose(["hydra/launcher=joblib"])
    monkeypatch.setattr(grids, "find_spec", lambda name: None)
    with pytest.raises(TwopflError, match=r"twopfl-flwr\[submitit]"):
        grids.plan(["hydra/launcher=submitit_slurm"])


@pytest.mark.parametrize("path", sorted(CONF_DIR.glob("experiment/*")), ids=lambda path: path.stem)
def test_every_experiment_composes_and_yields_to_the_users_words(path):
    for grid in grids.plan([f"experiment={path.stem}", "seed=7"]).words:
        assert [word for word in grid if word.startswith("seed=")] == ["seed=7"]


def test_other_budgets_do_not_repeat_the_ideal_run():
    budgets, ideal = grids.plan(["experiment=label-budget", "protocol.labels=30,90"]).words
    assert "protocol.labels=30,90" in budgets
    assert "protocol.labels=30,90" not in ideal


def test_jobs_share_their_data_and_are_found_under_any_label(tmp_path, monkeypatch):
    reads, read = [], public.LOADERS["digits"]
    monkeypatch.setitem(public.LOADERS, "digits", lambda one: reads.append(1) or read(one))
    sources.forget_data()
    first, _ = (run_once(tmp_path, "a", compose([*BRIEF, f"seed={seed}"])) for seed in (0, 1))
    assert len(reads) == 1
    assert run_once(tmp_path, "b", compose(BRIEF)) == first
    assert run_once(tmp_path, "threads=1", compose(BRIEF)) != first
