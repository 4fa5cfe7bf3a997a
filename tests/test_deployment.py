"""Flower's real SuperLink and SuperNodes behind nginx, over TLS."""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
from http.client import HTTPSConnection
from pathlib import Path

import psutil
import pytest

from benchmarks.federation import TWOPFL, hosts, namespaces, wait_until
from benchmarks.offline import BIN, ROOT
from tests.conftest import BRIEF, Finished
from tests.folders import three_sites, tiny_backbone
from twopfl_flwr.data import cache
from twopfl_flwr.host import free_port

SITES = ("east", "north", "south")
JOB = [*BRIEF, "dataset=sites", "dataset.classes=[dark,light,mid]", "dataset.size=8"]
DEPLOYED = [TWOPFL, "run", *JOB, "engine=deployment"]
ENDLESS = ["recipe.min_steps=9999999", "recipe.max_steps=9999999"]
# Each is a sitecustomize.py. This one cuts short a SuperNode's 3 s between polls, and its back-off.
SHORT_SLEEPS = """
import sys, time

if any(word.endswith("flower-supernode") for word in sys.orig_argv):
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.4))
"""
# This one sets the two clocks that a site reads a minute fast.
FAST_CLOCK = """
import datetime, time, types
from flwr.supercore import date

true_time = time.time
time.time = lambda: true_time() + 60
clock = types.SimpleNamespace(now=lambda tz: datetime.datetime.fromtimestamp(time.time(), tz))
date.datetime = types.SimpleNamespace(**vars(datetime) | {"datetime": clock})
"""
pytestmark = pytest.mark.needs("nginx")


def python_path(folder, sitecustomize):
    (folder / "sitecustomize.py").write_text(sitecustomize)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def start_server(here):
    here.start("server", TWOPFL, "deploy", "server", "federation")
    here.await_line("server", "Serving on")


def start_site(here, name):
    options = ["--data", f"data/{name}", "--device", "cpu", "--threads", "1"]
    here.start(name, TWOPFL, "deploy", "site", name, *options)


def workers(here, name):
    return here.descendants(name, "deploy.executor")[1:]


def start_endless_round(here, out):
    job = here.start("job", *DEPLOYED, *ENDLESS, f"out={out}")
    here.await_line("job", "Run folder")
    wait_until(lambda: workers(here, "north") and workers(here, "south"))
    return job


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    """North makes its own key. The others are sent theirs."""
    folder = tmp_path_factory.mktemp("deployment")
    three_sites(folder / "data")
    with hosts(folder) as here:
        here.port = free_port()
        here.environment["PYTHONPATH"] = python_path(tmp_path_factory.mktemp("site"), SHORT_SLEEPS)
        # A web proxy, which nothing on loopback may use.
        here.environment |= dict.fromkeys(
            ["http_proxy", "https_proxy"], f"http://127.0.0.1:{free_port()}"
        )
        here.environment |= {"no_proxy": "", "NO_PROXY": ""}
        for words in (
            f"init federation --address localhost:{here.port} --sites east south",
            "key north",
            "add federation north --key north/site.pub",
        ):
            done = here.run(TWOPFL, "deploy", *words.split())
            assert done.returncode == 0, done.stdout
        for name in SITES:
            shutil.copytree(
                folder / "federation/invitations" / name, folder / name, dirs_exist_ok=True
            )
        start_server(here)
        for name in SITES:
            start_site(here, name)
        yield here


def test_a_killed_server_resumes_to_the_model_of_a_simulation(here, run):
    job = here.start("job", *DEPLOYED, "out=whole")
    here.await_line("job", "round 2/6")
    here.processes["server"].kill()  # It alone: what it started must end by itself.
    assert job.wait(60) == 1
    assert "The server has stopped" in here.log("job")

    start_server(here)
    resumed = here.run(TWOPFL, "run", "out=whole", "resume=true")
    assert resumed.returncode == 0, resumed.stdout
    assert "Resuming after round" in resumed.stdout
    assert "Accuracy on the sites' held-out labels" in resumed.stdout

    deployed, simulated = (
        Finished(here.folder / "whole"),
        run(*JOB, f"dataset.root={here.folder}/data"),
    )
    assert deployed.model == simulated.model
    assert [record["round"] for record in deployed.rounds] == [1, 2, 3, 4, 5, 6]
    assert deployed.result.sites == simulated.result.sites
    assert [site.type for site in deployed.result.sites] == ["III", "I", "II"]
    for name in SITES:
        (kept,) = (here.folder / name).glob("runs/*/model.safetensors")
        assert kept.read_bytes() == deployed.model
        assert kept.with_name("suggested-labels.csv").exists() == (name != "north")


def test_sites_get_the_backbone_once_and_train_the_model_of_a_simulation(here, run):
    backbone = tiny_backbone(Path(here.environment["HOME"], ".cache/twopfl/decoded"))
    job = [*backbone, "rounds=[1,1,0]"]
    deployed = here.run(*DEPLOYED, *job, "out=pretrained")
    assert deployed.returncode == 0, deployed.stdout
    assert deployed.stdout.count("Sending the backbone") == len(SITES)

    tiny_backbone(cache.home())
    simulated = run(*JOB, *job, f"dataset.root={here.folder}/data")
    assert Finished(here.folder / "pretrained").model == simulated.model
    for name in SITES:
        assert len(list((here.folder / name).rglob("backbones/*"))) == 1
        own = simulated.folder / "sites" / name / "model.safetensors"
        kept = max((here.folder / name).glob("runs/*/model.safetensors"))
        assert kept.read_bytes() == (own.read_bytes() if own.exists() else simulated.model)


