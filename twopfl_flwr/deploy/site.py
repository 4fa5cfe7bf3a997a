"""A site: it stays connected to its server, and answers its messages."""

import logging
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from twopfl_flwr.deploy.fleet import check_clock, migrate, unreachable
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.link import RETRY_SECONDS, Link, NotLetIn
from twopfl_flwr.deploy.processes import TWOPFL, Command, locked
from twopfl_flwr.errors import DeviceError, TwopflError
from twopfl_flwr.flower_internals import HEARTBEAT_SECONDS
from twopfl_flwr.storage import write_whole

log = logging.getLogger(__name__)
# Flower counts a dead node as online for two heartbeats, and refuses its restart until then.
_REFUSED_SECONDS = 4 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class SiteOptions:
    """These go into the node's config, which the server cannot change."""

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

    def command(self, folder: SiteFolder) -> Command:
        """The one that runs this site from any directory."""
        words = [TWOPFL, "deploy", "site", folder.path, "--data", self.data]
        words += ["--device", self.device, "--threads", self.threads]
        if self.partition:
            words += ["--partition", "{}/{}".format(*self.partition)]
        return Command(list(map(str, words)))


def try_device(device: str) -> str:
    """Which device will train. Fails if the one asked for cannot."""
    # In a child process, so that this long-lived one holds no GPU memory, and can still fork.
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
    """Serve until interrupted, or until the server keeps refusing this site."""
    name, refused_since = folder.invitation().name, None
    folder.secure()
    with locked(folder.state):
        log.info("Site %s. What it sends is recorded in %s", name, folder.audit)
        while True:
            folder.connected.unlink(missing_ok=True)
            if _await_server(folder):
                refused_since = None
            migrate(folder)
            try:
                with (link := Link(folder)).online():
                    refused_since = None
                    _serve(link, folder, options)
            except NotLetIn as error:
                check_clock(folder)
                if refused_since is None:
                    refused_since = time.monotonic()
                    log.info("Not let in yet. After a crash, that is normal for half a minute")
                elif time.monotonic() - refused_since > _REFUSED_SECONDS:
                    raise TwopflError(
                        f"The server refuses {name}: it is not registered, was revoked, or is "
                        "running elsewhere. Ask the coordinator."
                    ) from error
            time.sleep(RETRY_SECONDS)


def _serve(link: Link, folder: SiteFolder, options: SiteOptions) -> None:
    from twopfl_flwr.deploy.executor import Executor

    with closing(Executor(link, folder, options.node_config(folder))) as executor:
        write_whole(folder.connected, b"")
        log.info("Connected, and waiting for a job")
        try:
            while True:
                executor.step()
        except NotLetIn:
            log.info("The connection has ended; connecting again")
        except TwopflError:
            raise
        except Exception as error:  # Going offline tells the server not to wait for a reply.
            log.error("A message was lost on its way (%r); connecting again", error)


def _await_server(folder: SiteFolder) -> bool:
    """Wait until the server answers, and return whether any wait was needed."""
    last_reason = None
    while reason := unreachable(folder):
        if reason != last_reason:
            log.info("Waiting for the server: %s", last_reason := reason)
        time.sleep(RETRY_SECONDS)
    return last_reason is not None
