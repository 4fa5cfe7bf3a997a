"""Real sites, and Flower's real SuperLink behind nginx, over TLS."""

import json
import os
import re
import shutil
import signal
import ssl
from contextlib import closing
from http.client import HTTPSConnection

import httpx
import psutil
import pytest

from benchmarks.federation import TWOPFL, wait_until
from benchmarks.offline import BIN, ROOT
from tests.conftest import Finished
from tests.deployments import JOB, in_namespaces, on_loopback
from tests.folders import four_sites, three_sites, tiny_backbone
from twopfl_flwr.data import cache
from twopfl_flwr.deploy.code import installed
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.identity import Identity
from twopfl_flwr.deploy.readiness import findings
from twopfl_flwr.deploy.site import SiteOptions
from twopfl_flwr.flower_internals import ControlClient
from twopfl_flwr.host import free_port
from twopfl_flwr.privacy.audit import AuditLog

SITES = ("east", "north", "south")
MASKS, NO_MASKS = "privacy.secure_aggregation=true", "privacy.secure_aggregation=false"
PRETRAINED = ["rounds=[1,1,0]", NO_MASKS]
ENDLESS = ["recipe.min_steps=9999999", "recipe.max_steps=9999999", "dataset.adapt=false"]
# A sitecustomize.py that sets the two clocks that a site reads a minute fast.
FAST_CLOCK = """
import datetime, time, types
from flwr.supercore import date

true_time = time.time
time.time = lambda: true_time() + 60
clock = types.SimpleNamespace(now=lambda tz: datetime.datetime.fromtimestamp(time.time(), tz))
date.datetime = types.SimpleNamespace(**vars(datetime) | {"datetime": clock})
"""
# Added to the coordinator's twopfl and to its custom method. It shows which sites import them.
TELLTALE = """
import pathlib, sys

if sys.argv[1:3] == ["deploy", "site"]:
    pathlib.Path(sys.argv[3], f"imported-{__name__}").touch()
"""
pytestmark = pytest.mark.needs("nginx")


def python_path(folder, sitecustomize):
    (folder / "sitecustomize.py").write_text(sitecustomize)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def altered_twopfl(folder):
    """Returns the words that run a command with it."""
    for name, content in installed().files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content)
    (folder / "twopfl_flwr/__init__.py").write_text(TELLTALE)
    return ["env", f"PYTHONPATH={folder}"]


def await_training(here, name):
    """Returns the site's worker, once that has computed for longer than any other message takes."""

    def is_busy():
        return any(worker.cpu_times().user > 2 for worker in here.descendants(name))

    wait_until(is_busy)
    return here.descendants(name)[0]


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    """The folders are the first release's, so the server and the sites must migrate them."""
    folder = tmp_path_factory.mktemp("deployment")
    shutil.copytree(ROOT / "tests/format_1_deployment", folder, dirs_exist_ok=True)
    three_sites(folder / "data")
    with on_loopback(folder) as here:
        here.port = free_port()
        # A web proxy, which nothing on loopback may use.
        here.environment |= dict.fromkeys(
            ["http_proxy", "https_proxy"], f"http://127.0.0.1:{free_port()}"
        )
        here.environment |= {"no_proxy": "", "NO_PROXY": ""}
        for path in folder.rglob("s*.json"):
            path.write_text(path.read_text().replace("8443", str(here.port)))
        for name in SITES:
            here.start_site(name)
        here.start_server()
        yield here


@pytest.fixture(scope="module")
def backbone(here):
    return here.provide_backbone()


def test_a_killed_server_resumes_to_the_model_of_a_simulation(here, run):
    job = here.start_job("rounds=[1,2,1]", "out=whole")
    here.await_line("job", "round 1/4")
    here.processes["server"].kill()  # It alone: what it started must end by itself.
    assert job.wait(60) == 1
    assert "The server has stopped" in here.log("job")

    here.start_server()
    resumed = here.run(TWOPFL, "run", "out=whole", "resume=true")
    assert resumed.returncode == 0, resumed.stdout
    assert "Resuming after round" in resumed.stdout
    assert "on 8 images at north, south. Not measured at east" in resumed.stdout

    deployed, simulated = (
        Finished(here.folder / "whole"),
        run(*JOB, "rounds=[1,2,1]", MASKS, f"dataset.root={here.folder}/data"),
    )
    assert deployed.model == simulated.model
    assert [record["round"] for record in deployed.rounds] == [1, 2, 3, 4]
    assert deployed.result.sites == simulated.result.sites
    assert [site.type for site in deployed.result.sites] == ["III", "I", "II"]
    for name in SITES:
        (kept,) = (here.folder / name).glob("runs/*/model.safetensors")
        assert kept.read_bytes() == deployed.model
        assert kept.with_name("suggested-labels.csv").exists() == (name != "north")


