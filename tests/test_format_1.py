"""What format 1 stored opens whole today."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.conftest import Finished
from tests.folders import CLASSES, loose, picture, save, three_sites
from twopfl_flwr.api import Model, Run
from twopfl_flwr.client import handlers, work
from twopfl_flwr.config import saved
from twopfl_flwr.config.compose import compose, repeat
from twopfl_flwr.console import show_log
from twopfl_flwr.engine.launch import launch
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning import earlier_model
from twopfl_flwr.report.write import write_report

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def runs(tmp_path):
    shutil.copytree(STORED, tmp_path / "runs")
    three_sites(tmp_path / "sites")
    for config in tmp_path.glob("runs/*/config.yaml"):
        config.write_text(config.read_text().replace("/study", str(tmp_path)))
    return tmp_path / "runs"


def resume(folder):
    return Finished(launch(compose([f"out={folder}", "resume=true"])))


def test_a_model_predicts_alike(runs, tmp_path):
    loose(tmp_path / "new", 3, seed=700)
    for name in CLASSES:
        save(tmp_path / f"new/deep-{name}.png", picture(name, 1).astype(np.uint16) * 16)
    found = Model.load(runs / "finished").predict(tmp_path / "new")
    assert found.files == list(EXPECTED["probabilities"])
    expected = np.array(list(EXPECTED["probabilities"].values()))
    assert found.probabilities == pytest.approx(expected, abs=1e-4)


def test_a_run_reports_exports_and_repeats(runs, tmp_path, capsys):
    show_log()
    run = Run(runs / "finished")
    assert f"{run.result.accuracy:.2%}" in write_report(run.folder).answer
    run.model.export(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 100_000
    again = Finished(launch(repeat(run.folder, [f"out={tmp_path}/again"]))).result
    assert "is repeated under a changed recipe" in capsys.readouterr().out
    assert not saved.read(tmp_path / "again/config.yaml").recipe.removed
    assert [site.labels_by_class for site in again.sites] == [
        site.labels_by_class for site in run.result.sites
    ]


@pytest.mark.parametrize("name", ["unfinished-digits", "unfinished-sites"])
def test_an_unfinished_run_resumes(runs, name, capsys):
    before = Finished(runs / name).rounds
    job = resume(runs / name)
    assert job.rounds[:2] == before
    assert [record["round"] for record in job.rounds] == [1, 2, 3, 4, 5, 6]
    assert job.result.accuracy > 0.8
    assert [phase.rounds for phase in job.result.phases] == [2, 2, 2]
    assert "goes on under a changed recipe: recipe.scarce=1.3" in capsys.readouterr().out
    assert saved.read(job.folder / "config.yaml").recipe.removed["unmix"] is True


@pytest.mark.parametrize("word", ["recipe.unmix=false", "+recipe.labelling.anchor=true"])
def test_a_removed_setting_names_the_upgrade_step(word):
    with pytest.raises(TwopflError, match=r'"Removed settings" in CHANGELOG\.md'):
        compose([word])
    changelog = (STORED.parents[1] / "CHANGELOG.md").read_text().partition("# Removed settings")[2]
    assert word.lstrip("+").partition("=")[0] in changelog


def test_a_resumed_run_is_scored_on_the_images_that_it_had_held_out(runs, monkeypatch):
    seen = {}

    def perform(task, site, look, client):
        seen[site.name] = site.scored(task.settings.recipe.hold_out)[0].images.names()
        return work.perform(task, site, look, client)

    monkeypatch.setattr(handlers, "perform", perform)
    resume(runs / "unfinished-sites")
    assert seen == EXPECTED["held_out"]


def test_a_finished_run_keeps_its_result_and_regains_its_model(runs):
    job = Finished(runs / "finished")
    result, weights = job.result, safetensors.torch.load(job.model)
    (job.folder / "model.safetensors").write_bytes(job.model[:-9])
    assert resume(job.folder).result == result
    torch.testing.assert_close(safetensors.torch.load(job.model), weights, rtol=0, atol=0)
    assert Model.load(job.folder).scales.per_image


def test_a_model_is_not_scored_on_labels_that_it_trained_on(runs):
    earlier = runs / "unfinished-sites"
    shutil.copy(runs / "finished/model.safetensors", earlier)  # It does not record its split.
    settings = compose(["dataset=sites", "recipe.hold_out=0.3"]).but(init=str(earlier))
    with pytest.raises(TwopflError, match=r"Set recipe\.hold_out=0\.1"):
        earlier_model.check(settings, earlier_model.about(settings), has_validation=False)
