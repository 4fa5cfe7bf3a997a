"""The fast paths, held to plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.schema import Model
from twopfl_flwr.data.images import Images
from twopfl_flwr.learning.augment import Augmentation, mix_up
from twopfl_flwr.learning.batches import draw
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network, initial_weights
from twopfl_flwr.learning.optimiser import orthogonalise
from twopfl_flwr.learning.pool import TrainerPool
from twopfl_flwr.learning.trainer import Trainer

CPU = torch.device("cpu")
TUNED, PLAIN = compose([]).recipe.optimiser, compose(["recipe=poster"]).recipe.optimiser
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def random_batches(steps, shape=(28, 28, 1), size=16):
    rng = torch.Generator().manual_seed(0)
    images = torch.rand(steps, size, *shape, generator=rng).permute(0, 1, 4, 2, 3)
    targets, offsets = torch.randn(steps, size, 10, generator=rng).mul(3), torch.linspace(-1, 1, 10)
    return [
        {"images": own, "targets": logits.softmax(1), "offsets": offsets}
        for own, logits in zip(images, targets, strict=True)
    ]


def reference_model(model):
    """In float64 and the default layout, with ReLU before pooling."""
    model = copy.deepcopy(model).cpu().double().to(memory_format=torch.contiguous_format)
    for index in range(len(model.body) - 1):
        pair = model.body[index], model.body[index + 1]
        if isinstance(pair[0], nn.MaxPool2d) and isinstance(pair[1], nn.ReLU):
            model.body[index + 1], model.body[index] = pair
    return model


def flatten(model):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in model.parameters()])


@pytest.mark.parametrize("name", ["small", "wide", "compact"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_three_steps_match_plain_sgd(name, device, bfloat16):
    """The tolerance is on the length of the difference, over the length of the update."""
    spec, batches = ModelSpec(Model(name=name), (28, 28, 1), 10), random_batches(3)
    # Without bfloat16, cuDNN still multiplies in TensorFloat-32.
    tolerance = 0.3 if bfloat16 or device != "cpu" else 0.02
    optimiser = PLAIN.but(bfloat16=bfloat16)
    with TrainerPool(spec, optimiser, 16, (torch.device(device),), 1).lend() as trainer:
        trainer.network.load(initial_weights(spec, 0))
        reference = reference_model(trainer.network.model)
        trainer.fit(batches, [0.01] * 3)
        trained = flatten(trainer.network.model)

    before = flatten(reference)
    sgd = torch.optim.SGD(reference.parameters(), 0.01, PLAIN.momentum, nesterov=True)
    for images, targets, offsets in map(dict.values, batches):
        sgd.zero_grad()
        F.cross_entropy(
            reference(images.double().contiguous()) + offsets, targets.double()
        ).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), PLAIN.clip)
        with torch.no_grad():
            for parameter in reference.parameters():
                parameter.mul_(1 - 0.01 * PLAIN.weight_decay)
        sgd.step()
    after = flatten(reference)
    assert (trained - after).norm() < tolerance * (after - before).norm()


def test_a_users_network_is_left_in_float32(monkeypatch):
    monkeypatch.setattr("twopfl_flwr.learning.trainer.has_bfloat16", lambda _: True)
    model = Model(name="custom", target="tests.networks.Masking")
    network = Network(ModelSpec(model, (28, 28, 1), 10), CPU)
    before = network.weights()
    Trainer(network, TUNED, 16).fit(random_batches(1), [0.1])
    assert not np.array_equal(before, network.weights())


def test_the_step_never_reads_a_value_back():
    """Meta tensors have no values, so this fails on whatever would break a CUDA graph."""
    network = Network(ModelSpec(Model(name="compact"), (28, 28, 1), 10), torch.device("meta"))
    trainer = Trainer(network, TUNED.but(bfloat16=False), 16)
    trainer.fit(random_batches(1), [0.1])
    assert trainer.network.flat.is_meta


@needs_gpu
def test_a_model_that_cannot_be_captured_still_trains(monkeypatch):
    spec, build = ModelSpec(Model(name="small"), (28, 28, 1), 10), ModelSpec.build

    def build_reading_values(self, *arguments):
        model = build(self, *arguments)
        model.head.register_forward_hook(lambda _, __, logits: logits * (logits.sum().item() != 0))
        return model

    monkeypatch.setattr(ModelSpec, "build", build_reading_values)
    with TrainerPool(spec, TUNED, 16, (torch.device("cuda:0"),), 2).lend() as trainer:
        before = trainer.network.weights()
        trainer.fit(random_batches(2), [0.1] * 2)
        assert 0 < np.abs(trainer.network.weights() - before).max() < np.inf


@needs_gpu
def test_a_job_learns_on_the_gpu(run):
    job = run("device=cuda", "recipe.min_steps=30", "recipe.max_steps=30", "rounds=[4,4,2]")
    assert job.result.accuracy > 0.85


@pytest.mark.parametrize("name", ["small", "wide", "compact", "resnet18"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 2, 1), (8, 8, 1), (5, 70, 3), (32, 32, 3), (99, 80, 1)]
)
def test_every_model_trains_on_every_shape(name, shape):
    network = Network(ModelSpec(Model(name=name), shape, 10), CPU)
    before = network.weights()
    Trainer(network, PLAIN, 2).fit(random_batches(1, shape, 2), [0.1])
    logits, _ = network.infer(Images.of(np.zeros((1, *shape), np.uint8)))
    assert logits.shape == (1, 10)
    assert logits.isfinite().all()
    assert not np.array_equal(before, network.weights())


@pytest.mark.parametrize("shape", [(16, 100), (100, 16)])
def test_orthogonalising_keeps_directions_and_evens_their_lengths(shape):
    left, _, right = torch.linalg.svd(
        torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False
    )
    core = left.T @ orthogonalise(left * torch.linspace(0.1, 1, 16) @ right) @ right.T
    assert torch.allclose(core, core.diag().diag(), atol=1e-4)
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.3


@pytest.mark.parametrize("mirror", [False, True])
def test_images_are_mirrored_only_on_request(mirror):
    ramps = torch.linspace(0, 1, 28).expand(200, 1, 28, 28)
    moved = Augmentation(mirror, 0.1, 0.15)(ramps, np.zeros(200), np.random.default_rng(0))
    reversed_share = (moved[..., 0].sum((1, 2)) > moved[..., -1].sum((1, 2))).float().mean()
    assert 0.35 < reversed_share < 0.65 if mirror else reversed_share == 0


def test_mixup_blends_images_and_targets_alike():
    targets = torch.eye(8)
    images, mixed = mix_up(targets.view(8, 1, 2, 4), targets, 1.0, np.random.default_rng(0))
    assert torch.equal(images.view(8, 8), mixed)
    assert torch.allclose(mixed.sum(1), torch.ones(8))
    assert ((mixed > 0).sum(1) == 2).all()


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=30), st.integers(1, 300))
def test_each_image_is_drawn_its_share_of_the_times(weights, draws):
    shares = np.array(weights) / sum(weights)
    counts = np.bincount(draw(shares, draws, np.random.default_rng(0)), minlength=len(shares))
    assert counts.sum() == draws
    assert np.abs(counts - draws * shares).max() < 1 + 1e-9


def test_the_class_bias_is_seen_by_inference_alone():
    network = Network(ModelSpec(Model(name="small"), (8, 8, 1), 3), CPU)
    images = Images.of(np.zeros((2, 8, 8), np.uint8))
    batch, weights = torch.rand(2, 1, 8, 8), network.weights()
    before, in_training = network.infer(images)[0], network.model.train()(batch)
    weights[network.masks.class_bias] = [1, 2, 3]
    network.load(weights)
    assert torch.allclose(network.infer(images)[0] - before, torch.tensor([1.0, 2, 3]))
    assert torch.equal(network.model.train()(batch), in_training)