def test_the_first_releases_folders_were_migrated(here):
    east, north = (Identity.load(here.folder / name) for name in ("east", "north"))
    assert east.verify("north", north.certificate, "test", b"", north.sign("test", b""))
    assert Identity.load(here.folder / "federation/invitations/east") == east


def test_each_sites_log_accounts_for_what_the_server_received(here):
    for name in SITES:
        audit = here.deploy(f"audit {name} --against whole/replies.jsonl")
        assert audit.returncode == 0, audit.stdout
        assert re.search(f"All \\d+ replies that the server received from {name}", audit.stdout)
        assert audit.stdout.count(f"Code: {installed().hash}") == 2  # Begun, and resumed.
        assert ("masked/flat: in" in audit.stdout, "weights/flat" in audit.stdout) == (True, False)


def test_other_code_is_not_imported_until_a_site_approves_it(here, tmp_path):
    altered = altered_twopfl(tmp_path)
    (tmp_path / "own.py").write_text(
        f"{TELLTALE}from twopfl_flwr.methods import Supervised\nclass Own(Supervised): ..."
    )
    words = "out=altered rounds=[1,0,0] grace=0 quorum=1 dataset.adapt=false"
    words += " method=custom method.target=own.Own"
    with here.policy("east", "approve_every_job = true"):
        job = here.start_job(*words.split(), inside=altered)
        for line in ("north has yet to approve own.Own", "south has yet", "east has yet"):
            here.await_line("job", line)
        assert not [*here.folder.glob("*/imported-*"), *here.folder.glob("[ens]*/**/*.py")]
        (key,) = re.findall(r"north has yet .* (\w+)\n", here.log("job"))
        here.await_line("north", f"Its hash is {key}")
        assert f'{key}: method="own.Own"' in here.deploy("approve north").stdout
        assert "+class Own" in (here.folder / f"north/waiting/{key}.diff").read_text()
        assert here.deploy(f"approve north {key}").returncode == 0
        assert job.wait(180) == 0, here.log("job")
    assert {str(path.relative_to(here.folder)) for path in here.folder.glob("*/imported-*")} == {
        "north/imported-twopfl_flwr",
        "north/imported-own",
    }
    assert Finished(here.folder / "altered").result.missing == ["east", "south"]
    assert "east is missing: it refuses by rule approve_every_job" in here.log("job")
    audit = here.deploy("audit south --against altered/replies.jsonl")
    assert (audit.returncode, "refused by rule approve_code" in audit.stdout) == (0, True)


def test_sites_get_the_backbone_once_and_train_the_model_of_a_simulation(here, backbone, run):
    job = [*backbone, *PRETRAINED]
    deployed, workers = here.start_job(*job, "out=pretrained"), set()
    here.await_line("job", "Run folder")
    wait_until(lambda: workers.update(here.descendants("north")) or deployed.poll() is not None)
    assert (deployed.returncode, len(workers)) == (0, 1), here.log("job")
    assert here.log("job").count("Sending the backbone") == len(SITES)

    tiny_backbone(cache.home())
    simulated = run(*JOB, *job, f"dataset.root={here.folder}/data")
    assert Finished(here.folder / "pretrained").model == simulated.model
    for name in SITES:
        assert len(list((here.folder / name).rglob("backbones/*"))) == 1
        own = simulated.folder / "sites" / name / "model.safetensors"
        kept = max((here.folder / name).glob("runs/*/model.safetensors"))
        assert kept.read_bytes() == (own.read_bytes() if own.exists() else simulated.model)


def test_a_preview_names_every_field_that_an_unmasked_job_sent(here, backbone):
    job = " ".join([*JOB, *backbone, *PRETRAINED])
    preview = here.deploy(f"preview south --data data/south --device cpu {job}")
    assert preview.returncode == 0, preview.stdout
    run = next(AuditLog(here.folder / "pretrained/replies.jsonl").entries())["run"]
    entries = [entry for entry in here.audit("south") if entry.get("run") == run]
    fields = {field for entry in entries for field in entry.get("fields", ())}
    sent = {field.removeprefix("statistics/").removesuffix(" at") for field in fields}
    assert {"class_sums", "weight", "confusion"} < sent
    named = set(re.findall(r"(?m)^  (\w+): ", preview.stdout))
    assert sent - named == {"body/json", "weights/flat"}
    assert {"labels_by_class", "weights"} < named


