"""Starts jobs and registers sites through a SuperLink's control API."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.deploy.code import Code
from twopfl_flwr.deploy.processes import loopback_without_proxy
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.flower_internals import ControlClient, Simulation, build_bundle

_START_SECONDS = 120
_APP = b"""
[project]
name = "twopfl-flwr"
version = "1.0.0"
description = "The job that `twopfl run` sends"

[tool.flwr.app]
publisher = "twopfl"

[tool.flwr.app.components]
serverapp = "twopfl_flwr.server_app:app"
clientapp = "twopfl_flwr.client_app:app"

[tool.flwr.app.config]
settings = ""
"""


class Unreachable(TwopflError):
    pass


class Control(ControlClient):
    def await_start(self, superlink: subprocess.Popen[str], log: Path) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while superlink.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                self.unfinished()
                return
            time.sleep(0.1)
        raise TwopflError(f"Flower's SuperLink did not start:\n{log.read_text()[-2000:]}")

    def register_only(self, sites: dict[str, bytes]) -> dict[int, str]:
        """Make these the registered nodes, and return their names by id."""
        ids = {key: node.id for key, node in self.nodes().items()}
        for key in ids.keys() - set(sites.values()):
            self.unregister(ids[key])
        for key in set(sites.values()) - ids.keys():
            ids[key] = self.register(key)
        return {ids[key]: name for name, key in sites.items()}

    def start(self, settings: Settings, code: Code, simulation: Simulation | None = None) -> int:
        bundle = build_bundle({"pyproject.toml": _APP, **code.files})
        return self.start_run(bundle, {"settings": settings.model_dump_json()}, simulation)


@contextmanager
def connect(port: int, authority: Path | None, secret: Path) -> Iterator[Control]:
    os.environ.update(loopback_without_proxy())
    certificate = authority.read_bytes() if authority else None
    try:
        with closing(Control(f"127.0.0.1:{port}", certificate, secret.read_bytes())) as control:
            yield control
    except httpx.TransportError as error:
        raise Unreachable(
            "The server has stopped. Start it again with `twopfl deploy server`."
        ) from error
