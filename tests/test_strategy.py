import threading
import weakref

import numpy as np
import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from hypothesis import given
from hypothesis import strategies as st
from twopfl_flwr.strategy.anchors import estimate_shares, next_anchors
from twopfl_flwr.strategy.averaging import Average, label_worth
from twopfl_flwr.strategy.bias import corrected
from twopfl_flwr.strategy.census import Census
from twopfl_flwr.strategy.plan import plan_rounds
from twopfl_flwr.strategy.steering import Course, Steering
from twopfl_flwr.strategy.tally import Tally
from twopfl_flwr.strategy.thresholds import Evidence, Thresholds

from twopfl_flwr.config.compose import compose
from twopfl_flwr.console import show_log
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.messages import Profile
from twopfl_flwr.strategy.exchange import exchange


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["I", "II", "III"]), st.floats(-9, 9, width=32), st.integers(1, 999)
        ),
        min_size=1,
    )
)
def test_groups_weigh_the_same_and_their_members_by_mass(updates):
    average, means = Average(), []
    for group, value, mass in updates:
        average.add(group, np.float32([value]), mass)
    for group in {update[0] for update in updates}:
        values, masses = zip(*[update[1:] for update in updates if update[0] == group], strict=True)
        means.append(np.average(values, weights=masses))
    assert average.result()[0] == pytest.approx(np.mean(means), abs=1e-5)


def test_an_average_of_nothing_is_nothing():
    assert Average().result() is None


def test_a_handful_of_pseudo_labels_has_little_say():
    true_mass = 100 * label_worth(0.3, 100, 50_000)
    assert true_mass / (true_mass + 50_000) == pytest.approx(0.3)
    assert 5 / (true_mass + 5) < 0.001
    assert label_worth(0.3, 50_000, 100) == 1


@pytest.mark.parametrize("recipe", ["tuned", "poster"])
def test_baselines_share_the_rounds_and_rates_of_2pfl(recipe):
    ours, baseline = (
        plan_rounds(compose([f"recipe={recipe}", f"method={method}"]), 5000)
        for method in ("2pfl", "labels-only")
    )
    assert [turn.learning_rates for turn in ours] == [turn.learning_rates for turn in baseline]
    assert max(np.mean(turn.learning_rates) for turn in ours[17:]) < np.mean(
        ours[16].learning_rates
    )


def test_the_local_grid_keeps_flowers_contract():
    app = ClientApp()
    app.query()(lambda message, context: Message(RecordDict(), reply_to=message))
    grid = LocalGrid(app, nodes=3, workers=2)
    sent = [Message(RecordDict(), node, "query") for node in grid.get_node_ids()]
    replies = grid.send_and_receive(sent)
    grid.close()
    assert [
        (reply.metadata.reply_to_message_id, reply.metadata.src_node_id) for reply in replies
    ] == [(message.metadata.message_id, message.metadata.dst_node_id) for message in sent]
    assert len({message.metadata.message_id for message in sent}) == 3


def test_plentiful_labels_get_every_other_round_and_the_last():
    settings = compose(["rounds=[2,3,2]"])
    assert [turn.pseudo_label for turn in plan_rounds(settings, 5000)] == [0, 0, 0, 1, 0, 1, 0]
    assert [turn.pseudo_label for turn in plan_rounds(settings, 100)] == [0, 0, 1, 1, 1, 1, 1]
    assert plan_rounds(compose(["rounds=[2,1,0]"]), 5000)[-1].pseudo_label
    assert [turn.hold_out for turn in plan_rounds(settings, 100)] == [1, 1, 1, 1, 1, 0, 0]


def evidence(right_by_class, images=400, unlabelled_bin=19):
    """Held-out images with a confidence of 0.7 to 0.75, of which a given share is right."""
    tally = Tally(len(right_by_class))
    tally.held_out_confidence[:, 14] = images
    tally.correct_confidence[:, 14] = np.rint(np.multiply(right_by_class, images))
    tally.held_out, tally.held_out_correct = (
        images * len(right_by_class),
        tally.correct_confidence.sum(),
    )
    tally.unlabelled_confidence[:, unlabelled_bin] = 1000
    return tally


