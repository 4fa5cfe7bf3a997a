"""What can be made again is, whatever has happened to it."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.folders import class_folders, picture, save
from tests.test_folders import read
from twopfl_flwr.api import Model
from twopfl_flwr.client.deployed import own_site
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data import batch
from twopfl_flwr.errors import TwopflError

DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "changed": lambda content: (
        content[:-900] + bytes(b ^ 1 for b in content[-900:-890]) + content[-890:]
    ),
}


def damage(path, kind):
    content = DAMAGE[kind](path.read_bytes())
    path.unlink()  # It may be mapped.
    path.write_bytes(content)


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("pattern", ["*/*.pixels", "*/index.npz"])
def test_a_damaged_cache_is_rebuilt(tmp_path, npz, pattern, kind):
    folder, _ = class_folders(tmp_path / "data", 6), npz()
    settings = compose(["dataset=sites", "dataset.classes=[0,1,2]", "dataset.size=8"])

    def contents():
        found = read(folder), own_site("a", tmp_path / "data.npz", settings).data
        return [(d.fingerprint, d.train.images.pixels().tobytes(), *d.train.keys) for d in found]

    before, paths = contents(), list(Path(os.environ["TWOPFL_CACHE"]).glob(pattern))
    assert len(paths) == 2
    for path in paths:
        damage(path, kind)
    assert contents() == before


def test_a_file_that_is_mapped_may_stay_as_on_windows(tmp_path, monkeypatch):
    def in_use(path, missing_ok=False):
        raise PermissionError

    first = read(class_folders(tmp_path, 1)).train.images
    monkeypatch.setattr(Path, "unlink", in_use)
    save(tmp_path / "dark/0.png", picture("dark", 5))
    assert np.array_equal(read(tmp_path).train.images.pixels()[0, ..., 0], picture("dark", 5))
    assert np.array_equal(first.pixels()[0, ..., 0], picture("dark"))


def die(*_):
    os._exit(9)


def test_a_killed_decoder_gets_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "_PROCESSES_FROM", 1)
    monkeypatch.setattr(batch, "decode_all", die)
    with pytest.raises(TwopflError, match="was killed, most likely for lack of memory"):
        list(batch.decode_files(["a.png"], (8, 8), None))


def test_a_damaged_model_is_restored_from_its_checkpoint(run):
    job = run("protocol.clients=3", "rounds=[2,0,0]")
    model, path = job.model, job.folder / "model.safetensors"
    for kind in DAMAGE:
        damage(path, kind)
        with pytest.raises(TwopflError, match="is damaged"):
            Model.load(path)
        Model.load(job.folder)
        assert job.model == model
    path.unlink()
    assert run(f"out={job.folder}", "resume=true", "rounds=[2,0,0]").model == model

    damage(path, "changed"), damage(job.folder / "checkpoint.safetensors", "changed")
    with pytest.raises(TwopflError, match=r"checkpoint\.safetensors is damaged"):
        Model.load(job.folder)
