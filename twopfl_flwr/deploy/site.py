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
from twopfl_flwr.deploy.fleet import check_clock, unreachable
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.processes import Command, alone_in, flower, open_log, running
from twopfl_flwr.errors import DeviceError, TwopflError
from twopfl_flwr.flower_internals import is_flower_log, reports_connection
from twopfl_flwr.host import free_port
from twopfl_flwr.storage import write_whole

log = logging.getLogger(__name__)
_RETRY_SECONDS = 2
# Flower counts a node that died as online for a minute, and turns away its successor until then.
_REFUSED_SECONDS = 75


@dataclass(frozen=True)
class Offer:
    """What a site brings. All of it goes into its node config, which the server cannot change."""

    data: Path
    partition: tuple[int, int] | None
    device: str
    threads: int


def node_commands(folder: SiteFolder, offer: Offer) -> tuple[Command, Command]:
    """The SuperNode, and the executor that runs what it receives."""
    invitation = folder.invitation()
    folder.secure()
    config: dict[str, str | int] = {
        "name": invitation.name,
        "data": str(offer.data),
        "results": str(folder.path / "runs"),
        "device": offer.device,
        "threads": offer.threads,
    }
    if offer.partition:
        config["partition-id"], config["num-partitions"] = offer.partition
    write_whole(path := folder.state / "node.toml", tomli_w.dumps(config).encode())
    home, port = folder.state / "flower", free_port()
    node = flower(
        "flower-supernode",
        home,
        *("--superlink", invitation.server, "--root-certificates", folder.authority),
        *("--auth-supernode-private-key", folder.key, "--node-config", path),
        *("--isolation", "process", "--host", "127.0.0.1", "--port", port),
    )
    executor = flower(
        sys.executable,
        home,
        *("-P", "-m", "twopfl_flwr.deploy.executor", f"127.0.0.1:{port}", folder.path),
        **{CACHE_VARIABLE: str(folder.state / "decoded")},
    )
    return node, executor


def try_device(device: str) -> None:
    """Say which device will train, or fail if the one asked for cannot."""
    # In a process of its own, or this one would hold PyTorch and GPU memory for good.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            log.info("This site trains on %s", pool.submit(_describe, device).result())
        except DeviceError as error:
            raise TwopflError(
                f"--device {device} has no usable GPU here. Check `nvidia-smi` and that PyTorch "
                f"is a CUDA build, or start the site with --device cpu.\n  {error}"
            ) from error


def _describe(device: str) -> str:
    from twopfl_flwr.learning.devices import describe, select_devices

    return describe(select_devices(device))


def take_part(folder: SiteFolder, offer: Offer) -> None:
    """Until interrupted, or until the server has refused this site for good."""
    invitation = folder.invitation()
    folder.secure()
    refused_since, path = None, folder.state / "site.log"
    with alone_in(folder.state), open_log(path) as own_log:
        log.info("Site %s. Flower's log: %s", invitation.name, path)
        while True:
            if _await_server(folder):
                refused_since = None
            folder.connected.unlink(missing_ok=True)
            if _run_node(*node_commands(folder, offer), own_log, folder.connected):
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
    """Whether it had to wait."""
    told = None
    while reason := unreachable(folder):
        if reason != told:
            log.info("Waiting for the server: %s", told := reason)
        time.sleep(_RETRY_SECONDS)
    return told is not None


def _run_node(
    node_command: Command, executor_command: Command, own_log: IO[str], mark: Path
) -> bool:
    """Whether the server let it in. Our own lines are shown; Flower's go to the log alone."""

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
        write_whole(mark, b"")
        log.info("Connected, and waiting for a job")
        with running(executor_command, subprocess.PIPE) as executor:
            for source in ((lines, False), (executor.stdout, True)):
                threading.Thread(target=relay, args=source, daemon=True).start()
            while node.poll() is None and executor.poll() is None:
                time.sleep(0.2)
    mark.unlink()
    return True