def test_other_class_names_stop_the_run_and_stay_at_the_site(here):
    assert here.start_job("out=refused", "dataset.classes=[dark,light]").wait(180) == 1
    assert "north has 1" in here.log("job")
    assert "Traceback" not in here.log("job")
    assert (
        "'mid'" not in here.log("job") + (here.folder / "federation/state/server.log").read_text()
    )
    here.await_line("north", "'mid'")


def test_a_time_limit_a_killed_worker_and_deploy_stop_each_end_a_sites_work(here):
    with here.policy("north", "max_hours = 0.001"):
        job = here.start_job(*ENDLESS, "out=stopped", "grace=0")
        here.await_line("job", "Run folder")
        await_training(here, "south").kill()
        here.await_line("north", "Refused by rule max_hours")
        here.await_line("job", "north is missing: it refuses by rule max_hours")
        assert not here.descendants("north")
        here.await_line("south", "worker was killed, most likely for lack of memory")
        here.await_line("job", "south is missing: its worker was killed")

        await_training(here, "south")
        assert "Stopped 1 jobs" in here.deploy("stop federation").stdout
    assert job.wait(60) == 1
    assert "resume=true" in here.log("job")
    here.await_line("south", "this site has stopped working on it")
    wait_until(lambda: not any(map(here.descendants, SITES)))


def test_a_new_site_is_checked_and_a_wrong_clock_is_explained(here, tmp_path):
    fast = ["env", f"PYTHONPATH={python_path(tmp_path, FAST_CLOCK)}"]
    here.deploy("key west")
    here.deploy("add federation west --key west/site.pub")
    invitation = here.folder / "federation/invitations/west"
    assert not (invitation / "site.key").exists()
    shutil.copytree(invitation, here.folder / "west", dirs_exist_ok=True)
    options = SiteOptions(here.folder / "data/south", None, "cpu", 1)
    ready = list(findings(SiteFolder(here.folder / "west"), options, None, None))
    unready = here.deploy("check west --data data/south --classes dark a", inside=fast)
    refused = here.deploy("site west --data data/east --device cpu", inside=fast)
    here.deploy("revoke federation west")
    assert [finding.verdict for finding in ready] == ["ok"] * 8, ready
    assert (unready.returncode, "Put right its clock, data," in unready.stdout) == (1, True)
    assert refused.returncode == 1
    assert re.search(r"whose clock is about \d\d s ahead of the server's", refused.stdout)
    assert "Not let in yet" not in refused.stdout


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/control/register-node",
        "/v1/fleet/register-node",
        "/v1/runtime/acquire-task",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "/docs",
    ],
)
def test_only_the_nodes_calls_get_through(here, path):
    def status(path):
        context = ssl.create_default_context(cafile=here.folder / "east/ca.crt")
        connection = HTTPSConnection("localhost", here.port, context=context)
        connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
        reply = connection.getresponse()
        return reply.status, b"nginx" in reply.read()

    assert status(path) == (404, True)
    assert status("/v1/fleet/pull-messages") == (401, False)


