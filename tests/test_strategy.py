"""The Strategy as a Flower user meets it, and the Grid that it runs on here."""

import random
import re
import threading
import weakref
from contextlib import closing
from pathlib import Path

import pytest
import safetensors.torch
import torch
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, Strategy

from tests.conftest import BRIEF
from twopfl_flwr import client_app
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.sources import server_data
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.network import to_tensor
from twopfl_flwr.strategy import TwoPFL
from twopfl_flwr.strategy.schedule import EarlyStopping, Schedule
from twopfl_flwr.strategy.transport import send_and_receive

METHOD_TEXT, SERVER_APP_TEXT = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.S
)


class Shuffling(Strategy):
    """Wraps a strategy, and hands it its replies in another order."""

    def __init__(self, inner):
        self.inner = inner

    def summary(self):
        self.inner.summary()

    def configure_train(self, *arguments):
        return self.inner.configure_train(*arguments)

    def configure_evaluate(self, *arguments):
        return self.inner.configure_evaluate(*arguments)

    def aggregate_train(self, number, replies):
        return self.inner.aggregate_train(number, random.Random(0).sample(replies, len(replies)))

    def aggregate_evaluate(self, number, replies):
        return self.inner.aggregate_evaluate(number, replies[::-1])


@pytest.fixture
def grid():
    with closing(LocalGrid(client_app.app, 4, workers=2)) as grid:
        yield grid


@pytest.mark.parametrize("wrap", [lambda strategy: strategy, Shuffling], ids=["bare", "wrapped"])
def test_flowers_own_loop_gives_the_model_of_a_run(run, grid, wrap):
    job, strategy = run("protocol.clients=4"), TwoPFL.connect(grid, *BRIEF, "protocol.clients=4")
    result = wrap(strategy).start(grid, strategy.initial_arrays, strategy.num_rounds + 2)
    found = strategy.model(result.arrays).state_dict()
    expected = safetensors.torch.load(job.model)
    names = [name for name in expected if "num_b" not in name and "familiarity." not in name]
    assert all(torch.equal(found[name], expected[name]) for name in names)
    trained = {n: record["images_trained"] for n, record in result.train_metrics_clientapp.items()}
    assert trained == {record["round"]: record["images_trained"] for record in job.rounds}
    assert list(result.evaluate_metrics_clientapp) == [6]
    assert result.evaluate_metrics_clientapp[6]["accuracy"] == pytest.approx(job.result.accuracy)


def test_flowers_clipping_wrapper_acts_on_the_updates(grid):
    def distance_moved(norm):
        strategy = TwoPFL.connect(grid, *BRIEF, "protocol.clients=4", "recipe.class_bias=false")
        start, wrapper = strategy.initial_arrays, DifferentialPrivacyServerSideFixedClipping
        end = wrapper(strategy, 0, norm, 4).start(grid, start, strategy.num_rounds).arrays
        return torch.from_numpy(strategy.weights(end) - strategy.weights(start)).norm()

    assert 0 < distance_moved(0.01) <= 0.0601 < distance_moved(1e6)


def test_the_documented_server_app_trains(grid):
    names = {"models": []}
    exec(SERVER_APP_TEXT + "    models.append(model)", names)
    names["app"](grid, None)
    test = server_data(compose([]).dataset, False).test
    guesses = names["models"][0](to_tensor(test.images, torch.device("cpu"))).argmax(1)
    assert (guesses.numpy() == test.labels).mean() > 0.8


def test_a_reply_that_flower_leaves_out_has_timed_out(grid):
    strategy = TwoPFL.connect(grid, *BRIEF, "protocol.clients=4")
    replies = grid.send_and_receive(strategy.configure_train(1, strategy.initial_arrays, {}, grid))
    with pytest.raises(TwopflError, match="did not answer"):
        strategy.aggregate_train(1, replies[1:])


def stages(accuracies, *words):
    """Play a job in which the models of rounds 1, 2, … score `accuracies` on held-out labels."""
    schedule, played = Schedule(compose(words), EarlyStopping()), []
    while (number := len(played) + 1) <= len(schedule):
        if played and played[-1].hold_out:
            schedule.observe(number, accuracies[number - 2])
        played.append(schedule.round(number))
    return played


def test_patience_ends_a_phase_that_has_levelled_off():
    accuracies = [0.5, 0.6, 0.6, 0.6, 0.6, 0.7, 0.8, 0.9, 0.9, 0.9, 0.9]
    played = stages(accuracies, "rounds=[9,9,2]", "patience=2")
    assert [one.stage for one in played] == [0] * 5 + [1] * 6 + [2] * 2


def test_the_last_stage_trains_on_the_held_out_labels_and_anneals_to_zero():
    played = stages([0.5] * 9, "rounds=[2,0,2]")
    assert [(one.stage, one.hold_out) for one in played] == [(0, 1), (0, 1), (2, 0), (2, 0)]
    assert played[-1].learning_rates == pytest.approx((0.0075, 0))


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
    for position, _ in enumerate(send_and_receive(grid, messages, 60, lambda *_: None)):
        if position == 49:
            most = len(alive)
            first_half_read.set()
    grid.close()
    assert 1 <= most <= 33
