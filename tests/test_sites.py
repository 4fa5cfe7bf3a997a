"""Deployed sites that fail, lie or come late. Nothing is masked, so each reply can be read."""

import json
import threading
import time

import numpy as np
import pytest
from flwr.app import Error

from tests.folders import class_folders, picture, save, three_sites
from tests.sites import JOB, Federation
from tests.test_scales import deepen
from twopfl_flwr import client_app
from twopfl_flwr.api import Model
from twopfl_flwr.client import handlers
from twopfl_flwr.config.compose import compose
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.messages import (
    ASSESS,
    DELIVER,
    SURVEY,
    Delivery,
    Failure,
    OtherClasses,
    Profile,
    from_record,
    to_record,
    weights_in,
)
from twopfl_flwr.strategy import deployed_clients


@pytest.fixture
def federation(tmp_path, monkeypatch):
    monkeypatch.setattr(deployed_clients, "_RETRY_SECONDS", 0.1)
    return Federation(tmp_path)


def leaves(value):
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    else:
        yield value


def test_only_weights_and_counts_leave_a_site(federation):
    job, sizes = federation.run(), set()
    assert len(federation.replies) > 20
    for reply in federation.replies:
        if not (content := reply.content):
            continue  # It has kept the final model.
        if reply.metadata.message_type == SURVEY:
            assert list(content) == ["statistics"]
            sums = {"class_counts", "class_sums", "squares_within_classes", "degrees_of_freedom"}
            sums.add("likeness")
            assert {name.removesuffix(" at") for name in content["statistics"]} <= sums
            continue
        if reply.metadata.message_type == "query":
            assert (list(content), list(content["body"])) == (["body"], ["json"])
            Profile.unpack(content)
            body = json.loads(content["body"]["json"])
            assert body.pop("name") in federation.names
        else:
            assert set(content) <= {"statistics", "weights"}
            # These are sums whose size does not depend on the number of images.
            sums = ("weight", "losses", "feature_", "reach", "roc", "by_class", "rank_spread")
            body = {n: part for n, part in content["statistics"].items() if not n.startswith(sums)}
            assert "seconds" not in body
        assert all(leaf is None or leaf == int(leaf) for leaf in leaves(body))
        assert not any(isinstance(leaf, str) for leaf in leaves(body))
        # Sites hold 45 images or more, so no list this short has a value for each.
        assert all(len(part) < 45 for part in body.values() if isinstance(part, list))
        if "weights" in content:
            assert list(content["weights"]) == ["flat"]
            sizes.add(weights_in(content).shape)
    assert len(sizes) == 1
    assert job.result.scored_on == "sites"


def test_no_text_of_a_failure_leaves_a_site(federation, monkeypatch, capsys):
    (federation.data / "east/Jane Roe.png").write_bytes(b"broken")
    save(federation.data / "north/John Doe/1.png", picture("dark"))
    describe = handlers.describe

    def crash(content, node):
        if node.name == "south":
            raise RuntimeError("Mary Major")
        return describe(content, node)

    monkeypatch.setattr(handlers, "describe", crash)
    with pytest.raises(TwopflError, match="north has 1") as refusal:
        federation.run()
    errors = {(r.error.code, r.error.reason) for r in federation.replies if r.has_error()}
    assert errors == {(Failure.DATA, None), (Failure.UNEXPECTED, None)}
    assert {
        OtherClasses.unpack(r.content).count for r in federation.replies if r.has_content()
    } == {1}
    assert "Doe" not in str(refusal.value)
    own_logs = capsys.readouterr().out
    assert all(name in own_logs for name in ("Jane Roe", "John Doe", "Mary Major"))


def weights(change):
    def tamper(content):
        content["weights"] = to_record(change(weights_in(content).copy()))

    return tamper


def counts(name, values, positions=(0,)):
    return lambda content: content["statistics"].update({name: values, f"{name} at": [*positions]})


