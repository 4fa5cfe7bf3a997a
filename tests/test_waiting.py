"""How long the server waits for sites, and when it does not wait at all."""

import threading
import time
from contextlib import closing

import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from tests.sites import Federation
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.strategy.transport import OFFLINE, send_and_receive


def test_a_message_outlives_a_timeout_of_days():
    app, week = ClientApp(), 7 * 24 * 3600
    app.query()(lambda message, context: Message(RecordDict(), reply_to=message))
    with closing(LocalGrid(app, 1, workers=1)) as grid:
        message = Message(RecordDict(), grid.get_node_ids()[0], "query")
        list(send_and_receive(grid, [message], week, lambda nodes, seconds: None))
    assert message.metadata.ttl > week


def test_a_node_that_has_gone_offline_is_not_waited_for():
    app, released = ClientApp(), threading.Event()
    app.query()(lambda message, _: released.wait(60) and Message(RecordDict(), reply_to=message))
    with closing(LocalGrid(app, 1, workers=1)) as grid:
        message = Message(RecordDict(), grid.get_node_ids()[0], "query")
        grid.get_node_ids = list
        (reply,) = send_and_receive(grid, [message], 3600, lambda nodes, seconds: None)
        released.set()
    assert reply.error.code == OFFLINE


def test_a_quorum_above_the_number_of_sites_is_refused_without_waiting(tmp_path):
    with pytest.raises(TwopflError, match=r"^quorum=4 is above .* sites, 3\. Lower quorum"):
        Federation(tmp_path).run("quorum=4", "wait=1")


def test_a_site_that_dies_before_giving_its_profile_is_asked_again(tmp_path):
    federation, asked, released = Federation(tmp_path), [], threading.Event()

    def dying(name, message, reply):
        if name == "south" and message.metadata.message_type == "query":
            asked.append(message)
            if len(asked) == 1:
                federation.offline.add(name)
                time.sleep(2)
                federation.offline.clear()
                assert released.wait(30)
            released.set()
        return reply

    federation.intercept = dying
    assert federation.run("rounds=[1,0,0]").result.missing == []
    assert len(asked) == 2
