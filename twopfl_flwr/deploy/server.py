"""The coordinator's server: Flower's SuperLink on loopback, and nginx facing the sites."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import tomli_w
import yaml
from filelock import FileLock

from twopfl_flwr.deploy import proxy
from twopfl_flwr.deploy.control import Control, Unreachable, connect
from twopfl_flwr.deploy.folders import FOLDER_VARIABLE, OWNER_ONLY, ServerFolder
from twopfl_flwr.deploy.processes import Command, is_running, locked, open_log, running
from twopfl_flwr.deploy.superlink import superlink_command
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.flower_internals import cli_credentials
from twopfl_flwr.host import free_port
from twopfl_flwr.storage import write_whole

log = logging.getLogger(__name__)


def commands(folder: ServerFolder, listen: str | None, port: int) -> tuple[Command, Command]:
    """The commands for the SuperLink and nginx.

    The SuperLink keeps its state in memory, so that a restart leaves no unfinished job behind.
    """
    folder.complete()
    superlink = superlink_command(
        folder.state / "flower",
        folder.secret(),
        *("--host", "127.0.0.1", "--port", port),
        *("--ssl-ca-certfile", folder.authority),
        *("--ssl-certfile", folder.certificate, "--ssl-keyfile", folder.key),
        "--enable-supernode-auth",
        "--disable-runtime-dependency-installation",
        **{FOLDER_VARIABLE: str(folder.path)},
    )
    nginx = proxy.command(folder, listen, port)
    folder.save_port(port)
    # Lets the `flwr` command reach this server, if FLWR_HOME is set to state/flower.
    connection = {"address": f"127.0.0.1:{port}", "root-certificates": str(folder.authority)}
    config = {"superlink": {"default": "twopfl", "twopfl": connection}}
    write_whole(folder.state / "flower/config.toml", tomli_w.dumps(config).encode())
    credentials = yaml.safe_dump(
        cli_credentials(connection["address"], folder.secret().read_bytes())
    )
    write_whole(folder.state / "flower/credentials.yaml", credentials.encode(), OWNER_ONLY)
    return superlink, nginx


def serve(folder: ServerFolder, listen: str | None) -> None:
    """Run until interrupted, or until the SuperLink or nginx fails."""
    address = folder.address()
    folder.secure()
    path = folder.state / "server.log"
    with locked(folder.state), open_log(path) as output:
        flower_command, nginx_command = commands(folder, listen, free_port())
        # SIGKILL, as it has no state to save and outlasts SIGTERM while it streams a job's log.
        with running(flower_command, output, signal.SIGKILL) as superlink:
            with _connect(folder) as control:
                control.await_start(superlink, path)
                register(folder, control)
            # nginx starts after registration, or a site that connects early would be refused.
            with running(nginx_command, output) as nginx:
                while nginx.poll() is None and not _has_pid(folder, nginx.pid):
                    time.sleep(0.05)
                if nginx.poll() is None:
                    sites = listing(folder.sites()) or "none yet"
                    log.info("Serving on %s. Sites: %s. Flower's log: %s", address, sites, path)
                while superlink.poll() is None and nginx.poll() is None:
                    time.sleep(0.2)
                failed = "Flower's SuperLink" if nginx.poll() is None else "nginx"
                if -signal.SIGKILL in (superlink.poll(), nginx.poll()):
                    raise TwopflError(
                        f"{failed} was killed, perhaps for lack of memory. Start the server again, "
                        "and resume any job."
                    )
    last_line = path.read_text().strip().rpartition("\n")[2]
    raise TwopflError(f"{failed} stopped. Its log, {path}, ends: {last_line}")


def register(folder: ServerFolder, control: Control) -> None:
    with FileLock(folder.state / "register.lock"):
        folder.save_nodes(control.register_only(folder.sites()))


@contextmanager
def reach(folder: ServerFolder) -> Iterator[Control]:
    folder.address()
    with ExitStack() as stack:
        try:
            control = stack.enter_context(_connect(folder))
            control.nodes()
        except Unreachable as error:
            state = "has not finished starting" if is_running(folder.state) else "is not running"
            raise Unreachable(
                f"The server {state}. Start it with `twopfl deploy server {folder.path}`."
            ) from error
        yield control


def _connect(folder: ServerFolder) -> AbstractContextManager[Control]:
    if not (port := folder.port()):
        raise Unreachable
    return connect(port, folder.authority, folder.secret())


def _has_pid(folder: ServerFolder, pid: int) -> bool:
    """nginx writes its pid file once it is listening."""
    path = folder.state / "nginx.pid"
    return path.exists() and path.read_text().strip() == str(pid)
