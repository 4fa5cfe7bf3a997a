"""Whole jobs on the in-process Grid."""

import json
import random
import time
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf

from twopfl_flwr.client import handlers, simulation
from twopfl_flwr.config.compose import compose, validate
from twopfl_flwr.config.schema import Model
from twopfl_flwr.data.images import Labelled
from twopfl_flwr.data.partition import partition
from twopfl_flwr.data.sources import server_data
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import to_tensor
from twopfl_flwr.methods.twopfl import TwoPhase


def test_a_run_learns_and_records_itself(run):
    job = run("recipe.min_steps=20", "recipe.max_steps=20", "rounds=[4,2,2]", "search=true")
    result = json.loads((job.folder / "result.json").read_text())
    assert min(result["accuracy"], result["balanced_accuracy"], result["val_accuracy"]) > 0.8
    assert [(phase["name"], phase["rounds"]) for phase in result["phases"]] == [
        ("Phase 1", 4),
        ("Phase 2", 2),
        ("Phase 2+", 2),
    ]
    assert [record["round"] for record in job.rounds] == list(range(1, 9))
    assert [phase["accuracy"] for phase in result["phases"]] == [
        job.rounds[i]["accuracy"] for i in (3, 5, 7)
    ]
    assert result["images_trained"] == 20 * 32 * sum(record["clients"] for record in job.rounds)
    assert validate(OmegaConf.load(job.folder / "config.yaml")).rounds == (4, 2, 2)

    model = ModelSpec(Model(name="compact"), (8, 8, 1), 10).build().eval()
    unused = model.load_state_dict(safetensors.torch.load(job.model), strict=False)
    assert not unused.missing_keys
    assert {key.partition(".")[0] for key in unused.unexpected_keys} == {"familiarity"}
    test = server_data(compose([]).dataset, False).test
    guesses = model(to_tensor(test.images, torch.device("cpu"))).argmax(1).numpy()
    assert np.mean(guesses == test.labels) == result["accuracy"]


@pytest.mark.parametrize(
    ("method", "clients", "pseudo_labels"),
    [
        ("2pfl", [5, 5, 10, 10, 10, 10], [False] * 2 + [True] * 4),
        ("labels-only", [5] * 6, [False] * 6),
        ("ideal", [10] * 6, [False] * 6),
        ("fedavg", [2] * 6, [False] * 6),
        ("pl-fl", [3] * 6, [True] * 6),
        ("lpl-fl", [5] * 6, [True] * 6),
    ],
)
def test_each_method_trains_its_own_clients(run, method, clients, pseudo_labels):
    job = run(f"method={method}", "recipe=poster", "threshold.range=[0,0]")
    assert [record["clients"] for record in job.rounds] == clients
    assert [record["pseudo_label_ratio"] == 1 for record in job.rounds] == pseudo_labels
    assert (job.result.phases[-1].ldr == 1) == (method in ("2pfl", "ideal"))


def test_phi_falls_across_its_range(run):
    job = run("recipe=poster", "threshold.range=[0.3,0.9]")
    assert [record["threshold"] for record in job.rounds] == [None, None, 0.9, 0.7, 0.5, 0.3]
    assert [phase.threshold for phase in job.result.phases] == [0.9, 0.7, 0.3]
    assert job.result.phases[0].pseudo_label_ratio == job.rounds[2]["pseudo_label_ratio"]


def test_a_seed_fixes_the_model_whatever_the_order_of_replies(run, monkeypatch):
    in_order, answer = run("workers=1"), handlers.work

    def late(*arguments):
        time.sleep(random.uniform(0, 0.05))
        return answer(*arguments)

    monkeypatch.setattr(handlers, "work", late)
    assert run("workers=7").model == in_order.model
    assert run("seed=1").model != in_order.model


def test_losing_every_cache_changes_nothing(run, monkeypatch):
    cached, answer = run(), handlers.work

    def forgetful(*arguments):
        handlers._cached_pool.cache_clear()
        simulation._partitions.cache_clear()
        return answer(*arguments)

    monkeypatch.setattr(handlers, "work", forgetful)
    assert run().model == cached.model


