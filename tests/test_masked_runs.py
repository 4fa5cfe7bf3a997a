"""Whole runs under secure aggregation, and under the rules of a site's policy."""

import re

import numpy as np
import pytest
from flwr.app import Error

from tests.folders import four_sites
from tests.sites import JOB, MASKED, Federation, body_of, round_of
from twopfl_flwr.api import Model
from twopfl_flwr.client import handlers
from twopfl_flwr.client.node import Node
from twopfl_flwr.config.compose import compose
from twopfl_flwr.deploy import preview
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import ASSESS, DELIVER, MOST_IMAGES, UNMASK, Failure, from_record
from twopfl_flwr.strategy import deployed_clients

SHORT = [MASKED, "rounds=[1,1,1]"]


@pytest.fixture
def federation(tmp_path, monkeypatch):
    monkeypatch.setattr(deployed_clients, "_RETRY_SECONDS", 0.1)
    return Federation(tmp_path, four_sites)


def test_masks_are_the_default_in_a_deployment_alone():
    assert compose(JOB[:-1]).masks
    assert not compose([]).masks


def test_the_server_receives_no_update_and_no_training_count(federation, run):
    job = federation.run(*SHORT)
    simulated = run(*JOB, "rounds=[1,1,1]", "engine=local", f"dataset.root={federation.data}")
    assert job.model == simulated.model
    assert job.result.labels_by_class == simulated.result.labels_by_class
    assert job.result.privacy.secure_aggregation
    assert not job.result.privacy.rounds_with_few_contributors

    vectors, in_clear, bodies = [], set(), set()
    for _, message, reply in federation.exchanged:
        kind, content = message.metadata.message_type, reply.content
        assert set(content) <= {"body", "statistics", "masked", "trained"}
        assert not content.get("trained")
        if "masked" in content:
            vectors.append(from_record(content["masked"]))
        if kind != ASSESS:  # Scores by site, which the policy allows.
            in_clear |= set(content.get("statistics", ()))
        if kind == "query":
            profile = body_of(reply)
            numbers = [n for n in profile.values() if type(n) is int] + profile["labels_by_class"]
            named = {profile[key] for key in ("channels", "fingerprint", "frozen")}
            assert set(numbers) - named <= {0, MOST_IMAGES}
        elif "body" in content:
            bodies |= set(body_of(reply))
    assert in_clear <= {"likeness", "likeness at"}
    keys = {"name", "channel_key", "mask_key", "certificate", "signature", "sealed", "shares"}
    assert bodies == {*keys, "gives", "insists", "unmasked_for"}
    # In the clear, every value would have 20 leading bits that are alike.
    assert len(vectors) > 20
    assert all(np.mean(np.abs(v.view(np.int64)) < 2**44) < 0.01 for v in vectors)
    assert len({vector.tobytes() for vector in vectors}) == len(vectors)


def test_a_preview_names_all_that_is_asked_and_whether_it_is_masked(federation):
    federation.run(*SHORT, "compare=true")
    config = {"name": "south", "data": federation.data / "south", "device": "cpu"}
    settings = compose([*JOB, *SHORT, "compare=true"])
    text = "\n".join(preview.describe(settings, Node.from_config(config, deployed=True)))
    questions = [body_of(message) for name, message, _ in federation.exchanged if name == "south"]
    asked = {name for question in questions for name in question.get("statistics", ())}
    assert asked == set(re.findall(r"(?m)^  (\w+): .* numbers?, ", text))
    assert "weights: the part of the model that trains, masked" in text
    assert re.search("confusion: .*, as this site's own", text)


def test_a_site_that_dies_in_a_round_is_left_out_of_it(federation):
    def dying(name, number, reply):
        if (name, number) == ("west", 2):
            federation.offline.add(name)
            return Error(5)
        return reply

    federation.tamper = dying
    masked = federation.run(*SHORT, "grace=0")
    assert [record["missing"] for record in masked.rounds] == [[], ["west"], ["west"]]
    assert [record["clients"] for record in masked.rounds] == [4, 3, 3]
    assert masked.result.accuracy > 0.6


def test_a_site_withholds_its_own_nan(federation, monkeypatch, capsys):
    perform = handlers.perform

    def diverging(task, site, look, client):
        values = perform(task, site, look, client)
        if (site.name, task.round.number) == ("west", 2):
            client.network.flat.detach()[7] = np.nan
        return values

    monkeypatch.setattr(handlers, "perform", diverging)
    job = federation.run(*SHORT)
    assert job.rounds[1]["missing"] == ["west"]
    assert [r.error.code for r in federation.replies if r.has_error()] == [Failure.DIVERGED]
    assert "west is missing: its update was dropped, as it found NaN" in capsys.readouterr().out


