"""What a site agrees to work on, and what it records."""

import io
import json
import sys
import zipfile

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict

from tests.test_identity import federation
from twopfl_flwr.config.compose import compose
from twopfl_flwr.deploy import audit_summary, jobs
from twopfl_flwr.deploy.approvals import Approvals
from twopfl_flwr.deploy.code import Code, installed
from twopfl_flwr.deploy.gate import ClientTask, Gate
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.flower_internals import become_server, set_message_id
from twopfl_flwr.messages import to_record
from twopfl_flwr.privacy.audit import AuditLog, describe_reply
from twopfl_flwr.privacy.policy import Refusal

RUN, NODE = 1, 7
SETTINGS = compose(["out=first"]).model_dump(mode="json")
LABELS_ONLY = compose(["method=labels-only"]).method.model_dump(mode="json")


def naming(section, target, **arguments):
    return SETTINGS | {section: SETTINGS[section] | {"target": target, "arguments": arguments}}


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


class Site:
    def __init__(self, path):
        self.server = federation(path, "north")
        self.folder = self.server.invitation_of("north")
        self.gate, self.approvals = Gate(self.folder), Approvals(self.folder)

    def policy(self, text):
        (self.folder.path / "policy.toml").write_text(text)

    def task(self, settings=SETTINGS, code=None, sent=None, bundle=None, key=None, run=RUN):
        """`sent` are the message's settings, where they are not the job's."""
        become_server()
        code, body = code or installed(), json.dumps({"settings": sent or settings})
        records = {"body": ConfigRecord({"json": body}), "weights": to_record(np.zeros(3))}
        message = Message(RecordDict(records), NODE, "query.anything")
        set_message_id(message, "first")
        message.metadata.__dict__["_run_id"] = run
        job = jobs.Job(code=code.hash, settings=settings)
        jobs.sign(message, job, key or self.server.signing_key())
        bundle = zipped(code.files) if bundle is None and code is not installed() else bundle
        return ClientTask(message, Context(run, NODE, {}, RecordDict(), {}), lambda: bundle)

    def rule(self, task):
        try:
            self.gate.admit(task)
        except Refusal as refusal:
            return refusal.rule
        return None

    def approve(self):
        (key,) = self.approvals.waiting()
        self.approvals.approve(key)
        return key


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "federation")


def test_its_own_code_needs_no_approval_and_the_bundle_is_not_opened(site):
    assert site.gate.admit(site.task()._replace(bundle=pytest.fail)).folder is None
    assert site.rule(site.task(naming("method", "twopfl_flwr.methods.sage.SAGE"))) is None


