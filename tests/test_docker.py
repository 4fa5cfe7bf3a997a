"""The Compose files, as docker-compose reads them, and their commands as plain processes."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.federation import TWOPFL, Hosts, hosts, wait_until
from benchmarks.offline import ROOT
from tests.conftest import Finished
from tests.folders import class_folders
from twopfl_flwr.host import free_port

COMPOSE = shutil.which("docker-compose")
pytestmark = pytest.mark.needs("docker-compose")


def services(*files, **variables):
    options = [word for file in files for word in ("-f", ROOT / "docker" / file)]
    environment = {f"TWOPFL_{name.upper()}": str(value) for name, value in variables.items()}
    command = [COMPOSE, *options, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env=environment))["services"]


class Containers:
    """A container is a folder of its own, in which each volume is a link."""

    def __init__(self, here):
        self.here, self.started = here, {}

    def up(self, name, service):
        home = self.here.folder / name
        home.mkdir()
        for mount in service["volumes"]:
            source = self.here.folder / "volumes" / mount["source"]
            source /= mount.get("volume", {}).get("subpath", "")
            source.mkdir(parents=True, exist_ok=True)
            place = Path(mount["target"]).relative_to(service.get("working_dir", "/home/twopfl"))
            (home / place).symlink_to(source)
        inside = self.started[name] = Hosts(home, self.here.environment)
        process = inside.start("main", TWOPFL, *service["command"])
        if "healthcheck" in service:
            _, *check = service["healthcheck"]["test"]
            wait_until(lambda: process.poll() or inside.run(*check).returncode == 0)
            assert process.poll() is None, inside.log("main")
        else:
            assert process.wait(300) == 0, inside.log("main")


@pytest.mark.needs("nginx")
def test_the_demonstration_trains(tmp_path):
    demo = services("demo.yaml", host="localhost", port=free_port(), rounds="[1,1,0]")
    with hosts(tmp_path) as here:
        containers = Containers(here)
        for name in ("init", "server", "labelled", "partly", "unlabelled", "job"):
            containers.up(name, demo.pop(name))
    assert not demo
    result = Finished(tmp_path / "volumes/runs/demo").result
    assert [site.type for site in result.sites] == ["I", "II", "III"]
    assert result.scored_on == "test set"
    assert len(list(tmp_path.glob("volumes/federation/invitations/*/runs/*/model.*"))) == 3


@pytest.mark.needs("nginx")
def test_a_site_joins_a_server(tmp_path):
    server = services("server.yaml", host="localhost", port=(port := free_port()))
    invitation, data = tmp_path / "volumes/federation/invitations/a", tmp_path / "images"
    site = services("site.yaml", site=invitation, data=class_folders(data, 2))["site"]
    assert [(p["published"], p["target"]) for p in server["server"]["ports"]] == [(str(port), port)]
    with hosts(tmp_path) as here:
        containers = Containers(here)
        containers.up("init", server["init"])
        containers.up("server", server["server"])
        at_server = containers.started["server"]
        assert at_server.run(TWOPFL, "deploy", "add", "federation", "a").returncode == 0
        containers.up("site", site)
        assert "This site trains on" in containers.started["site"].log("main")
        wait_until(
            lambda: "a: online" in at_server.run(TWOPFL, "deploy", "status", "federation").stdout
        )


def test_every_image_is_a_stage_that_drops_root():
    site = services("site.yaml", "site-gpu.yaml", site="/site", data="/data")["site"]
    stages = re.findall(
        r"(?ms)^FROM base AS (\w+).*?^USER (\w+)$", (ROOT / "docker/Dockerfile").read_text()
    )
    assert stages == [(site["build"]["target"], "twopfl"), ("cpu", "twopfl")]
    assert (site["restart"], site["volumes"][0]["type"]) == ("unless-stopped", "bind")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("files", ["site.yaml", "site.yaml site-gpu.yaml", "server.yaml"])
def test_an_image_is_tagged_as_what_was_built(files, target):
    found = services(*files.split(), site="/site", data="/data", host="a", target=target)
    (built,) = (service for service in found.values() if "build" in service)
    assert built["image"] == f"twopfl:{built['build']['target']}"


def test_a_gpu_site_without_a_gpu_stops_at_its_start(tmp_path):
    site = services("site.yaml", "site-gpu.yaml", site="/site", data="/data")["site"]
    with hosts(tmp_path) as here:
        here.environment["CUDA_VISIBLE_DEVICES"] = ""
        here.run(TWOPFL, "deploy", "init", "server", "--address", "localhost", "--sites", "a")
        (tmp_path / "server/invitations/a").rename(tmp_path / "site")
        refused = here.run(TWOPFL, *site["command"])
    assert refused.returncode == 1
    assert refused.stdout.startswith("Error: --device cuda has no usable GPU")