def tuned(tally):
    seen = Evidence()
    seen.observe(tally)
    thresholds = Thresholds(compose([]).threshold, len(tally.held_out_confidence), seen)
    return thresholds.choose("tuned", 0).by_class


def test_phi_rises_for_a_class_in_which_the_model_is_overconfident():
    modest, honest, boastful = tuned(evidence([0.95, 0.725, 0.3]))
    assert (modest, honest, boastful) == pytest.approx((0.5, 0.6, 0.84), abs=0.01)


def test_phi_moves_little_on_little_evidence():
    assert tuned(Tally(2)) == [0.6, 0.6]
    assert tuned(evidence([1, 0], images=1)) == pytest.approx([0.6, 0.67], abs=0.03)


def test_phi_does_not_starve_a_class():
    assert tuned(evidence([0.3, 0.3], unlabelled_bin=13)) == [0.65, 0.65]


@given(st.lists(st.floats(0, 1), min_size=2, max_size=6), st.integers(0, 50), st.integers(0, 19))
def test_phi_stays_in_its_range(right, images, unlabelled_bin):
    assert all(0.5 <= phi <= 0.9 for phi in tuned(evidence(right, images, unlabelled_bin)))


def steer(accuracies, *words):
    """Play a job in which the models of rounds 1, 2, … score `accuracies` on held-out labels."""
    steering, phis, number = Steering(compose(words), 1, Course(labelled=100)), [], 1
    while number <= len(steering.plan):
        phi, _ = steering.begin(number)
        phis.append(phi and phi.mean)
        validated = steering.can_validate(number)
        steering.conclude(
            number, phi, evidence([accuracies[number - 2]]) if validated else Tally(1)
        )
        number += 1
    return phis, [turn.stage for turn in steering.plan]


def test_harm_first_raises_phi_and_then_stops_pseudo_labels(capsys):
    show_log()
    words = ["rounds=[2,6,1]", "threshold.schedule=fixed", "threshold.value=0.7"]
    assert steer([0.8, 0.9, 0.89, 0.88, 0.9, 0.9, 0.9, 0.9], *words)[0] == [None] * 2 + [0.7] * 7
    assert not capsys.readouterr().out
    phis, _ = steer([0.8, 0.9, 0.8, 0.8, 0.7, 0.7, 0.7, 0.7], *words)
    assert phis == [None, None, 0.7, 0.7, 0.9, 0.9, None, None, None]
    assert steer([0.8, 0.9, 0.8, 0.88, 0.88, 0.88, 0.88, 0.88], *words)[0] == phis
    assert "fell from 90.0% to 70.0%. Going on with true labels only" in capsys.readouterr().out


def test_a_dip_that_the_next_true_label_round_mends_is_no_harm():
    words = ["rounds=[2,8,2]", "recipe.alternate_from=0", "threshold.schedule=fixed"]
    words.append("threshold.value=0.7")
    assert steer([0.9, 0.9, *[0.7, 0.9] * 4], *words)[0] == [None, None, *[0.7, None] * 5]
    assert steer([0.9, 0.9, *[0.7] * 8], *words)[0][2::2] == [0.7, 0.7, 0.9, 0.9, None]


def test_patience_ends_a_phase_that_has_levelled_off():
    accuracies = [0.5, 0.6, 0.6, 0.6, 0.6, 0.7, 0.8, 0.9, 0.9, 0.9, 0.9]
    assert steer(accuracies, "rounds=[9,9,2]", "patience=2")[1] == [0] * 5 + [1] * 6 + [2] * 2


def counted(*words, rounds=1):
    tally, anchors = Tally(2), {}
    for name, totals in (("a", [[80, 10], [10, 0]]), ("b", [[0, 200], [100, 0]])):
        tally.class_totals[name] = list(map(sum, totals))
        tally.unlabelled_confidence[:, :2] += totals
    tally.predicted += [290, 110]
    for _ in range(rounds):
        anchors = next_anchors(anchors, compose(words), tally, [29, 11])
    return anchors


