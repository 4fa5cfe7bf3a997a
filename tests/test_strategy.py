import numpy as np
import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from hypothesis import given
from hypothesis import strategies as st

from twopfl_flwr.config.compose import compose
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.strategy.averaging import Average, label_worth
from twopfl_flwr.strategy.plan import plan_rounds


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
        plan_rounds(compose([f"recipe={recipe}", f"method={method}"]))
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