@pytest.mark.parametrize("recipe", ["tuned", "poster"])
def test_scrambling_the_hidden_labels_leaves_the_model_identical(run, monkeypatch, recipe):
    words = [f"recipe={recipe}", "recipe.min_steps=15", "recipe.max_steps=15"]
    honest, settings = run(*words), compose([])
    dataset = server_data(settings.dataset, False)
    shares = partition(dataset.train.labels, settings.protocol, settings.seed)
    hidden, labels = (
        np.concatenate([share.unlabelled for share in shares]),
        dataset.train.labels.copy(),
    )
    labels[hidden] = np.random.default_rng(0).integers(10, size=len(hidden))
    scrambled = replace(dataset, train=Labelled(dataset.train.images, labels))
    monkeypatch.setattr(simulation, "cached_dataset", lambda *_: scrambled)
    monkeypatch.setattr(simulation, "_shares", lambda *_: [(share, hidden[:0]) for share in shares])

    blind = run(*words)
    assert blind.model == honest.model
    assert blind.result.phases[-1].pseudo_label_accuracy < 0.2
    assert honest.result.phases[-1].pseudo_label_accuracy > 0.4


def test_a_round_may_accept_nothing(run):
    job = run("recipe=poster", "threshold.range=[1,1]", "recipe.learning_rate=1e-4")
    assert [(record["clients"], record["pseudo_label_ratio"]) for record in job.rounds[2:]] == [
        (5, 0)
    ] * 4
    assert job.result.phases[-1].pseudo_label_accuracy is None


@pytest.mark.parametrize(
    "words",
    [
        "protocol.mix=[1,0,0]",
        "protocol.mix=[0,1,0]",
        "protocol.mix=[0,1,1]",
        "protocol.clients=1",
        "protocol.labels=3",
        "rounds=[1,0,1]",
        "rounds=[1,1,0]",
        "rounds=[1,1,1]",
        "class_shares=[1,1,2]",
    ],
)
def test_odd_federations_finish(run, npz, words):
    job = run(*npz(), *words.split())
    assert sum(phase.rounds for phase in job.result.phases) == len(job.rounds) >= 2
    assert all(record["clients"] for record in job.rounds)


def test_clients_may_hold_one_image_each(run, npz):
    job = run(*npz(count=10), "threshold.range=[0,0]")
    assert max(record["clients"] for record in job.rounds) == 10


def test_a_share_of_each_type_is_sampled(run):
    job = run("protocol.clients=50", "participation=0.2", "recipe=poster", "threshold.range=[0,0]")
    assert [record["clients"] for record in job.rounds] == [5, 5, 10, 10, 10, 10]


def test_colour_images_of_any_size_are_learnt(run, npz):
    job = run(
        *npz(shape=(13, 40, 3), classes=2),
        "protocol.clients=3",
        "protocol.alpha=100",
        "rounds=[4,2,2]",
    )
    assert job.result.accuracy == 1


def test_a_class_without_labels_is_named(run, npz, capsys):
    run(*npz(train_labels=np.arange(120) % 2), "rounds=[1,0,0]")
    assert "label for class '2'" in capsys.readouterr().out.partition("round 1")[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("method=pl-fl protocol=one-labelled", "Type II clients, and there are none"),
        ("protocol.clients=2000", "Lower protocol.clients"),
        ("class_shares=[1,2]", "one for each class"),
        ("device=cuda:99", "needs a GPU"),
    ],
)
def test_a_job_that_cannot_start_leaves_no_folder(run, tmp_path, words, message):
    with pytest.raises(TwopflError, match=message):
        run(*words.split())
    assert not list(tmp_path.iterdir())


def test_running_out_of_gpu_memory_names_the_setting(run, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(handlers, "perform", exhausted)
    with pytest.raises(TwopflError, match=r"Lower workers.*recipe\.batch_size"):
        run()


def test_every_round_is_validated_on_the_same_images(run, monkeypatch):
    judged, update = [], TwoPhase.update

    def note(self, round, plan, totals):
        judged.append(totals["held_out"].sum())
        update(self, round, plan, totals)

    monkeypatch.setattr(TwoPhase, "update", note)
    run("participation=0.3", "rounds=[3,2,1]")
    assert judged[1] > 0
    assert judged[1:] == [judged[1]] * 5


def test_unlabelled_images_add_to_few_labels(run):
    words = ["protocol=scarce", "protocol.labels=40", "protocol.clients=4", "rounds=[4,4,2]"]
    words += ["recipe.min_steps=12", "recipe.max_steps=12", "threshold.range=[0.5,0.9]"]
    gains = [
        run(*words, f"seed={seed}").result.accuracy
        - run(*words, f"seed={seed}", "method=labels-only").result.accuracy
        for seed in range(3)
    ]
    assert np.mean(gains) > 0.02