def test_anchors_follow_the_counts_or_else_the_shares_given():
    assert counted(rounds=2) == {"a": [90, 10], "b": [200, 100]}
    assert counted("recipe=poster") == {}
    table = np.array(list(counted("class_shares=[1,3]", rounds=2).values()))
    assert table.sum(0) == pytest.approx([100, 300])
    assert table.sum(1) == pytest.approx([100, 300])
    assert table[0, 0] / 100 > table[1, 0] / 300


def test_only_a_rare_class_is_kept_from_shrinking():
    def next_totals(before, now):
        tally = Tally(3)
        tally.class_totals["a"] = now
        return next_anchors({"a": before}, compose([]), tally, [5, 5, 5])["a"]

    assert next_totals([100, 450, 450], [20, 530, 450])[0] > 90
    assert next_totals([100, 450, 450], [120, 530, 350]) == [120, 530, 350]


@given(st.lists(st.lists(st.integers(0, 300), min_size=4, max_size=4).filter(any), max_size=5))
def test_anchors_keep_a_clients_size_whichever_classes_vanish(rounds):
    anchors, settings = {"a": [0, 10, 200, 200]}, compose([])
    for totals in [[0, 0, 205, 205], *rounds]:
        tally = Tally(4)
        tally.class_totals["a"] = totals
        anchors = next_anchors(anchors, settings, tally, [1, 5, 5, 0])
        assert sum(anchors["a"]) == pytest.approx(sum(totals))


def test_the_bias_rises_for_a_class_that_the_model_gives_too_seldom():
    tally = Tally(3)
    assert corrected(None, tally) is None
    tally.balance += [[100, 100, 0], [150, 40, 10]]
    once = corrected(None, tally)
    twice = corrected(once, tally)
    assert twice[0] < once[0] < once[2] == 0 < once[1] < twice[1]


def test_the_only_holder_of_a_class_has_the_say_of_a_class():
    fields = {"held_out": 0, "unlabelled": 0, "scored_on": 0, "validated_on": 0, "channels": 1}
    large = Profile(name="large", labels_by_class=[5000, 5000, 0], **fields)
    small = Profile(name="small", labels_by_class=[0, 0, 100], **fields)
    for words, expected in (([], 1 / 3), (["recipe.weighting=images"], 1 / 101)):
        census = Census(compose(words), [large, small])
        masses = [census.label_mass(client) * client.labelled for client in (large, small)]
        assert masses[1] / sum(masses) == pytest.approx(expected, rel=0.01)
    assert census.hold_most_of_every_class(["large", "small"])
    assert not census.hold_most_of_every_class(["large"])


def test_labels_correct_the_class_shares_only_if_they_look_like_a_fair_sample():
    def first_share(labels):
        totals = estimate_shares(np.array([6000.0, 4000.0]), np.array(labels))
        return totals[0] / totals.sum()

    assert first_share([30, 30]) == pytest.approx(0.52, abs=0.005)
    assert first_share([3000, 3000]) == pytest.approx(0.6, abs=0.005)
    assert first_share([5, 95]) == pytest.approx(0.6, abs=0.03)


def test_backing_off_never_lowers_phi():
    settings = compose(["threshold.schedule=fixed", "threshold.value=0.95"])
    assert Thresholds(settings.threshold, 1, Evidence()).strictest().by_class == [0.95]


def test_the_local_grid_lets_go_of_replies_as_they_are_read():
    app, alive, most = ClientApp(), weakref.WeakSet(), 0

    @app.query()
    def answer(message, context):
        if context.node_config["partition-id"] >= 50:
            first_half_read.wait(30)
        reply = Message(RecordDict(), reply_to=message)
        alive.add(reply)
        return reply

    grid, first_half_read = LocalGrid(app, nodes=100, workers=2), threading.Event()
    messages = [Message(RecordDict(), node, "query") for node in grid.get_node_ids()]
    for position, _ in enumerate(exchange(grid, messages, 60, lambda *_: None)):
        if position == 49:
            most = len(alive)
            first_half_read.set()
    grid.close()
    assert 1 <= most <= 33
