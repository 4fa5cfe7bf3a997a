"""A site: Flower's SuperNode, started again whenever it stops."""

import logging
import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import tomli_w

from twopfl_flwr.data.cache import CACHE_VARIABLE
from twopfl_flwr.deploy.fleet import check_clock, migrate, unreachable
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.processes import Command, flower, locked, open_log, running
from twopfl_flwr.errors import DeviceError, TwopflError
from twopfl_flwr.flower_internals import SECRET_FLAG, is_flower_log, reports_connection
from twopfl_flwr.host import free_port
from twopfl_flwr.storage import write_whole

log = logging.getLogger(__name__)
_RETRY_SECONDS = 2
# Flower counts a dead node as online for a minute, and refuses its restart until then.
_REFUSED_SECONDS = 75


@dataclass(frozen=True)
class SiteOptions:
    """These go into the SuperNode's node config, which the server cannot change."""

    data: Path
    partition: tuple[int, int] | None
    device: str
    threads: int

    def node_config(self, folder: SiteFolder) -> dict[str, str | int]:
        config: dict[str, str | int] = {
            "name": folder.invitation().name,
            "data": str(self.data),
            "results": str(folder.path / "runs"),
            "device": self.device,
            "threads": self.threads,
        }
        if self.partition:
            config["partition-id"], config["num-partitions"] = self.partition
        return config


def node_commands(folder: SiteFolder, options: SiteOptions) -> tuple[Command, Command]:
    """The commands for the SuperNode, and for the executor that runs its messages."""
    invitation = folder.invitation()
    folder.secure()
    migrate(folder)
    folder.membership()
    config = options.node_config(folder)
    write_whole(path := folder.state / "node.toml", tomli_w.dumps(config).encode())
    home, port = folder.state / "flower", free_port()
    node = flower(
        "flower-supernode",
        home,
        *("--superlink", invitation.server, "--root-certificates", folder.authority),
        *("--auth-supernode-private-key", folder.key, "--node-config", path),
        *("--isolation", "process", "--host", "127.0.0.1", "--port", port),
        *(SECRET_FLAG, folder.secret()),
    )
    executor = flower(
        sys.executable,
        home,
        *("-P", "-m", "twopfl_flwr.deploy.executor", f"127.0.0.1:{port}", folder.path),
        **{CACHE_VARIABLE: str(folder.cache)},
    )
    return node, executor


def try_device(device: str) -> str:
    """Which device will train. Fails if the one asked for cannot."""
    # In a child process, so that this long-lived one holds neither PyTorch nor GPU memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_describe, device).result()
        except DeviceError as error:
            raise TwopflError(
                f"--device {device} has no usable GPU here. Check `nvidia-smi` and that PyTorch "
                f"is a CUDA build, or start the site with --device cpu.\n  {error}"
            ) from error


def _describe(device: str) -> str:
    from twopfl_flwr.learning.devices import describe, select_devices

    return describe(select_devices(device))


def run_site(folder: SiteFolder, options: SiteOptions) -> None:
    """Keep the SuperNode running until interrupted, or until the server keeps refusing it."""
    invitation = folder.invitation()
    folder.secure()
    refused_since, path = None, folder.state / "site.log"
    with locked(folder.state), open_log(path) as own_log:
        log.info("Site %s. Flower's log: %s", invitation.name, path)
        while True:
            if _await_server(folder):
                refused_since = None
            folder.connected.unlink(missing_ok=True)
            if _run_node(*node_commands(folder, options), own_log, folder.connected):
                refused_since = None
                log.info("The connection has ended; connecting again")
            else:
                check_clock(folder)
                if refused_since is None:
                    refused_since = time.monotonic()
                    log.info("Not let in yet. After a crash, that is normal for a minute")
                elif time.monotonic() - refused_since > _REFUSED_SECONDS:
                    raise TwopflError(
                        f"The server refuses {invitation.name}: it is not registered, was revoked, "
                        f"or is running elsewhere. Ask the coordinator, and see {path}."
                    )
            time.sleep(_RETRY_SECONDS)


def _await_server(folder: SiteFolder) -> bool:
    """Wait until the server answers, and return whether any wait was needed."""
    last_reason = None
    while reason := unreachable(folder):
        if reason != last_reason:
            log.info("Waiting for the server: %s", last_reason := reason)
        time.sleep(_RETRY_SECONDS)
    return last_reason is not None


def _run_node(
    node_command: Command, executor_command: Command, own_log: IO[str], marker: Path
) -> bool:
    """Run the SuperNode and executor until one exits, and return whether the node connected.

    All their output goes to the log file. The app's own lines are also shown.
    """

    def relay(lines: Iterable[str], show: bool) -> None:
        for line in lines:
            # Even on a full disk the pipe must be drained, or its writer would hang.
            with suppress(OSError, ValueError):
                own_log.write(line)
            if show and line.strip() and not is_flower_log(line):
                log.info("%s", line.rstrip())

    with running(node_command, subprocess.PIPE) as node:
        lines = iter(node.stdout or ())
        for line in lines:
            relay([line], False)
            if reports_connection(line):
                break
        else:
            return False
        write_whole(marker, b"")
        log.info("Connected, and waiting for a job")
        with running(executor_command, subprocess.PIPE) as executor:
            for source in ((lines, False), (executor.stdout, True)):
                threading.Thread(target=relay, args=source, daemon=True).start()
            while node.poll() is None and executor.poll() is None:
                time.sleep(0.2)
    marker.unlink()
    return True
