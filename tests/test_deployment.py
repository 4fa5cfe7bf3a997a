"""Flower's real SuperLink and SuperNodes behind nginx, over TLS."""

import json
import shutil
import signal
import ssl
import subprocess
from http.client import HTTPSConnection

import pytest

from benchmarks.federation import TWOPFL, hosts, namespaces, wait_until
from benchmarks.offline import BIN, ROOT
from tests.conftest import BRIEF, Finished
from tests.folders import three_sites
from twopfl_flwr.host import free_port

SITES = ("east", "north", "south")
JOB = [*BRIEF, "dataset=sites", "dataset.classes=[dark,light,mid]", "dataset.size=8"]
DEPLOYED = [TWOPFL, "run", *JOB, "engine=deployment"]


def start_server(here):
    here.start("server", TWOPFL, "deploy", "server", "federation")
    here.await_line("server", "Serving on")


def start_site(here, name):
    here.start(name, TWOPFL, "deploy", "site", name, "--data", f"data/{name}", "--threads", "1")


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    """North makes its own key. The others are sent theirs."""
    folder = tmp_path_factory.mktemp("deployment")
    three_sites(folder / "data")
    with hosts(folder) as here:
        here.port = free_port()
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
    here.kill("server")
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


def test_ctrl_c_stops_the_job_on_the_server(here):
    job = here.start("job", *DEPLOYED, "out=stopped", "rounds=[99,0,0]")
    here.await_line("job", "Run folder")
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 130
    assert "resume=true" in here.log("job")
    assert "0 jobs running" in here.run(TWOPFL, "deploy", "status", "federation").stdout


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


def test_secrets_are_their_owners_and_stay_out_of_git(here):
    keys = list(here.folder.rglob("*.key"))
    assert len(keys) == 6
    assert not (here.folder / "federation/invitations/north/site.key").exists()
    assert {(key.stat().st_mode & 0o777, key.parent.stat().st_mode & 0o777) for key in keys} == {
        (0o600, 0o700)
    }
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


def test_a_site_cannot_submit_a_run_from_its_namespace(tmp_path):
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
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
