"""Talks to a SuperLink's control API, as `flwr` does. These are internals of the pinned Flower."""

import hashlib
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2 as requests
from flwr.proto.fab_pb2 import Fab
from flwr.proto.federation_config_pb2 import SimulationConfig
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control import ControlHttpClient

from twopfl_flwr.config.compose import CONF_DIR
from twopfl_flwr.deploy.processes import loopback_without_proxy
from twopfl_flwr.errors import TwopflError

_PACKAGE = Path(__file__).resolve().parents[1]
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


def bundle() -> bytes:
    """The package's code and defaults, wherever they are installed, and nothing else."""
    code = {f"twopfl_flwr/{p.relative_to(_PACKAGE).as_posix()}": p for p in _PACKAGE.rglob("*.py")}
    conf = {f"conf/{p.relative_to(CONF_DIR).as_posix()}": p for p in CONF_DIR.rglob("*.yaml")}
    return build_fab_from_files({"pyproject.toml": _APP, **code, **conf})[0]


class Control:
    def __init__(self, client: ControlHttpClient) -> None:
        self._client = client

    def await_start(self, superlink: subprocess.Popen[str], log: Path) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while superlink.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                self._client.ListRuns(requests.ListRunsRequest())
                return
            time.sleep(0.1)
        raise TwopflError(f"Flower's SuperLink did not start:\n{log.read_text()[-2000:]}")

    def nodes(self) -> dict[bytes, NodeInfo]:
        """Registered nodes, by public key."""
        nodes = self._client.ListNodes(requests.ListNodesRequest()).nodes_info
        return {node.public_key: node for node in nodes if node.status != "unregistered"}

    def register_only(self, sites: dict[str, bytes]) -> dict[int, str]:
        """Make these the registered nodes, and return their names by id."""
        ids = {key: node.node_id for key, node in self.nodes().items()}
        for key in ids.keys() - set(sites.values()):
            self._client.UnregisterNode(requests.UnregisterNodeRequest(node_id=ids[key]))
        for key in set(sites.values()) - ids.keys():
            ids[key] = self._client.RegisterNode(
                requests.RegisterNodeRequest(public_key=key)
            ).node_id
        return {ids[key]: name for name, key in sites.items()}

    def start(self, settings: str, simulation: SimulationConfig | None = None) -> int:
        content = bundle()
        request = requests.StartRunRequest(
            fab=Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content),
            override_config=user_config_to_proto({"settings": settings}),
            override_federation_config=simulation,
        )
        return self._client.StartRun(request).run_id

    def log(self, run: int) -> Iterator[str]:
        """Follows the run until it ends."""
        for reply in self._client.StreamLogs(requests.StreamLogsRequest(run_id=run)):
            yield reply.log_output

    def failure(self, run: int) -> str | None:
        status = self._client.ListRuns(requests.ListRunsRequest(run_id=run)).run_dict[run].status
        return None if status.sub_status == "completed" else status.details or status.sub_status

    def unfinished(self) -> list[int]:
        runs = self._client.ListRuns(requests.ListRunsRequest()).run_dict
        return [run for run in runs if runs[run].status.status != "finished"]

    def stop(self, run: int) -> None:
        with suppress(httpx.HTTPStatusError):  # It has just ended by itself.
            self._client.StopRun(requests.StopRunRequest(run_id=run))


@contextmanager
def connect(port: int, authority: Path | None) -> Iterator[Control]:
    """Always on loopback: Flower does not authenticate these calls."""
    os.environ.update(loopback_without_proxy())
    certificate = authority.read_bytes() if authority else None
    client = ControlHttpClient.from_server_address(
        f"127.0.0.1:{port}", not authority, certificate, []
    )
    try:
        yield Control(client)
    except httpx.TransportError as error:
        raise Unreachable(
            "The server has stopped. Start it again with `twopfl deploy server`."
        ) from error
    finally:
        client.close()