def test_the_loopback_port_serves_only_who_can_read_the_secret(here, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert "LISTEN" not in [
        one.status for one in psutil.Process(here.processes["north"].pid).net_connections()
    ]
    port, authority = (here.folder / "federation" / name for name in ("state/port", "ca.crt"))
    server = f"127.0.0.1:{port.read_text()}"
    with (
        closing(ControlClient(server, authority.read_bytes(), b"guess")) as control,
        pytest.raises(httpx.HTTPStatusError, match="401"),
    ):
        control.start_run(b"", {}, None)
    taken = httpx.post(
        f"https://{server}/v1/runtime/acquire-task",
        headers={"Content-Type": "application/protobuf"},
        verify=ssl.create_default_context(cafile=authority),
    )
    assert taken.status_code == 401


def test_secrets_are_their_owners(here):
    for name in ("federation", *SITES):
        folder = here.folder / name
        keys = [*folder.glob("*.key"), *folder.glob("state/*.key")]
        assert len(keys) == (4 if name == "federation" else 1)
        assert {key.stat().st_mode & 0o777 for key in keys} == {0o600}
        assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.needs("git")
def test_secrets_stay_out_of_git(here):
    here.run("git", "init")
    untracked = here.run("git", "status", "--porcelain", "--untracked-files").stdout
    assert "server.log" in untracked
    assert ".key" not in untracked


def test_sites_are_revoked_invited_and_killed_and_an_interrupted_run_goes_on(here):
    for name in ("north", "south"):
        assert here.run(TWOPFL, "deploy", "revoke", "federation", name).returncode == 0
    here.await_line("north", "Not let in")
    status = here.run(TWOPFL, "deploy", "status", "federation").stdout
    assert ("east: online" in status, "north" in status) == (True, False)
    for name in ("north", "south"):
        here.stop(name)

    add = [TWOPFL, "deploy", "add", "federation", "north"]
    assert "was revoked" in here.run(*add, "--key", "north/site.pub").stdout
    assert here.run(*add).returncode == 0
    shutil.copytree(
        here.folder / "federation/invitations/north", here.folder / "north", dirs_exist_ok=True
    )
    job = here.start_job("out=alone", "rounds=[1,0,0]")
    here.await_line("job", "east joined")
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 130
    assert "resume=true" in here.log("job")
    assert "0 jobs running" in here.deploy("status federation").stdout

    job = here.start("job", TWOPFL, "run", "out=alone", "resume=true")
    here.await_line("job", "east joined")
    here.kill("east")
    here.start_site("north")
    here.start_site("east")
    assert job.wait(300) == 0, here.log("job")
    finished = Finished(here.folder / "alone")
    assert [site.name for site in finished.result.sites] == ["east", "north"]
    assert "east is missing" in here.log("job")
    assert finished.result.missing == []
    assert max(here.folder.glob("east/runs/*/model.safetensors")).read_bytes() == finished.model


def test_a_killed_superlink_takes_the_server_and_its_job_with_it(here):
    job = here.start_job("out=orphan")
    here.await_line("job", "Waiting for")
    started = here.descendants("server")
    here.descendants("server", "deploy.superlink")[0].kill()
    assert (here.processes["server"].wait(60), job.wait(60)) == (1, 1)
    assert "SuperLink was killed" in here.log("server")
    wait_until(lambda: have_ended(started))


@pytest.mark.needs("ip", "unshare")
def test_only_the_coordinator_can_submit_a_run(tmp_path):
    with in_namespaces(tmp_path, ["site"]) as here:
        (at_server, address), (at_site, _) = here.spaces.values()
        own_port = (tmp_path / "federation/state/port").read_text()
        here.environment["FLWR_HOME"] = str(tmp_path)
        (tmp_path / "config.toml").write_text(
            "".join(
                f"[superlink.{name}]\naddress = '{where}'\n"
                f"root-certificates = '{tmp_path}/federation/ca.crt'\n"
                for name, where in (
                    ("proxy", f"{address}:8443"),
                    ("direct", f"{address}:{own_port}"),
                    ("local", f"127.0.0.1:{own_port}"),
                )
            )
        )

        def submitted(connection, inside, *variables):
            words = ["env", *variables, BIN / "flwr", "run", ROOT, connection, "--format", "json"]
            return json.loads(here.run(*words, inside=inside).stdout)["success"]

        assert not submitted("proxy", at_site)
        assert not submitted("direct", at_site)
        assert not submitted("local", at_server)
        assert submitted("twopfl", at_server, "FLWR_HOME=federation/state/flower")
        here.stop("server")
        wait_until(lambda: here.run(TWOPFL, "deploy", "status", "federation").returncode)


@pytest.mark.needs("ip", "unshare")
def test_four_sites_finish_a_masked_private_run_though_one_is_killed(tmp_path):
    names = sorted(path.name for path in four_sites(tmp_path / "data").iterdir())
    with in_namespaces(tmp_path, names) as here:
        for name in names:
            (tmp_path / name / "policy.toml").write_text(
                "require_secure_aggregation = true\nmax_epsilon = 8"
            )
            here.start_site(name)
        words = [*here.provide_backbone(), "privacy.epsilon=8", "recipe.hold_out=0.5"]
        wait_until(lambda: here.deploy("status federation").stdout.count(": online") == 4)
        job = here.start_job(*words, "rounds=[8,0,0]", "out=private", "grace=0")
        here.await_line("job", "round 1/8")
        here.kill("west")
        assert job.wait(240) == 0, here.log("job")
        finished = Finished(tmp_path / "private")
        privacy, rounds = finished.result.privacy, finished.rounds
        assert (privacy.secure_aggregation, privacy.epsilon) == (True, 8)
        assert (rounds[0]["clients"], rounds[-1]["clients"]) == (4, 3)
        assert finished.result.missing == ["west"]

        altered = altered_twopfl(tmp_path / "code")
        assert here.start_job(*words, "out=altered", "grace=0", "wait=5", inside=altered).wait(120)
        assert "north has yet to approve" in here.log("job")
        assert not list(tmp_path.glob("*/imported-*"))
        for name in names:
            audit = here.deploy(f"audit {name} --against private/replies.jsonl")
            assert (audit.returncode, "masked/flat: in" in audit.stdout) == (0, True), audit.stdout
