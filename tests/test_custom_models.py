"""A user's module is the same model at every client, at the server and in its file."""

from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.test_learning import CPU, PLAIN, random_batches
from twopfl_flwr.client import handlers
from twopfl_flwr.config.schema import Model
from twopfl_flwr.data.images import Images
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network, initial_weights
from twopfl_flwr.learning.pool import TrainerPool
from twopfl_flwr.learning.trainer import Trainer

SHAPE = (8, 8, 1)
BATCHES = random_batches(3, SHAPE)
IMAGES = Images.of(np.random.default_rng(0).integers(256, size=(5, *SHAPE), dtype=np.uint8))


def spec(name, **arguments):
    model = Model(name="custom", target=f"tests.networks.{name}", arguments=arguments)
    return ModelSpec(model, SHAPE, 10)


def trained(name, **arguments):
    network = Network(spec(name, **arguments), CPU)
    Trainer(network, PLAIN, 16).fit(BATCHES, [0.1] * 3)
    return network


@pytest.mark.parametrize("name", ["Shuffled", "Tracking"])
def test_the_weights_alone_decide_what_a_model_predicts(name):
    client, server = trained(name), Network(spec(name), CPU)
    weights = client.weights()
    for network in (client, server):
        network.load(weights)
    assert torch.equal(client.infer(IMAGES)[0], server.infer(IMAGES)[0])
    assert np.array_equal(server.weights(), weights)


def test_first_weights_fit_the_constants_and_otherwise_follow_the_seed():
    network = Network(spec("Shuffled"), CPU)
    network.load(initial_weights(network.spec, 5))
    assert network.model.body.first == network.model.body.order[0]
    assert not np.array_equal(*(initial_weights(spec("Tracking"), seed) for seed in (0, 1)))


def test_reassigned_buffers_and_counters_reach_the_server():
    server = Network(spec("Tracking"), CPU)
    start = int(server.model.body.steps)
    server.load(trained("Tracking").weights())
    body, means = server.model.body, [batch["images"].mean() for batch in BATCHES]
    assert body.mean == pytest.approx(0.081 * means[0] + 0.09 * means[1] + 0.1 * means[2])
    assert body.peak == max(batch["images"].max() for batch in BATCHES)
    assert (body.steps, body.steps.dtype) == (start + 3, torch.int64)
    assert body.norm.running_mean == pytest.approx(np.mean(means))


def test_weights_in_format_1_load_without_counters():
    network = trained("Tracking")
    weights = network.weights()
    network.load(weights[:-4])
    assert network.weights().tolist() == [*weights[:-4], 0, 0, 0, 0]


def test_a_stateful_model_does_not_depend_on_the_workers(run):
    words = ["model=custom", "model.target=tests.networks.Tracking", "rounds=[2,1,0]"]
    job = run(*words, "workers=1")
    assert run(*words, "workers=3").model == job.model
    assert safetensors.torch.load(job.model)["body.steps"] > 3 * 6


@pytest.mark.parametrize("form", ["tuple", "auxiliary", "mapping"])
def test_the_logits_are_taken_from_a_larger_output(form):
    found, expected = (trained("Returning", form=one).infer(IMAGES)[0] for one in (form, "alone"))
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Returning", {"form": "last"}, "logits alone or first"),
        ("Returning", {"form": "unnamed"}, "returns a dict"),
        ("Growing", {"first": None}, "adds or removes body.mean"),
        ("Growing", {"first": 0.0}, r"shape \(\) into torch.float32 of shape \(8,\)"),
        ("Growing", {"first": [0] * 8}, "from torch.int64"),
    ],
)
def test_a_model_that_cannot_be_federated_is_explained(name, arguments, message):
    with pytest.raises(TwopflError, match=message):
        trained(name, **arguments)


def test_frozen_parameters_stay_off_the_wire(run):
    job = run("model=custom", "model.target=tests.networks.Projecting", "rounds=[3,0,0]")
    assert job.rounds[0]["bytes"] < 2 * 5 * 4 * 3000 < 4 * 64 * 256 * 5
    assert job.result.accuracy > 0.2
    built = spec("Projecting").build().state_dict()
    assert torch.equal(safetensors.torch.load(job.model)["body.fixed"], built["body.fixed"])


def test_a_client_whose_frozen_parameters_differ_is_sent_the_servers(run, monkeypatch):
    words = ["model=custom", "model.target=tests.networks.Projecting", "rounds=[2,0,0]"]
    alike, lend = run(*words), TrainerPool.lend

    @contextmanager
    def with_another_file(self, **options):
        with lend(self, **options) as trainer:
            trainer.network.frozen_as_built = np.ones_like(trainer.network.frozen_as_built)
            yield trainer

    monkeypatch.setattr(TrainerPool, "lend", with_another_file)
    unlike = run(*words)
    handlers._cached_pool.cache_clear()
    assert unlike.model == alike.model
    assert unlike.rounds[0]["bytes"] == alike.rounds[0]["bytes"] + 5 * 4 * 64 * 256


def test_a_frozen_parameter_that_training_changes_is_averaged_or_else_named(run):
    words = ["model=custom", "model.target=tests.networks.Drifting", "rounds=[1,0,0]"]
    assert safetensors.torch.load(run(*words, "+model.arguments.every=1").model)["body.ema"] > 5
    with pytest.raises(TwopflError, match="Register that tensor as a buffer"):
        run(*words, "+model.arguments.every=5")
