"""model=auto, model=pretrained and init, on a tiny transformer with seeded weights."""

import shutil

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from tests.folders import class_folders, save, striped_sites, tiny_backbone
from twopfl_flwr.api import Model
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data import cache
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning import backbone_files, earlier_model, frozen, onednn
from twopfl_flwr.learning.devices import has_bfloat16
from twopfl_flwr.learning.models import ModelSpec, frozen_backbone
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.optimiser import AdamW
from twopfl_flwr.run.recorder import Recorder
from twopfl_flwr.use import inference


@pytest.fixture
def job(tmp_path):
    root = striped_sites(tmp_path / "sites", look=lambda values: np.triu(values, -8))
    return ["dataset=sites", f"dataset.root={root}", *tiny_backbone(cache.home())]


@pytest.mark.parametrize(
    ("shape", "words", "expected"),
    [
        ((64, 64), "", ("compact", None, True)),
        ((40, 100), "", ("pretrained", 100, False)),
        ((300, 400), "", ("pretrained", 168, False)),
        ((300, 400), "dataset.size=32", ("compact", 32, True)),
        ((300, 400), "dataset.size=224 recipe.labelling.align=true", ("pretrained", 224, True)),
        ((300, 400), "model=compact", ("compact", None, True)),
        ((28, 28), "model=pretrained", ("pretrained", 28, False)),
    ],
)
@pytest.mark.parametrize("source", ["sites/north/a.png", "sites/north.npz"])
def test_the_size_of_the_images_chooses_the_model(tmp_path, source, shape, words, expected):
    path, pixels = tmp_path / source, np.zeros(shape, np.uint8)
    if path.suffix == ".png":
        save(path, pixels)
    else:
        path.parent.mkdir()
        np.savez(path, train_images=pixels[None], train_labels=[0])
    chosen = compose(["dataset=sites", f"dataset.root={tmp_path}/sites", *words.split()])
    assert (chosen.model.name, chosen.dataset.size, chosen.recipe.labelling.align) == expected
    assert bool(chosen.model_reason) == ("model=" not in words)


def test_a_backbones_option_is_not_silently_dropped():
    with pytest.raises(TwopflError, match="add model=pretrained"):
        compose(["model.tuned_blocks=1"])