def test_a_killed_site_is_named_and_comes_back_unaided(here):
    job = here.start("job", *DEPLOYED, "out=broken", "rounds=[1,2,1]", "timeout=20")
    here.await_line("job", "Run folder")
    here.kill("east")
    start_site(here, "east")
    assert job.wait(300) == 0, here.log("job")
    finished = Finished(here.folder / "broken")
    assert finished.rounds[1]["missing"] == ["east"]
    assert "east is missing" in here.log("job")
    assert finished.result.missing == []
    assert max(here.folder.glob("east/runs/*/model.safetensors")).read_bytes() == finished.model


def test_other_class_names_stop_the_run_and_stay_at_the_site(here):
    refused = here.run(*DEPLOYED, "out=refused", "dataset.classes=[dark,light]")
    assert refused.returncode == 1
    assert "north has 1" in refused.stdout
    assert "Traceback" not in refused.stdout
    assert "'mid'" not in refused.stdout + (here.folder / "federation/state/server.log").read_text()
    here.await_line("north", "'mid'")


def test_a_killed_worker_is_explained_and_deploy_stop_ends_the_others(here):
    job = start_endless_round(here, "stopped")
    workers(here, "north")[0].kill()
    here.await_line("north", "worker was killed, most likely for lack of memory")
    here.await_line("job", "north is missing: its worker was killed")

    assert "Stopped 1 jobs" in here.run(TWOPFL, "deploy", "stop", "federation").stdout
    assert job.wait(60) == 1
    assert "resume=true" in here.log("job")
    here.await_line("south", "this site has stopped working on it")
    wait_until(lambda: not workers(here, "south"))


def test_ctrl_c_stops_the_job_on_the_server_and_at_the_sites(here):
    job = start_endless_round(here, "interrupted")
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 130
    assert "resume=true" in here.log("job")
    assert "0 jobs running" in here.run(TWOPFL, "deploy", "status", "federation").stdout
    wait_until(lambda: not any(workers(here, name) for name in SITES))


def test_a_site_with_a_wrong_clock_is_told_so(here, tmp_path):
    fast = ["env", f"PYTHONPATH={python_path(tmp_path, FAST_CLOCK)}"]
    site = [TWOPFL, "deploy", "site", "federation/invitations/west", "--data", "data/east"]
    here.run(TWOPFL, "deploy", "add", "federation", "west")
    refused = here.run(*site, "--device", "cpu", inside=fast)
    here.run(TWOPFL, "deploy", "revoke", "federation", "west")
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


def test_secrets_are_their_owners(here):
    keys = list(here.folder.rglob("*.key"))
    assert len(keys) == 8
    assert not (here.folder / "federation/invitations/north/site.key").exists()
    assert {(key.stat().st_mode & 0o777, key.parent.stat().st_mode & 0o777) for key in keys} == {
        (0o600, 0o700)
    }


@pytest.mark.needs("git")
def test_secrets_stay_out_of_git(here):
    here.run("git", "init")
    untracked = here.run("git", "status", "--porcelain", "--untracked-files").stdout
    assert "server.log" in untracked
    assert ".key" not in untracked


def test_a_revoked_site_is_shut_out_and_a_run_without_labels_stops_resumably(here):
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
    stopped = here.run(*DEPLOYED, "out=alone", "rounds=[1,0,0]", "grace=1", "wait=2")
    assert stopped.returncode == 1
    assert "no site with labels is here. Missing: north" in stopped.stdout

    start_site(here, "north")
    resumed = here.run(TWOPFL, "run", "out=alone", "resume=true", "wait=100", "grace=100")
    assert resumed.returncode == 0, resumed.stdout
    assert [site.name for site in Finished(here.folder / "alone").result.sites] == ["east", "north"]


def test_a_killed_superlink_takes_the_server_and_its_job_with_it(here):
    job = here.start("job", *DEPLOYED, "out=orphan")
    here.await_line("job", "Waiting for")
    started = here.descendants("server")
    here.descendants("server", "flower-superlink")[0].kill()
    assert (here.processes["server"].wait(60), job.wait(60)) == (1, 1)
    assert "SuperLink was killed" in here.log("server")
    wait_until(lambda: have_ended(started))


@pytest.mark.needs("ip", "unshare")
def test_a_site_cannot_submit_a_run_from_its_namespace(tmp_path):
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs the right to make network namespaces")
    with namespaces(["server", "site"]) as spaces, hosts(tmp_path) as here:
        (at_server, address), (at_site, _) = spaces.values()
        here.run(TWOPFL, "deploy", "init", "federation", "--address", address)
        here.start("server", TWOPFL, "deploy", "server", "federation", inside=at_server)
        here.await_line("server", "Serving on")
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

        def submitted(connection, inside):
            words = [BIN / "flwr", "run", ROOT, connection, "--format", "json"]
            return json.loads(here.run(*words, inside=inside).stdout)["success"]

        assert not submitted("proxy", at_site)
        assert not submitted("direct", at_site)
        assert submitted("local", at_server)
        here.stop("server")
        wait_until(lambda: here.run(TWOPFL, "deploy", "status", "federation").returncode)
