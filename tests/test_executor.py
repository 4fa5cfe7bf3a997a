"""A job's worker: how long it lives, and what a site sends in its place."""

import os
import signal
import threading
from contextlib import closing

import psutil
import pytest
from flwr.app import Error, Message, MetricRecord, RecordDict

from benchmarks.federation import wait_until
from tests.test_gate import NODE, RUN, SETTINGS, Site, naming
from twopfl_flwr import client_app
from twopfl_flwr.deploy import executor
from twopfl_flwr.messages import Failure
from twopfl_flwr.privacy.audit import AuditLog
from twopfl_flwr.privacy.policy import Refusal


def counting(message, context):
    """Says which process answered, and how many messages the job's state has seen."""
    if '"seed": 13' in message.content["body"]["json"]:
        return Message(Error(Failure.DATA, "patient 7.png"), reply_to=message)
    seen = context.state.setdefault("seen", MetricRecord({"count": 0}))
    seen["count"] += 1
    return Message(RecordDict({"a": MetricRecord({"pid": os.getpid(), **seen})}), reply_to=message)


class Server:
    """In place of a `Link`."""

    node, between_heartbeats = NODE, threading.Lock()

    def __init__(self, site):
        self.site, self.ended, self.inbox, self.replies = site, set(), [], []
        self.executor = executor.Executor(self, site.folder, {})
        self.has_ended, self.send = self.ended.__contains__, self.replies.append

    def bundle(self, run):
        return b""

    def receive(self):
        return self.inbox.pop() if self.inbox else None

    def ask(self, settings=SETTINGS, run=RUN):
        self.inbox.append(self.site.task(settings, run=run).message)
        self.executor.step()
        reply = self.replies.pop()
        return reply.error if reply.has_error() else dict(reply.content["a"])


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(client_app, "app", counting)
    server = Server(Site(tmp_path / "federation"))
    with closing(server.executor):
        yield server


def test_a_job_keeps_its_worker_until_it_ends(server, monkeypatch):
    pid = server.ask()["pid"]
    assert server.ask() == {"pid": pid, "count": 2}
    monkeypatch.setattr(executor, "_CHECK_SECONDS", 0)
    server.executor.step()
    assert psutil.pid_exists(pid)
    server.ended.add(RUN)
    server.executor.step()
    assert not psutil.pid_exists(pid)


def test_a_jobs_state_outlives_its_worker_and_no_other_job_shares_either(server):
    os.kill(pid := server.ask()["pid"], signal.SIGKILL)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    answers = [server.ask(), server.ask(run=RUN + 1), server.ask()]
    assert [answer["count"] for answer in answers] == [2, 1, 3]
    assert len({pid, *(answer["pid"] for answer in answers)}) == 4


def test_a_withdrawn_approval_ends_the_worker_at_the_next_message(server):
    job, refusal = naming("model", "torch.nn.Linear"), Refusal("approve_code").code
    assert server.ask(job).code == refusal
    key = server.site.approve()
    pid = server.ask(job)["pid"]
    server.site.approvals.withdraw(key)
    assert server.ask(job).code == refusal
    assert not psutil.pid_exists(pid)


def test_no_text_leaves_and_nothing_that_cannot_be_recorded(server):
    error, log = server.ask(SETTINGS | {"seed": 13}), server.site.folder.audit
    assert (error.code, error.reason) == (Failure.DATA, None)
    assert server.ask()["count"] == 1
    replies = [entry for entry in AuditLog(log).entries() if entry["event"] == "reply"]
    assert [reply.get("error") for reply in replies] == [Failure.DATA, None]
    log.unlink()
    log.mkdir()
    assert server.ask().code == Failure.DATA


def test_a_reply_lives_as_long_as_its_message(server):
    message = server.site.task(SETTINGS, run=RUN).message
    message.metadata.ttl = week = 7 * 24 * 3600
    server.inbox.append(message)
    server.executor.step()
    assert server.replies.pop().metadata.ttl == week
