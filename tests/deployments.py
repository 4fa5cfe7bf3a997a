"""Starts a real server and its sites, on loopback or each in a network namespace."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.federation import TWOPFL, Hosts, namespaces
from benchmarks.offline import flower_environment
from tests.conftest import BRIEF
from tests.folders import tiny_backbone
from twopfl_flwr.privacy.audit import AuditLog

JOB = [*BRIEF, "dataset=sites", "dataset.classes=[dark,light,mid]", "dataset.size=8"]


class Deployment(Hosts):
    """The server's folder is federation/. A site's is NAME/, and its images are in data/NAME."""

    def __init__(self, folder, environment, spaces=None):
        super().__init__(folder, environment)
        self.environment.pop("TWOPFL_CACHE", None)
        self.spaces = spaces or {}

    def at(self, host):
        """The words that run a command on that host."""
        return self.spaces[host][0] if self.spaces else []

    def deploy(self, words, inside=()):
        return self.run(TWOPFL, "deploy", *words.split(), inside=inside or self.at("server"))

    def start_server(self):
        self.start("server", TWOPFL, "deploy", "server", "federation", inside=self.at("server"))
        self.await_line("server", "Serving on")

    def start_site(self, name):
        options = ["--data", f"data/{name}", "--device", "cpu", "--threads", "1"]
        self.start(name, TWOPFL, "deploy", "site", name, *options, inside=self.at(name))

    def start_job(self, *words, inside=()):
        words = [TWOPFL, "run", *JOB, "engine=deployment", *words]
        return self.start("job", *words, inside=[*self.at("server"), *inside])

    def provide_backbone(self):
        """Returns the settings that choose it."""
        return tiny_backbone(Path(self.environment["HOME"], ".cache/twopfl/decoded"))

    def audit(self, name):
        return list(AuditLog(self.folder / name / "audit.jsonl").entries())

    @contextmanager
    def policy(self, name, text):
        (path := self.folder / name / "policy.toml").write_text(text)
        try:
            yield
        finally:
            path.unlink()


@contextmanager
def on_loopback(folder):
    with flower_environment() as environment:
        yield Deployment(folder, environment)


@contextmanager
def in_namespaces(folder, sites):
    """The server is running, and each site has its invitation."""
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs the right to make network namespaces")
    with namespaces(["server", *sites]) as spaces, flower_environment() as environment:
        here = Deployment(folder, environment, spaces)
        here.deploy(f"init federation --address {spaces['server'][1]} --sites {' '.join(sites)}")
        for name in sites:
            (folder / "federation/invitations" / name).rename(folder / name)
        here.start_server()
        yield here