CHANGES = {
    "unsigned": lambda task: task.message.content.pop("signature"),
    "empty signature": lambda task: task.message.content["signature"].update(signature=""),
    "weights": lambda task: task.message.content.update(weights=to_record(np.ones(3))),
    "one more record": lambda task: task.message.content.update(more=MetricRecord()),
    "settings": lambda task: task.message.content["body"].update(
        json=json.dumps({"settings": SETTINGS | {"seed": 1}})
    ),
    "type": lambda task: setattr(task.message.metadata, "message_type", "train"),
    "another job": lambda task: setattr(task.context, "run_id", RUN + 1),
    "another site": lambda task: setattr(task.context, "node_id", NODE + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_signature_covers_the_whole_message_and_one_job(site, change):
    CHANGES[change](task := site.task())
    assert site.rule(task) == "signature"


def test_another_federations_signature_is_refused(site, tmp_path):
    assert site.rule(site.task(key=federation(tmp_path / "other").signing_key())) == "signature"


def test_other_code_waits_for_the_approval_of_exactly_that_code(site):
    first, second = (
        Code({**installed().files, "twopfl_flwr/more.py": text}) for text in (b"a\x1b[2K", b"b")
    )
    assert site.rule(site.task(code=first)) == "approve_code"
    assert not list(site.folder.path.rglob("*.py"))
    assert "+a\\x1b[2K" in next(site.folder.path.glob("waiting/*.diff")).read_text()
    key = site.approve()
    unpacked = site.gate.admit(site.task(SETTINGS | {"seed": 1}, first)).folder
    assert (unpacked / "twopfl_flwr/more.py").read_bytes() == b"a\x1b[2K"
    assert site.rule(site.task(code=second, run=2)) == "approve_code"
    assert site.rule(site.task(code=first, bundle=zipped(second.files), run=3)) == "code"
    assert site.rule(site.task(code=first, bundle=b"not a zip", run=4)) == "code"
    site.approvals.withdraw(key)
    assert site.rule(site.task(code=first)) == "approve_code"


def test_a_bundle_gives_only_source_files_inside_its_folder():
    names = ["../up.py", "/root.py", "a/../../b.py", "a.pth", "a.so", "pyproject.toml", "a/b.py"]
    assert list(Code.in_bundle(zipped(dict.fromkeys(names, ""))).files) == ["a/b.py"]


@pytest.mark.parametrize(
    ("section", "target"),
    [
        ("model", "torch.nn.Linear"),
        ("model", "twopfl_flwr.methods.sage.SAGE"),
        ("method", "twopfl_flwr.methods.base.Method"),
        ("recipe", "a.Later"),
    ],
)
def test_settings_cannot_name_code_unapproved(site, section, target):
    named = naming(section, target, width=1)
    assert site.rule(site.task(sent=named)) == "signature"
    assert site.rule(site.task(named)) == "approve_code"
    site.approve()
    assert site.rule(site.task(named)) is None
    assert site.rule(site.task(naming(section, target, width=2))) == "approve_code"


def test_a_custom_class_is_hashed_with_what_it_imports_and_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_layers").mkdir()
    (tmp_path / "own_net.py").write_text("import os, torch\nfrom own_layers.a import B\n1 / 0")
    (tmp_path / "own_layers/a.py").write_text("B = 1")
    (tmp_path / "unrelated.py").write_text("")
    code = Code.of(settings := naming("model", "own_net.Net"))
    assert code.files.keys() - installed().files.keys() == {"own_net.py", "own_layers/a.py"}
    assert not {"own_net", "own_layers"} & sys.modules.keys()
    (tmp_path / "own_layers/a.py").write_text("B = 2")
    assert Code.of(settings).hash != code.hash


def test_a_job_is_approved_once_with_its_comparison_and_its_resumption(site):
    site.policy("approve_every_job = true")
    job = naming("method", "a.B") | {"compare": True}
    assert site.rule(site.task(job)) == "approve_every_job"
    site.approve()
    filled_in = job | {"dataset": job["dataset"] | {"channels": 3, "common_scale": [0, 255]}}
    for sent in (job, filled_in, job | {"method": LABELS_ONLY, "out": "first/labels-only"}):
        assert site.rule(site.task(job, sent=sent)) is None
    assert site.rule(site.task(job | {"resume": True, "wait": 5})) is None
    for change in ({"seed": 1}, {"method": SETTINGS["method"]}):
        assert site.rule(site.task(job, sent=job | change)) == "signature"
    for change in ({"seed": 1}, {"out": "second"}):
        assert site.rule(site.task(job | change)) == "approve_every_job"


def test_limits_hold_across_a_restart(site):
    site.policy("max_hours = 1\nmax_disk_gb = 0.001")
    assert site.rule(site.task()) is None
    (site.folder.state / "cache").write_bytes(bytes(1_000_000))
    with pytest.raises(Refusal, match="max_disk_gb"):
        site.gate.check_limits()
    AuditLog(site.folder.audit).add("reply", run=RUN, seconds=3600)
    site.gate = Gate(site.folder)
    assert site.rule(site.task()) == "max_hours"
    site.policy("max_hours = 'one'")
    assert site.rule(site.task()) == "policy"


def test_the_log_accounts_for_each_reply_and_shows_a_change(site, tmp_path):
    own, server = AuditLog(site.folder.audit), AuditLog(tmp_path / "replies.jsonl")
    for content in (RecordDict({"counts": MetricRecord({"seen": [10, 2]})}), Error(127)):
        site.gate.admit(task := site.task())
        site.gate.release(reply := Message(content, reply_to=task.message))
        server.add("reply", site="north", **describe_reply(reply))
        with own.path.open("ab") as file:
            file.write(b'{"time": "a power cut')
    job, *replies = own.entries()
    assert (job["code"], job["settings"]) == (installed().hash, SETTINGS)
    assert [reply["fields"] for reply in replies] == [{"counts/seen": 7}, {}]
    assert "    refused by rule min_images: in 1" in audit_summary.summarise(own)
    assert audit_summary.reconcile(own, server, "north").startswith("All 2 replies")
    audit_summary.check_chain(own)

    first, _, *rest = own.path.read_text().splitlines(keepends=True)
    own.path.write_text("".join([first, *rest]))
    with pytest.raises(TwopflError, match="changed or damaged just before line 3"):
        audit_summary.check_chain(own)
    with pytest.raises(TwopflError, match="received 1 replies from north that are not in its log"):
        audit_summary.reconcile(own, server, "north")
