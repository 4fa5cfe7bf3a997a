"""What each `twopfl deploy` command does."""

import logging
import shlex
from argparse import Namespace
from contextlib import suppress

from twopfl_flwr.deploy.control import Unreachable
from twopfl_flwr.deploy.fleet import unreachable
from twopfl_flwr.deploy.folders import Address, ServerFolder, SiteFolder
from twopfl_flwr.deploy.processes import is_running, locked
from twopfl_flwr.deploy.server import commands, reach, register, serve
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import cores, free_port, require_posix

log = logging.getLogger(__name__)


def init(arguments: Namespace) -> None:
    folder = ServerFolder(arguments.folder)
    folder.create(Address.parse(arguments.address))
    for name in arguments.sites:
        if name not in folder.sites():
            _invite(folder, name, None)
    _update_server(folder)
    log.info("Start the server with: twopfl deploy server %s", shlex.quote(str(folder.path)))


def key(arguments: Namespace) -> None:
    folder = SiteFolder(arguments.folder)
    folder.make_key()
    log.info(
        "Send %s to the coordinator, and copy the invitation that comes back into %s",
        *(folder.public_key, folder.path),
    )


def add(arguments: Namespace) -> None:
    try:
        public = arguments.key.read_bytes() if arguments.key else None
    except OSError as error:
        raise TwopflError(f"Cannot read {arguments.key} ({error.strerror}).") from error
    folder = ServerFolder(arguments.folder)
    _invite(folder, arguments.name, public)
    _update_server(folder)


def revoke(arguments: Namespace) -> None:
    folder = ServerFolder(arguments.folder)
    folder.revoke(arguments.name)
    if _update_server(folder):
        log.info("%s is revoked", arguments.name)
    elif is_running(folder.state):
        raise TwopflError(f"The server does not answer. Restart it to shut {arguments.name} out.")
    else:
        log.info("No server is running. %s is revoked from its next start", arguments.name)


def server(arguments: Namespace) -> None:
    require_posix("A server")
    folder = ServerFolder(arguments.folder)
    listen = Address.parse(arguments.listen).host if arguments.listen else None
    if not arguments.print:
        serve(folder, listen)
        return
    address = folder.address()
    folder.secure()
    with locked(folder.state):
        superlink, nginx = commands(folder, listen, folder.port() or free_port())
    register_sites = shlex.join(
        ["twopfl", "deploy", "init", str(folder.path), "--address", str(address)]
    )
    reminder = "# Each time that has started, register the sites:"
    print(superlink, reminder, register_sites, nginx, sep="\n")


def site(arguments: Namespace) -> None:
    require_posix("A site")
    from twopfl_flwr.data.check import overview
    from twopfl_flwr.deploy.site import SiteOptions, node_commands, run_site, try_device

    folder = SiteFolder(arguments.folder)
    folder.invitation()
    options = SiteOptions(
        arguments.data, arguments.partition, arguments.device, arguments.threads or cores()
    )
    if arguments.print:
        print(*node_commands(folder, options), sep="\n")
        return
    # Checked at start-up, while someone is there to fix the machine or the data.
    if options.device != "cpu":
        try_device(options.device)
    if not options.partition:
        log.info("%s", overview(options.data))
    run_site(folder, options)


def status(arguments: Namespace) -> None:
    """Fails unless all is up, and so serves as a health check."""
    if (own := SiteFolder(arguments.folder)).is_site:
        name = own.invitation().name
        if not is_running(own.state):
            raise TwopflError(f"{name} is not running. Start it with `twopfl deploy site`.")
        if reason := unreachable(own):
            raise TwopflError(f"{name} is running, but {reason}.")
        if not own.connected.exists():
            raise TwopflError(f"{name} is running, but the server has not let it in.")
        log.info("%s is connected", name)
        return

    folder = ServerFolder(arguments.folder)
    with reach(folder) as control:
        nodes, jobs = control.nodes(), len(control.unfinished())
    log.info("Serving on %s; %d jobs running", folder.address(), jobs)
    for name, public in folder.sites().items():
        online = public in nodes and nodes[public].online
        log.info("  %s: %s", name, "online" if online else "offline")


def stop(arguments: Namespace) -> None:
    with reach(ServerFolder(arguments.folder)) as control:
        for run in (runs := control.unfinished()):
            control.stop(run)
    log.info("Stopped %d jobs. Each can be resumed", len(runs))


def _invite(folder: ServerFolder, name: str, public: bytes | None) -> None:
    invitation = folder.add(name, public)
    care = "" if public else " It holds the site's private key, so send it safely."
    log.info("Give the folder %s to %s.%s", invitation.path, name, care)


def _update_server(folder: ServerFolder) -> bool:
    """Register the sites with a running server, and return whether it answered.

    A server that is down reads them when it starts.
    """
    if folder.port():
        with suppress(Unreachable), reach(folder) as control:
            register(folder, control)
            return True
    return False
