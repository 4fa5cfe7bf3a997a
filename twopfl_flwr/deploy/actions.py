"""What each `twopfl deploy` command does."""

import logging
import os
import shlex
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from twopfl_flwr.config.compose import compose
from twopfl_flwr.deploy import audit_summary
from twopfl_flwr.deploy.approvals import Approvals
from twopfl_flwr.deploy.control import Unreachable
from twopfl_flwr.deploy.fleet import unreachable
from twopfl_flwr.deploy.folders import Address, ServerFolder, SiteFolder
from twopfl_flwr.deploy.processes import is_running, locked
from twopfl_flwr.deploy.server import commands, reach, register, serve
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.host import cores, free_port, require_posix
from twopfl_flwr.layout import PRIVACY
from twopfl_flwr.privacy.accounting import Ledger
from twopfl_flwr.privacy.audit import AuditLog
from twopfl_flwr.privacy.policy import Policy

if TYPE_CHECKING:
    from twopfl_flwr.deploy.site import SiteOptions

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
    from twopfl_flwr.deploy.executor import preload
    from twopfl_flwr.deploy.site import run_site, try_device

    folder, options = _site(arguments)
    Policy.read(folder.path)
    if arguments.print:
        print(options.command(folder))
        return
    preload()
    # Checked at start-up, while someone is there to fix the machine or the data.
    if options.device != "cpu":
        log.info("This site trains on %s", try_device(options.device))
    if not options.partition:
        log.info("%s", overview(options.data))
    run_site(folder, options)


def check(arguments: Namespace) -> None:
    from twopfl_flwr.deploy.readiness import findings

    failed = []
    for finding in findings(*_site(arguments), arguments.classes, arguments.size):
        log.info("%-14s%-9s%s", *finding)
        failed += [finding.subject] * (finding.verdict == "FAILED")
    if failed:
        raise TwopflError(f"This site is not ready. Put right its {listing(failed)}, as above.")
    log.info("This site is ready")


def preview(arguments: Namespace) -> None:
    folder, options = _site(arguments)
    if arguments.job and arguments.settings:
        raise TwopflError("Give --job or settings, not both.")
    if arguments.job:
        settings = Approvals(folder).own_settings(arguments.job)
    else:
        settings = compose(["dataset=sites", "engine=deployment", *arguments.settings])

    from twopfl_flwr.client.node import Node
    from twopfl_flwr.deploy.preview import describe

    # Without a folder, so that nothing is spent or kept there.
    node = Node.from_config(options.node_config(folder), deployed=True)
    node = replace(node, folder=None, policy=Policy.read(folder.path))
    log.info("%s", "\n".join(describe(settings, node)))


def approve(arguments: Namespace) -> None:
    folder = SiteFolder(arguments.folder)
    folder.invitation()
    approvals = Approvals(folder)
    if arguments.withdraw:
        approvals.withdraw(arguments.hash or "")
        log.info("Withdrawn, from the job's next message")
    elif arguments.hash:
        approvals.approve(arguments.hash)
        log.info("Approved. A job that is waiting goes on by itself")
    else:
        for key in (waiting := approvals.waiting()):
            log.info("%s", "\n  ".join(approvals.describe(key)))
        log.info("To approve one, add its hash to this command" if waiting else "Nothing waits")


def audit(arguments: Namespace) -> None:
    folder = SiteFolder(arguments.folder)
    name, own = folder.invitation().name, AuditLog(folder.audit)
    audit_summary.check_chain(own)
    log.info("%s", "\n".join(audit_summary.summarise(own)))
    if spent := audit_summary.spent(Ledger(folder.path / PRIVACY)):
        log.info("%s", spent)
    if arguments.against:
        log.info("%s", audit_summary.reconcile(own, AuditLog(arguments.against), name))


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
        if waiting := Approvals(own).waiting():
            log.info("%d jobs await `twopfl deploy approve`", len(waiting))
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


def _site(arguments: Namespace) -> tuple[SiteFolder, "SiteOptions"]:
    from twopfl_flwr.data.cache import CACHE_VARIABLE
    from twopfl_flwr.deploy.site import SiteOptions

    folder = SiteFolder(arguments.folder)
    folder.invitation()
    os.environ[CACHE_VARIABLE] = str(folder.cache)  # Decoded images stay in the site's folder.
    threads = arguments.threads or cores()
    return folder, SiteOptions(arguments.data, arguments.partition, arguments.device, threads)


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