def test_a_resumed_round_is_not_summed_over_fewer_sites(federation, capsys):
    def stopping(name, message, reply):
        steps = [body_of(m).get("step", "") for _, m, _ in federation.exchanged]
        if message.metadata.message_type == UNMASK and "2pfl round 2" in steps:
            raise KeyboardInterrupt  # The server may already have seen the sum.
        return reply

    federation.intercept = stopping
    with pytest.raises(KeyboardInterrupt):
        federation.run(*SHORT)
    federation.intercept, federation.offline = lambda name, message, reply: reply, {"west"}
    federation.exchanged.clear()
    job = federation.run(*SHORT, "resume=true", "grace=0")
    assert "Round 2 is skipped" in capsys.readouterr().out
    assert [record["clients"] for record in job.rounds] == [4, 0, 3]
    assert not any(round_of(m) == 2 and "masked" in r.content for _, m, r in federation.exchanged)


def test_rounds_of_two_are_named_and_a_policy_refuses_them(tmp_path, capsys):
    federation = Federation(tmp_path)
    job = federation.run(*SHORT)
    assert job.result.privacy.rounds_with_few_contributors == [1]
    assert "Masks hid little in round 1" in capsys.readouterr().out
    assert "Masks hid little in round 1" in (job.folder / "model-card.md").read_text()

    federation.set_policy("north", "require_secure_aggregation = true")
    for words, out in ((SHORT, "two"), ([], "unmasked")):
        federation.exchanged.clear()
        with pytest.raises(TwopflError, match=r"north.*rule require_secure_aggregation"):
            federation.run(*words, "quorum=3", "grace=0", "wait=0.1", out=out)
        assert not any(n == "north" and round_of(m) for n, m, _ in federation.exchanged)


def test_scores_leave_only_as_the_policy_allows(federation):
    federation.set_policy("north", "share_scores = false")
    federation.set_policy("west", "min_images = 3")
    result = federation.run(*SHORT).result
    assert result.measured_at == ["east", "south"]
    assert [note for note in result.privacy.notes if "withheld" in note] == [
        "Scores are withheld by rule min_images at west.",
        "Scores are withheld by rule share_scores at north.",
    ]
    for name, _, reply in federation.exchanged:
        assert name not in ("north", "west") or not reply.content.get("statistics")


def test_a_site_with_too_few_images_of_a_class_refuses(federation, capsys):
    federation.set_policy("east", "min_images = 10")
    with pytest.raises(TwopflError, match=r"east \(it refuses by rule min_images"):
        federation.run(*SHORT, "quorum=4", "grace=0", "wait=0.1")
    assert "Its images with dark would give a count of" in capsys.readouterr().out


@pytest.mark.parametrize("word", ["method=rscfed", "recipe=poster"])
def test_a_method_that_needs_single_updates_is_refused(run, word):
    with pytest.raises(TwopflError, match="needs single updates"):
        run(MASKED, word)


def test_a_simulation_of_many_clients_gives_the_plain_model(run):
    words = ["protocol.clients=20", "rounds=[1,1,0]", "recipe.min_steps=1", "recipe.max_steps=1"]
    assert run(MASKED, *words).model == run(*words).model


@pytest.mark.parametrize("kind", [ASSESS, DELIVER])
def test_resuming_without_a_site_never_strips_the_models_calibration(federation, kind):
    def stopping(name, message, reply):
        if message.metadata.message_type == kind:
            raise KeyboardInterrupt
        return reply

    federation.intercept = stopping
    with pytest.raises(KeyboardInterrupt):
        federation.run(*SHORT)
    before = (federation.folder / "run/model.safetensors").read_bytes()
    federation.intercept, federation.offline = lambda name, message, reply: reply, {"west"}
    if kind == ASSESS:
        with pytest.raises(TwopflError, match="calibrate the model without west"):
            federation.run(*SHORT, "resume=true", "grace=0")
    else:
        assert b"familiarity." in before
        assert federation.run(*SHORT, "resume=true", "grace=0").model == before


def test_the_coordinator_learns_which_rule_leaves_nothing_to_score_on(federation):
    for name in federation.names:
        federation.set_policy(name, "share_scores = false")
    with pytest.raises(TwopflError, match="east by rule share_scores"):
        federation.run(*SHORT)


def test_a_sites_copy_knows_the_folder_that_it_was_trained_on(federation):
    federation.run(*SHORT)
    (copy,) = federation.folder.glob("north/*/model.safetensors")
    assert "trained on these" in Model.load(copy).evaluate(federation.data / "north").warnings[0]