TAMPERINGS = {
    "nan": weights(lambda flat: np.where(np.arange(len(flat)) == 7, np.float32("nan"), flat)),
    "infinity": weights(lambda flat: flat + np.float32("inf")),
    "huge": weights(lambda flat: flat + np.float32(1e30)),
    "negative variance": weights(lambda flat: -flat),
    "short": weights(lambda flat: flat[1:]),
    "integers": weights(lambda flat: flat.astype(int)),
    "no weights": lambda content: content.pop("weights"),
    "no statistics": lambda content: content.pop("statistics"),
    "too heavy": counts("weight", [1e6]),
    "no weight": counts("weight", [0]),
    "negative": counts("pseudo_labels", [-1]),
    "too many right": counts("held_out", [999], [1]),
    "too few scored": counts("held_out", [0.5]),
    "not a number": counts("confidence", [float("nan")]),
    "out of bounds": counts("confidence", [1], [10**6]),
    "not declared": counts("contests", [1]),
}


@pytest.fixture(scope="module")
def without_south(tmp_path_factory):
    federation = Federation(tmp_path_factory.mktemp("reference"))
    federation.tamper = lambda name, number, reply: (
        Error(5) if (name, number) == ("south", 2) else reply
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWOPFL_CACHE", str(federation.folder / "cache"))
        return federation.run("rounds=[1,1,0]").model


@pytest.mark.parametrize("kind", TAMPERINGS)
def test_an_unsound_update_counts_as_none(federation, without_south, capsys, kind):
    def tamper(name, number, reply):
        if (name, number) == ("south", 2):
            TAMPERINGS[kind](reply.content)
        return reply

    federation.tamper = tamper
    job = federation.run("rounds=[1,1,0]")
    assert job.model == without_south
    assert job.rounds[1]["missing"] == ["south"]
    assert "south is missing: its update was dropped" in capsys.readouterr().out


def test_a_slow_site_costs_one_wait_and_then_rejoins(federation):
    released, reached = threading.Event(), set()

    def tamper(name, number, reply):
        reached.add(number)
        if name == "south" and 2 in reached:
            released.wait(60)
        if number == 4:
            released.set()
        if number > 3:
            time.sleep(0.3)
        return reply

    federation.tamper = tamper
    job = federation.run("timeout=3", "rounds=[6,1,0]")
    missing = [record["missing"] for record in job.rounds]
    assert missing[:4] == [[], ["south"], ["south"], ["south"]]
    assert missing[-1] == []
    assert job.rounds[2]["seconds"] < 3 <= job.rounds[1]["seconds"]


def test_a_late_site_joins(federation):
    def tamper(name, number, reply):
        if number >= 2:
            federation.offline.clear()
            time.sleep(0.3)
        return reply

    federation.offline, federation.tamper = {"east"}, tamper
    job = federation.run("grace=0")
    assert (job.rounds[0]["missing"], job.rounds[-1]["clients"]) == (["east"], 3)


def test_a_round_without_a_quorum_is_sent_again(federation, tmp_path, run):
    failures = iter([True, True])

    def tamper(name, number, reply):
        # North is the largest, so is read first, and is back on the roll before east answers.
        time.sleep(1.5 * ((name, number) == ("east", 4)))
        return Error(5) if (name, number) == ("north", 4) and next(failures, False) else reply

    federation.tamper = tamper
    job = federation.run("quorum=3")
    assert next(failures, None) is None
    assert job.model == run(*JOB, "engine=local", f"dataset.root={federation.data}").model


def test_a_round_that_keeps_diverging_says_so(federation):
    def tamper(name, number, reply):
        if number:
            TAMPERINGS["nan"](reply.content)
        return reply

    federation.tamper = tamper
    with pytest.raises(TwopflError, match=r"Round 1 failed 5 times.*recipe\.learning_rate"):
        federation.run()


def test_a_run_that_loses_its_labels_stops_and_resumes(federation, run):
    def tamper(name, number, reply):
        if number == 3:
            federation.offline = {"north", "south"}
        return reply

    federation.tamper = tamper
    with pytest.raises(TwopflError, match=r"no site with labels is here. Missing: north .*, south"):
        federation.run("quorum=1", "wait=0.5")
    federation.offline, federation.tamper = set(), lambda name, number, reply: reply
    job = federation.run("resume=true")
    assert job.model == run(*JOB, "engine=local", f"dataset.root={federation.data}").model


def test_the_server_scores_on_a_test_set_if_it_has_one(federation, tmp_path):
    test = class_folders(tmp_path / "test", 5, classes=("light", "mid"), seed=900)
    result = federation.run(f"dataset.test={test}").result
    assert (result.scored_on, np.sum(result.confusion, 1).tolist()) == ("test set", [0, 5, 5])
    assert [site.scored_on for site in result.sites] == [0, 6, 2]


def test_the_server_cannot_choose_a_path_on_a_site(federation, tmp_path, monkeypatch):
    elsewhere = three_sites(tmp_path / "elsewhere")
    class_folders(elsewhere / "north", count=33)
    job = federation.run(f"dataset.root={elsewhere}", "rounds=[1,0,0]")
    assert job.result.sites[1].labels_by_class == [20, 20, 20]
    for name in ("../up", "/tmp/x", ".hidden", "a\n"):
        with pytest.raises(ValueError, match="run"):
            Delivery(settings=compose([]), run=name, decision=Decision(), card="")


def test_a_node_without_data_of_its_own_serves_nothing(run, monkeypatch, capsys):
    monkeypatch.setattr(client_app, "is_deployed", lambda context: True)
    monkeypatch.setattr("twopfl_flwr.client.node.is_deployed", lambda context: True)
    with pytest.raises(TwopflError, match="A deployed site failed"):
        run()
    assert "no name or no data" in capsys.readouterr().out


def test_a_site_whose_data_changes_is_not_scored_on_other_images(federation, capsys):
    def tamper(name, number, reply):
        if (name, number) == ("south", 2):
            (federation.data / "south/patient 50.png").unlink()
        return reply

    federation.tamper = tamper
    job = federation.run("grace=1")
    assert [record["missing"] for record in job.rounds] == [[], [], *[["south"]] * 4]
    assert (job.result.missing, job.result.sites[2].accuracy) == (["south"], None)
    log = capsys.readouterr().out
    assert "south is missing: its data has changed" in log
    assert "The scores leave out south" in log

    # A finished run only delivers its model, with or without the sites that scored it.
    before, rounds, federation.offline = job.result, job.rounds, {"east", "north"}
    job = federation.run("resume=true", "grace=1")
    assert (job.result, job.rounds) == (before.but(missing=[]), rounds)
    assert next(federation.folder.glob("south/*/model.safetensors")).read_bytes() == job.model


def test_traffic_counts_every_transfer_of_weights(federation):
    job = federation.run("participation=0.1")
    answers = [r for r in federation.replies if r.metadata.message_type not in ("query", SURVEY)]
    updates = [from_record(r.content["weights"]).nbytes for r in answers if "weights" in r.content]
    total = sum(record["bytes"] for record in job.rounds) + job.result.closing_bytes
    closing = [r for r in answers if r.metadata.message_type in (ASSESS, DELIVER)]  # In float32.
    assert total == updates[0] * (len(answers) + len(closing) + len(updates))
    assert updates[0] == 2 * len(
        weights_in(next(r for r in answers if "weights" in r.content).content)
    )
    assert job.rounds[1]["bytes"] == 4 * updates[0]


def test_deep_images_give_the_model_of_a_simulation(federation, run):
    deepen(federation.data, 16)
    for path in sorted(federation.data.glob("east/*.png"))[::3]:
        save(path, picture("light", len(path.name)).astype("u2") * 30)
    job = federation.run()
    assert job.model == run(*JOB, "engine=local", f"dataset.root={federation.data}").model
    assert Model.load(job.folder).scales.shared == (0, 8191)
    assert next(federation.folder.glob("north/*/model.safetensors")).read_bytes() == job.model
