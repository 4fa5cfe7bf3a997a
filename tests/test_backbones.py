"""The size and filter that a backbone gets, and its frozen features. Weights are random."""

import threading
from contextlib import closing

import numpy as np
import PIL.Image
import pytest
import timm
import torch
from flwr.app import Message, RecordDict
from torch import nn
from torch.nn import functional as F

from tests.test_learning import CPU
from twopfl_flwr import console
from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.schema import Model
from twopfl_flwr.data import repeats
from twopfl_flwr.data.images import Dataset, Images, Labelled
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning import feature_cache, frozen, onednn
from twopfl_flwr.learning.backbones import Backbone
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.randomness import seeded

DINO, TINY = "vit_small_patch14_dinov2.lvd142m", "test_resnet.r160_in1k"
PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8, 1), dtype=np.uint8)


def settings(backbone, min_size, kind="timm", adapt_input=True):
    return Model(name=kind, backbone=backbone, min_size=min_size, adapt_input=adapt_input)


@pytest.fixture
def batches(monkeypatch):
    """The length of each batch that a backbone is given, but for its constructor's single image."""
    seen, forward, create = [], Backbone.forward, timm.create_model

    def counted(self, images):
        if images.any():
            seen.append(len(images))
        return forward(self, images)

    def seeded_model(name, **options):
        with seeded(0):
            return create(name, **options)

    monkeypatch.setattr(Backbone, "forward", counted)
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **o: seeded_model(name, **o))
    yield seen
    frozen._backbone.cache_clear()


def features(pixels=PIXELS):
    """As a new process would get them, which only the cache on disk can serve."""
    feature_cache._opened.cache_clear()
    job = compose(["model=timm-frozen", f"model.backbone={TINY}", "model.min_size=224"])
    train = Labelled(Images.of(pixels), np.zeros(len(pixels), int))
    data = repeats.prepared(Dataset(("a", "b"), train, None, None), False)
    return frozen.as_trained(job, data, CPU)[1].train.images.pixels()


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (settings(DINO, 64), (70, 70)),
        (settings(DINO, 64, adapt_input=False), (518, 518)),
        (settings("gmixer_24_224.ra3_in1k", 64), (224, 224)),
        (settings("resnet18.a1_in1k", 64), (64, 64)),
        (settings("halonet26t.a1h_in1k", 64), (256, 256)),
    ],
)
def test_a_backbone_runs_at_the_nearest_size_that_it_can(model, size):
    with torch.device("meta"):
        assert Backbone(model, (28, 28, 1), False).size == size


def test_a_size_that_a_backbone_cannot_take_is_explained():
    with pytest.raises(TwopflError, match=r"32×32.*min_size=299"), torch.device("meta"):
        Backbone(settings("inception_v3.tv_in1k", 32), (8, 8, 1), False)


@pytest.mark.parametrize("adapt_input", [True, False])
def test_images_are_enlarged_as_in_pretraining_but_bilinearly_in_format_1(adapt_input):
    backbone = Backbone(
        settings("resnet10t.c3_in1k", 32, adapt_input=adapt_input), (8, 8, 1), False
    )
    backbone.network = nn.Identity()
    image = torch.from_numpy(PIXELS[:1]).permute(0, 3, 1, 2) / 255
    expected = F.interpolate(image, 32, mode="bilinear")[0, 0].numpy()
    if adapt_input:
        bicubic = PIL.Image.fromarray(image[0, 0].numpy()).resize((32, 32), PIL.Image.BICUBIC)
        expected = np.asarray(bicubic).clip(0, 1)
    found = backbone(image) * backbone.std + backbone.mean
    assert found[0, 0].numpy() == pytest.approx(expected, abs=1e-5)


def test_only_new_backbones_store_that_they_adapt():
    assert all(compose([f"model={kind}"]).model.adapt_input for kind in ("timm", "timm-frozen"))
    assert not Model.model_validate({"name": "timm", "backbone": TINY}).adapt_input
    assert "adapt_input" not in compose([]).model_dump_json()


def test_batches_shrink_as_a_backbone_enlarges(batches):
    Network(ModelSpec(settings(TINY, 224), (8, 8, 1), 2), CPU).infer(Images.of(PIXELS))
    features()
    assert batches == [2] * 6


@pytest.mark.parametrize("file", ["values", "index"])
@pytest.mark.parametrize(
    "damage", [lambda c: c[:-40], lambda c: b"", lambda c: c[:40] + bytes([c[40] ^ 1]) + c[41:]]
)
def test_damaged_features_are_computed_again(batches, tmp_path, monkeypatch, file, damage):
    monkeypatch.setenv("TWOPFL_CACHE", str(tmp_path))
    first = features()
    assert np.array_equal(features(), first)
    assert sum(batches) == len(PIXELS)
    (path,) = tmp_path.rglob(file)
    path.write_bytes(damage(path.read_bytes()))
    assert np.array_equal(features(), first)
    batches.clear()
    assert np.array_equal(features(), first)
    assert not batches


def test_computing_features_stops_with_the_job(batches, monkeypatch):
    begun = threading.Event()
    monkeypatch.setattr(onednn, "prepare_thread", lambda _: begun.set())
    many = np.random.default_rng(0).integers(256, size=(3000, 8, 8, 1), dtype=np.uint8)
    with closing(LocalGrid(lambda *_: features(many), nodes=1, workers=1)) as grid:
        grid.push_messages([Message(RecordDict(), grid.get_node_ids()[0], "query")])
        assert begun.wait(60)
    assert sum(batches) < len(many)


def test_progress_is_a_bar_on_a_terminal_and_a_line_elsewhere(batches, monkeypatch, capsys):
    console.show_log()
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    features()
    assert "Computing the features of 6 images: 66%" in capsys.readouterr().out

    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich._console", None)
    features(PIXELS[:4] // 2)
    assert "━" in capsys.readouterr().out
