"""The methods that come with the package, and a user's own."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Error
from torch.nn import functional as F

from benchmarks.federation import TWOPFL, hosts
from tests.conftest import BRIEF, Finished
from tests.sites import JOB, Federation
from tests.test_strategy import METHOD_TEXT
from twopfl_flwr import messages, methods
from twopfl_flwr.client.memory import Memory
from twopfl_flwr.config.compose import compose
from twopfl_flwr.console import show_log
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.methods import Plan, Statistic, Supervised, Update
from twopfl_flwr.methods.parts.thresholds import BINS
from twopfl_flwr.strategy.schedule import EarlyStopping, Schedule

RIVALS = {"fixmatch": "threshold", "sage": "threshold", "cbafed": "base", "rscfed": "temperature"}


def method(*words, labels=(50, 50), unlabelled=1000):
    federation = messages.Federation(labels_by_class=labels, unlabelled=unlabelled)
    return methods.create(compose(words), federation, {})


def rounds_of(method):
    schedule = Schedule(method.settings, EarlyStopping())
    return [schedule.round(number + 1) for number in range(len(schedule))]


def test_true_labels_get_their_share_of_the_weight_and_never_less_than_one_each():
    weight = method("recipe.label_share=0.3", unlabelled=50_000).supervised_weight
    assert 100 * weight / (100 * weight + 50_000) == pytest.approx(0.3)
    assert method(unlabelled=5).supervised_weight == 1


@pytest.mark.parametrize(("weighting", "share"), [("classes", 1 / 3), ("images", 1 / 101)])
def test_the_only_holder_of_a_class_weighs_as_much_as_a_class(weighting, share):
    supervised = method(f"recipe.weighting={weighting}", labels=[5000, 5000, 100])
    large, small = (
        supervised.weight_of(SimpleNamespace(labels_by_class=own, labels=range(sum(own))), 0)
        for own in ([5000, 5000, 0], [0, 0, 100])
    )
    assert small / (large + small) == pytest.approx(share, rel=0.01)


@pytest.mark.parametrize(
    ("rounds", "labels", "expected"),
    [("[2,3,2]", 2500, "0001010"), ("[2,3,2]", 50, "0011111"), ("[2,1,0]", 2500, "001")],
)
def test_plentiful_labels_get_every_other_round_and_the_last(rounds, labels, expected):
    ours = method(f"rounds={rounds}", labels=[labels] * 2)
    assert "".join(str(int(ours.plan(one).unlabelled)) for one in rounds_of(ours)) == expected


def phis(changes, *words):
    """Play a job in which every test on the held-out labels finds these `changes`."""
    ours, used = method("rounds=[2,8,1]", "threshold.schedule=fixed", *words), []
    for one in rounds_of(ours):
        plan = ours.plan(one)
        used.append(plan.thresholds and plan.thresholds[0])
        totals = {"changes": np.array(changes), "confidence": np.zeros((2, BINS))}
        ours.update(one, plan, totals if plan.thresholds and one.hold_out else {})
    return used[2:]


def test_harm_first_raises_phi_and_then_stops_pseudo_labels(capsys):
    show_log()
    assert phis([6, 2, 92], "threshold.value=0.7") == [0.7] * 9
    assert not capsys.readouterr().out
    assert phis([30, 2, 68], "threshold.value=0.7") == [0.7, 0.7, 0.9, 0.9, *[None] * 5]
    assert "Going on with true labels only" in capsys.readouterr().out
    assert phis([30, 2, 68], "threshold.value=0.95")[2] == 0.95


class Misleading(methods.TwoPhase):
    """Pseudo-labels every image as the next class."""

    def predict(self, client):
        return super().predict(client).roll(1, 1)


def test_a_run_backs_off_from_wrong_pseudo_labels_and_recovers(run, monkeypatch):
    monkeypatch.setattr(methods, "TwoPhase", Misleading)
    words = ["protocol.clients=4", "protocol.mix=[1,0,3]", "protocol.alpha=9", "rounds=[3,6,2]"]
    job = run(*words, "recipe.label_share=0", "recipe.min_steps=15", "recipe.max_steps=15")
    assert min(record["accuracy"] for record in job.rounds[3:]) < 0.6 < 0.9 < job.result.accuracy
    assert job.rounds[-1]["threshold"] is None


@pytest.mark.parametrize("name", RIVALS)
def test_a_rival_learns_from_every_type_of_client_whatever_the_workers(run, name):
    words = [f"method={name}", f"+method.arguments.{RIVALS[name]}=0.3", "protocol.clients=4"]
    words += ["protocol.alpha=9", "recipe.min_steps=10", "recipe.max_steps=10"]
    job = run(*words, "workers=1")
    assert job.result.accuracy > 0.8
    assert [record["clients"] for record in job.rounds] == [2, 2, 4, 4, 4, 4]
    assert [phase.rounds for phase in job.result.phases] == [2, 4]
    assert run(*words, "workers=3").model == job.model


def test_fixmatch_averages_over_rejected_images_too():
    logits = torch.tensor([[2.0, 0], [0, 5]])
    loss = method("method=fixmatch").unlabelled_loss(
        {"student": logits}, {"labels": torch.tensor([1, -1])}
    )
    assert loss == pytest.approx(-logits[0].log_softmax(0)[1] / 2)


def test_sage_leans_on_the_global_label_as_the_confidences_differ():
    sage = method("method=sage", "+method.arguments.threshold=0.8")
    local = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.6, 0.4]])
    strong = torch.zeros(3, 2, requires_grad=True)
    batch = {"global": torch.tensor([[0.15, 0.85], [0.1, 0.9], [0.3, 0.7]])}
    sage.unlabelled_loss({"weak": local.log(), "student": strong}, batch).backward()
    # The gradient of each image's loss is its probabilities less its target.
    expected = [[0.5 - 0.5, 0], [0.5 - 0, -0.5], [0, 0]]
    assert (3 * strong.grad).numpy() == pytest.approx(np.array(expected), abs=1e-4)


def test_cbafed_asks_more_confidence_of_a_class_that_had_more_labels():
    words = ["method=cbafed", "+method.arguments.base=0.84"]
    cbafed = method(*words, labels=[300, 0, *[50] * 8])
    last = rounds_of(cbafed)[-1]
    cbafed.update(last, cbafed.plan(last), {"accepted": np.array([0.0, 20, *[35] * 8])})
    spread = np.std([0.3, 0.02, *[0.085] * 8], ddof=1)
    assert cbafed.plan(last).thresholds[:3] == pytest.approx([0.95, 0.86 - spread, 0.925 - spread])


def test_rscfed_discounts_a_client_by_its_distance_over_its_size():
    rscfed = method("method=rscfed", "+method.arguments.beta=100")
    client = SimpleNamespace(labelled=0, unlabelled=100)
    updates = [Update(client, np.float32([value]), 1) for value in (0, 0, 3)]
    far = math.exp(-2) / (2 * math.exp(-1) + math.exp(-2))
    assert rscfed.aggregate(rounds_of(rscfed)[-1], updates) == pytest.approx([3 * far])


def test_a_round_that_is_sent_again_starts_from_the_same_memory(tmp_path):
    for number in (1, 2, 4, 4):
        memory = Memory(tmp_path, number)
        memory.save({"seen": np.append(memory.load().get("seen", []), number)[::-1]})
    assert Memory(tmp_path, 5).load()["seen"].tolist() == [4, 1, 2]
    assert len(list(tmp_path.iterdir())) == 2
    Memory(tmp_path, 5).save({})
    assert Memory(tmp_path, 6).load() == {}


class Proximal(Supervised):
    """Its own loss, signed statistics, memory at the site, and a phase a round."""

    def plan(self, round):
        return Plan(phase=f"Step {round.number}")

    def statistics(self, round, plan, client):
        return {"visits": Statistic(limit=9, signed=True)}

    def update(self, round, plan, totals):
        assert totals["visits"] == -2 * round.number

    def train(self, client):
        def loss(model, batch):
            own, start = client.network.parameters[0], client.teacher.parameters[0].detach()
            return (
                F.cross_entropy(model(batch["images"]), batch["targets"])
                + (own - start).square().sum()
            )

        client.fit(self.batches(client, client.labels, 5, 7), 5, len(client.labels), loss)
        client.memory["visits"] = client.memory.get("visits", np.array(0)) - 1
        return {"visits": client.memory["visits"]}


def test_a_users_method_gives_one_model_in_a_deployment_and_a_simulation(run, tmp_path):
    words = ["method=custom", "method.target=tests.test_methods.Proximal", "rounds=[5,0,0]"]
    federation = Federation(tmp_path)
    job = federation.run(*words)
    assert [phase.name for phase in job.result.phases] == [f"Step {n}" for n in range(1, 6)]
    assert job.model == run(*JOB, *words, "engine=local", f"dataset.root={federation.data}").model
    assert not list(tmp_path.glob("*/.memory/**/*.safetensors"))


@pytest.mark.parametrize(
    ("hook", "mistake", "message"),
    [
        ("train", lambda _, client: {"pixels": client.images.pixels()}, "pixels was not declared"),
        ("train", lambda _, client: None, "must call `fit`"),
        ("train", lambda _, client: client.fit([], 3, 1), "one batch for each of its 3 steps"),
        ("weight_limit", lambda _, client: 1, "limit of 1.*`weight_limit`"),
        ("plan", lambda _, round: None, "must return a Plan"),
        ("plan", lambda _, round: Plan(phase="a", thresholds=[0.5]), "10 thresholds"),
        ("statistics", lambda *_: {"test": Statistic(limit=1)}, "'test' is taken"),
        ("aggregate", lambda _, round, updates: next(updates).weights[1:], "finite weights"),
        ("update", lambda self, *_: setattr(self.state, "class_bias", np.ones(3)), "plain lists"),
    ],
)
def test_a_mistake_in_a_method_is_named(run, monkeypatch, hook, mistake, message):
    monkeypatch.setattr(Supervised, hook, mistake)
    with pytest.raises(TwopflError, match=message):
        run("method=custom", "method.target=twopfl_flwr.methods.Supervised", "protocol.clients=2")


def test_outputs_are_the_global_models_even_after_training(run, monkeypatch):
    def train(self, client):
        before = client.outputs[0]
        del client.outputs
        self.fit(client)
        assert torch.equal(client.outputs[0], before)
        sizes.add(len(before) > 0)

    words = "method=custom", "method.target=twopfl_flwr.methods.Supervised", "rounds=[2,0,0]"
    plain, sizes = run(*words), set()
    monkeypatch.setattr(Supervised, "train", train)
    assert (run(*words).model, sizes) == (plain.model, {False, True})


class Smoothing(Supervised):
    def aggregate(self, round, updates):
        median = np.median(np.stack([update.weights for update in updates]), 0)
        mean = self.memory.setdefault("mean", median)
        mean += (median - mean) / 2
        return mean


@pytest.mark.parametrize("failing", [{"north"}, {"north", "south"}])
def test_a_round_that_is_sent_again_leaves_no_trace_in_the_servers_memory(run, tmp_path, failing):
    def tamper(name, number, reply):
        return failing.remove(name) or Error(5) if number == 2 and name in failing else reply

    words = ["method=custom", "method.target=tests.test_methods.Smoothing", "rounds=[3,0,0]"]
    federation = Federation(tmp_path)
    federation.tamper = tamper
    job = federation.run(*words, "quorum=3")
    assert not failing
    assert job.model == run(*JOB, *words, "engine=local", f"dataset.root={federation.data}").model


def test_the_documented_method_runs_in_a_sweep_and_under_flowers_engine(tmp_path):
    assert len(METHOD_TEXT.splitlines()) <= 40
    (tmp_path / "curriculum.py").write_text(METHOD_TEXT)
    words = [*BRIEF, "protocol.clients=3", "method=custom", "method.target=curriculum.Curriculum"]
    with hosts(tmp_path) as here:
        sweep = "+method.arguments.threshold=0.1,0.3", "report=true", "out=sweep"
        swept = here.run(TWOPFL, "run", "-m", *words, *sweep)
        assert swept.returncode == 0, swept.stdout
        ray = "+method.arguments.threshold=0.1", "engine=simulation", "out=ray"
        simulated = here.run(TWOPFL, "run", *words, *ray)
        assert simulated.returncode == 0, simulated.stdout
    low, high = map(Finished, sorted(tmp_path.glob("sweep/*threshold*")))
    assert low.model == Finished(tmp_path / "ray").model != high.model
    assert low.result.phases[-1].pseudo_label_ratio > 0.5
    assert len(set(low.rounds[-1]["class_thresholds"])) > 1
    assert "curriculum.Curriculum" in (tmp_path / "sweep/report.html").read_text()