def test_an_offline_coordinator_is_told_which_file_to_put_where(run, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(
        TwopflError, match=r"resolve/main/model.safetensors.*model=compact"
    ) as error:
        run("model=pretrained")
    assert f"{cache.home()}/backbones/vit_small_patch14_dinov2.lvd142m.safetensors" in str(
        error.value
    )


def test_a_backbone_is_downloaded_once(monkeypatch):
    downloads, model = [], compose(["model=pretrained", "model.backbone=test_vit.r160_in1k"]).model
    monkeypatch.setattr(
        backbone_files, "_download", lambda name: downloads.append(name) or torch.nn.Linear(2, 2)
    )
    assert backbone_files.publish(model) == backbone_files.publish(model)
    assert downloads == ["test_vit.r160_in1k"]


def test_a_backbone_with_another_hash_is_neither_kept_nor_used():
    model = compose(tiny_backbone(cache.home())).model
    content = backbone_files.read(sha256 := backbone_files.publish(model))
    with pytest.raises(TwopflError, match="hash"):
        backbone_files.keep(content[:-1] + b"?", sha256)
    (cache.home() / f"backbones/{sha256}.safetensors").write_bytes(content[:-1] + b"?")
    assert not backbone_files.is_kept(sha256)
    assert backbone_files.publish(model, sha256) == sha256
    assert backbone_files.is_kept(sha256)
    with pytest.raises(TwopflError, match="not those that the run began with"):
        backbone_files.publish(model, "0" * 64)


@pytest.mark.parametrize("blocks", [0, 2])
def test_scores_predictions_and_onnx_agree_and_only_tuned_blocks_change(run, job, tmp_path, blocks):
    finished = run(*job, f"model.tuned_blocks={blocks}")
    model, folder = Model.load(finished.folder), tmp_path / "sites/west/test"
    assert model.adaptation("west").bias
    found = model.predict(folder, "west")
    truth = [file.partition("/")[0] for file in found.files]
    assert np.mean(np.equal(found.labels, truth)) == finished.result.sites[2].accuracy > 0.9

    model.export(tmp_path / "west.onnx", "west")
    pixels = np.stack([Image.open(folder / file) for file in found.files])[..., None]
    session = onnxruntime.InferenceSession(tmp_path / "west.onnx")
    exported, unfamiliar, labels = session.run(None, {"images": pixels})
    assert exported == pytest.approx(found.probabilities, abs=0.03)  # Perhaps from bfloat16.
    assert labels.tolist() == found.positions.tolist()
    assert unfamiliar.tolist() == found.unfamiliar.tolist()

    saved = safetensors.torch.load(finished.model)
    original = safetensors.torch.load_file(
        cache.home() / "backbones/test_vit.r160_in1k.safetensors"
    )
    names = [f"blocks.{block}.mlp.fc1.weight" for block in range(6)]
    changed = [not torch.equal(saved[f"body.0.network.{name}"], original[name]) for name in names]
    assert changed == [False] * (6 - blocks) + [True] * blocks
    block = sum(t.nbytes for name, t in original.items() if name.startswith("blocks.0."))
    assert finished.rounds[0]["bytes"] < 4 * (blocks * block + 10_000)  # Two sites, both ways.


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_packed_backbone_gives_the_plain_features(bfloat16, monkeypatch):
    bfloat16 &= has_bfloat16(torch.device("cpu"))
    monkeypatch.setattr(onednn, "has_bfloat16", lambda _: True)
    plain = frozen_backbone(compose(tiny_backbone(cache.home())).model, (32, 32, 3), True).eval()
    images = torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        found, expected = onednn.packed(plain, bfloat16)(images), plain(images)
    assert (found - expected).norm() / expected.norm() < (0.02 if bfloat16 else 1e-5)


def test_near_ties_are_decided_in_float32(run, job, tmp_path, monkeypatch):
    model, folder = Model.load(run(*job, "rounds=[1,0,0]").folder), tmp_path / "sites/west/test"
    expected, infer = model.predict(folder), inference.Inference._infer

    def coarse(self, classifier, images):
        logits, features = infer(self, self._exact, images)
        return logits * (1 if classifier is self._exact else 0.01), features

    monkeypatch.setattr(inference, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(inference.Inference, "_quick", None)
    monkeypatch.setattr(inference.Inference, "_infer", coarse)
    found = Model.load(model.folder).predict(folder)
    assert found.probabilities == pytest.approx(expected.probabilities, abs=0.03)


def test_new_files_cost_only_their_own_features(run, job, tmp_path, monkeypatch):
    counts, compute = [], frozen._Encoder._compute
    run(*job)
    monkeypatch.setattr(
        frozen._Encoder,
        "_compute",
        lambda self, items, *rest: counts.append(len(items)) or compute(self, items, *rest),
    )
    for number in range(10):
        image = Image.open(tmp_path / f"sites/south/train/unlabelled/{number + 9}.png")
        save(tmp_path / f"sites/south/train/unlabelled/new {number}.png", image.rotate(180))
    warm = run(*job)
    assert counts == [10]
    monkeypatch.setenv("TWOPFL_CACHE", str(tmp_path / "cold"))
    tiny_backbone(cache.home())
    assert run(*job).model == warm.model


def test_a_resumed_run_and_a_restored_model_are_the_same(run, job, tmp_path, monkeypatch):
    whole, save_round = run(*job), Recorder.save

    def save_and_stop(self, weights):
        save_round(self, weights)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            run(*job, f"out={tmp_path}/broken")
    resumed = run(*job, f"out={tmp_path}/broken", "resume=true")
    assert resumed.model == whole.model
    (resumed.folder / "model.safetensors").write_bytes(b"")
    assert Model.load(resumed.folder).adaptation("west") == Model.load(whole.folder).adaptation(
        "west"
    )
    assert resumed.model == whole.model


def test_adamw_is_pytorchs():
    ours = torch.randn(50, generator=(rng := torch.Generator().manual_seed(0)))
    theirs = ours.clone().requires_grad_()
    optimisers = AdamW(ours, 0.5), torch.optim.AdamW([theirs], 0.05)
    for _ in range(5):
        theirs.grad = torch.randn(50, generator=rng)
        optimisers[0].step(theirs.grad, torch.tensor(0.1))
        optimisers[1].step()
    assert torch.allclose(ours, theirs, atol=1e-5)


def test_init_follows_the_earlier_model_and_matches_classes_by_name(run, tmp_path):
    data = ["dataset=files", f"dataset.root={tmp_path}/data", "protocol.clients=3"]
    class_folders(tmp_path / "data", classes=["light", "mid"])
    first = run(*data, "model=small")
    class_folders(tmp_path / "data", classes=["dark"])
    settings = compose([*data, f"init={first.folder}"])
    assert settings.model.name == "small"

    network = Network(ModelSpec(settings.model, (8, 8, 1), 3), torch.device("cpu"))
    earlier_model.load_into(network, ["dark", "Light", "mid"], first.folder / "model.safetensors")
    before, images = Model.load(first.folder).network, torch.rand(4, 1, 8, 8)
    assert torch.allclose(network.infer(images)[0][:, 1:], before.infer(images)[0], atol=1e-5)

    assert run(*data, f"init={first.folder}", "protocol.alpha=100").result.recall == [1, 1, 1]
    with pytest.raises(TwopflError, match="does not fit"):
        run(*data, f"init={first.folder}", "dataset.channels=3")
    for word, cause in (("model=wide", "model=small"), ("model.tuned_blocks=1", "tuned_blocks=0")):
        with pytest.raises(TwopflError, match=cause):
            run(*data, f"init={first.folder}", word)
    with pytest.raises(TwopflError, match="There is no model"):
        run(*data, f"init={tmp_path}/nothing")


def test_init_keeps_what_was_learnt_and_can_begin_to_tune_blocks(run, job, tmp_path):
    first = run(*job)
    shutil.rmtree(tmp_path / "sites/south")
    gentle = ["recipe.learning_rate=1e-9", "recipe.class_bias=false", "rounds=[1,0,0]"]
    second = run(*job[:2], f"init={first.folder}", "model.tuned_blocks=1", *gentle)
    logits = [
        np.log(Model.load(one.folder).predict(tmp_path / "sites/north/test").probabilities)
        for one in (first, second)
    ]
    assert np.array_equal(*(one.argmax(1) for one in logits))
    assert compose([*job, f"init={second.folder}"]).model.tuned_blocks == 1

    shutil.rmtree(first.folder)
    again = compose([f"out={second.folder}", "resume=true", "model=auto"])
    assert (again.model.name, again.model.tuned_blocks) == ("pretrained", 1)
