"""The bounds, the noise and the budget behind privacy.epsilon."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy.stats import kstest

from tests.folders import striped_sites, tiny_backbone
from tests.sites import JOB, MASKED, Federation, body_of, round_of
from twopfl_flwr.client import outlet, private
from twopfl_flwr.client.node import Node
from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.schema import Privacy
from twopfl_flwr.data import cache
from twopfl_flwr.data.images import Dataset, Images, Labelled
from twopfl_flwr.errors import DataChanged, TwopflError
from twopfl_flwr.evaluation import noisy
from twopfl_flwr.messages import Survey
from twopfl_flwr.privacy import accounting, releases
from twopfl_flwr.privacy.accounting import Ledger
from twopfl_flwr.privacy.policy import Refusal
from twopfl_flwr.privacy.releases import RELEASES
from twopfl_flwr.statistics import Statistic
from twopfl_flwr.strategy import deployed_clients

CLASSES, FEATURES = 3, 12
SHAPES = {
    "labels": (CLASSES,),
    "unlabelled": (),
    "sum": (FEATURES,),
    "gradient": (CLASSES, FEATURES),
    "outcomes": (2,),
    "hits": (CLASSES, 2),
}
PRIVATE = [*JOB, "model=pretrained", "privacy.epsilon=3"]


class Head:
    """Any linear head that a server might send."""

    def __init__(self, weights):
        self.weights, self.spec = weights, self
        self.classes, self.features = weights.shape

    def infer(self, images):
        features = torch.from_numpy(images.pixels()[:, 0, 0])
        return features @ self.weights.T, features


@given(
    st.integers(0, 2**32),
    st.sampled_from([0.01, 1, 1e6]),
    st.sampled_from([0, 1, 12]),
    st.booleans(),
)
def test_one_image_or_patient_moves_each_release_by_at_most_its_bound(seed, size, patients, is_nan):
    rng, count = np.random.default_rng(seed), 40
    features = size * rng.normal(size=(count, 1, 1, FEATURES))
    features[0, ..., 0] = np.nan if is_nan else 1e9
    links = rng.integers(1, 2**62, (count, 2))
    links[:, 1] = links[rng.integers(patients, size=count), 1] if patients else 0
    whole = Labelled(Images.of(features), rng.integers(-1, CLASSES, count), links=links)
    head = Head(torch.from_numpy(size * rng.normal(size=(CLASSES, FEATURES))))
    asked = {name: Statistic(shape=SHAPES[name], limit=1) for name in RELEASES}

    def sums(train):
        return private.measure(asked, Dataset(tuple("abc"), train, None, None), 0.4, head)

    before, ids = sums(whole), links[:, int(patients > 0)]
    for one in (ids[0], ids[-1]):
        after = sums(whole[np.flatnonzero(ids != one)])
        moved = {name: np.linalg.norm(before[name] - after[name]) for name in RELEASES}
        assert all(moved[name] <= RELEASES[name].bound + 1e-9 for name in RELEASES), moved
        assert len({RELEASES[name].part for name in moved if moved[name] > 1e-9}) <= 1

    # To change an image is to remove it and add another.
    changed = features.copy()
    changed[-1] *= -1e3
    after = sums(replace(whole, images=Images.of(changed)))
    for name, release in RELEASES.items():
        assert np.linalg.norm(before[name] - after[name]) <= 2 * release.bound + 1e-9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("epsilon", [1, 8])
def test_another_accountant_agrees_with_the_noise_of_a_whole_run(epsilon):
    settings = compose([*PRIVATE, f"privacy.epsilon={epsilon}"])
    for part in ("training", "scoring"):
        other = PRVAccountant()
        other.history = [
            (releases.spread(name, settings) / one.bound, 1, 6 if name == "gradient" else 1)
            for name, one in RELEASES.items()
            if one.part == part
        ]
        assert other.get_epsilon(1e-5, eps_error=0.02) == pytest.approx(epsilon, abs=0.05)


def test_noise_is_standard_normal_and_owes_nothing_to_a_seed():
    draws = []
    for _ in range(2):
        np.random.seed(0)
        torch.manual_seed(0)
        draws.append(releases.noise((50_000,)))
    assert kstest(draws[0], "norm").statistic < 0.015
    assert abs(np.corrcoef(draws)[0, 1]) < 0.03


def test_the_ledger_refuses_more_than_the_job_or_the_policy_allows(tmp_path):
    ledger, privacy = Ledger(tmp_path), Privacy(epsilon=3)
    budget = accounting.budget(privacy)
    for part in ("training", "scoring"):
        ledger.spend("first", part, budget, budget, 7)
    assert accounting.epsilon(ledger.costs()["first"], 1e-5) == pytest.approx(3)
    with pytest.raises(Refusal, match="more than its own"):
        ledger.spend("first", "training", budget / 100, budget, 7)
    with pytest.raises(DataChanged):
        ledger.spend("first", "training", 0, budget, 8)

    ledger.check("first", privacy, 3)
    ledger.check("second", privacy, 4.5)
    for asked in (privacy, Privacy(), Privacy(epsilon=2, delta=0.01)):
        with pytest.raises(Refusal, match="max_epsilon"):
            ledger.check("second", asked, 4)
    ledger.path.write_text("{")
    with pytest.raises(TwopflError, match="damaged"):
        ledger.check("second", privacy, 100)


@pytest.mark.parametrize(
    "word",
    ["model=compact", "model.tuned_blocks=1", "method=fixmatch", "compare=true", "patience=2"],
)
def test_what_has_no_bound_is_refused(word):
    with pytest.raises(TwopflError, match=r"privacy\.epsilon needs"):
        compose([*PRIVATE, word])


@pytest.fixture
def federation(tmp_path, monkeypatch):
    monkeypatch.setattr(deployed_clients, "_RETRY_SECONDS", 0.1)
    federation = Federation(tmp_path, lambda root: striped_sites(root, count=60))
    federation.job = [
        *tiny_backbone(cache.home()),
        "dataset.classes=[across,down,slanted]",
        "dataset.size=32",
        "privacy.epsilon=8",
    ]
    return federation


def spent(federation, name):
    (path,) = (federation.folder / name).rglob("spent.json")
    return Ledger(path.parent).costs()


def test_only_noisy_sums_leave_and_each_is_paid_for_first(federation, capsys):
    paid = []

    def watch(name, message, reply):
        if name == "north" and 0 < round_of(message) < 99:
            paid.append(sum(spent(federation, name).values()))
        return reply

    federation.intercept = watch
    job = federation.run(*federation.job)
    assert (len(paid), np.diff(paid).min() > 0) == (6, True)
    assert accounting.epsilon(paid[-1], 1e-5) == pytest.approx(job.result.privacy.epsilon)
    assert job.result.privacy.epsilon == 8
    assert "It turns off site adaptation" in " ".join(capsys.readouterr().out.split())

    profiles = set()
    for _, message, reply in federation.exchanged:
        assert set(reply.content) <= {"body", "statistics"}
        for name, values in reply.content.get("statistics", {}).items():
            assert name.removesuffix(" at") in RELEASES
            assert name.endswith(" at") or np.mod(values, 1).all()
        if message.metadata.message_type == "query":
            profiles.add(json.dumps(body_of(reply) | {"name": "", "lacks_backbone": None}))
    assert len(profiles) == 1  # Though one site has every label, and another none.

    federation.intercept = lambda name, message, reply: reply
    assert federation.run(*federation.job, out="again").model != job.model


def test_a_resumed_round_gets_the_same_answer_and_costs_nothing(federation):
    def stop(name, number, reply):
        if (name, number) == ("north", 2):
            raise KeyboardInterrupt
        return reply

    federation.tamper = stop
    with pytest.raises(KeyboardInterrupt):
        federation.run(*federation.job)
    federation.tamper = lambda name, number, reply: reply
    federation.run(*federation.job, "resume=true")
    first, second = (
        reply.content["statistics"]["gradient"]
        for name, message, reply in federation.exchanged
        if (name, round_of(message)) == ("north", 2)
    )
    assert first == second
    (cost,) = spent(federation, "north").values()
    assert accounting.epsilon(cost, 1e-5) == pytest.approx(8)


def test_a_policy_bounds_epsilon_over_all_jobs(federation):
    federation.set_policy("north", "max_epsilon = 10")
    words = [*federation.job, MASKED, "rounds=[2,0,0]", "quorum=3", "grace=0", "wait=0.1"]
    federation.run(*words)
    for out, change in (("second", []), ("plain", ["privacy.epsilon=null"])):
        with pytest.raises(TwopflError, match=r"north.*rule max_epsilon"):
            federation.run(*words, *change, out=out)
    assert len(spent(federation, "north")) == 1


def test_a_run_whose_scores_drown_in_noise_still_ends_with_its_model(federation, run):
    for folder in federation.data.glob("*/test"):
        shutil.rmtree(folder)
    words = [*federation.job, "privacy.epsilon=0.05", "rounds=[1,0,0]"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noisy, "is_measured", lambda *_: False)
        job = federation.run(*words, "report=true")
    assert (job.result.accuracy, job.result.missing) == (None, [])
    assert "privacy noise" in job.result.warnings[0]
    assert "not measured at any site" in (job.folder / "report.html").read_text()
    with pytest.raises(TwopflError, match="split for differential privacy"):
        run("dataset=sites", f"dataset.root={federation.data}", f"init={job.folder}")


def test_a_site_refuses_another_split_within_a_run(tmp_path):
    node = Node.from_config({"results": tmp_path}, deployed=True)

    def ask(subject, share):
        settings = compose([*PRIVATE, f"recipe.hold_out={share}"])
        question = Survey(settings=settings, run="run", subject=subject)
        return outlet.noised(question, node, 7, lambda: {"labels": np.zeros(3)})

    ask("counts", 0.1)
    with pytest.raises(DataChanged):
        ask("features", 0.5)
