"""What a site asks of the server before it is let in."""

import hashlib
import os
import ssl
import time
from email.utils import parsedate_to_datetime

import httpx

from twopfl_flwr.deploy.credentials import public_half
from twopfl_flwr.deploy.folders import Membership, SiteFolder
from twopfl_flwr.deploy.processes import loopback_without_proxy
from twopfl_flwr.errors import TwopflError

VERSION_PATH = "/twopfl/version"
_TIMEOUT_SECONDS = 10
# Flower refuses a clock 5 s fast or 305 s slow. The margin is for the Date header's whole seconds.
_FAST_SECONDS, _SLOW_SECONDS = 3.5, 303.5


class BadCertificate(TwopflError):
    pass


def unreachable(folder: SiteFolder) -> str | None:
    """Why the server does not answer, if it does not."""
    server = folder.invitation().server
    try:
        _get(folder)
    except httpx.TransportError as error:
        if "certificate has expired" in str(error) or "not yet valid" in str(error):
            raise BadCertificate(
                f"The server's certificate is not valid on {time.strftime('%Y-%m-%d')}, the date "
                "on this machine. Set its clock or, if that is right, ask the coordinator to set "
                "up a new server."
            ) from error
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise BadCertificate(
                f"{server} is not the server that invited this site ({error}). Ask the coordinator "
                "for a new invitation, or exempt it from a proxy that inspects TLS."
            ) from error
        return f"{server} does not answer ({error})"
    return None


def check_clock(folder: SiteFolder) -> None:
    """Raise if the clock is wrong, since Flower's own error is the same as for a wrong key."""
    before = time.time()
    try:
        theirs = parsedate_to_datetime(_get(folder).headers["date"]).timestamp()
    except (httpx.TransportError, KeyError, ValueError):
        return
    # Lower bounds, which hold however long the request took.
    ahead, behind = before - (theirs + 1), theirs - time.time()
    if ahead > _FAST_SECONDS or behind > _SLOW_SECONDS:
        seconds, side = (ahead, "ahead of") if ahead > 0 else (behind, "behind")
        raise TwopflError(
            f"The server refuses this site, whose clock is about {seconds + 0.5:,.0f} s {side} "
            "the server's. Set it, as with `timedatectl set-ntp true`, and start the site again. "
            "If it is right, ask the coordinator to set the server's."
        )


def membership_path(public_key: str) -> str:
    """By key and not by name, so that a stranger cannot learn who takes part."""
    return f"/twopfl/sites/{hashlib.sha256(public_key.encode()).hexdigest()}"


def migrate(folder: SiteFolder) -> None:
    """A folder in format 1 gets its membership, once, from the server that its ca.crt names."""
    if folder.has_membership:
        return
    if not (text := _notice(folder, membership_path(public_half(folder.key.read_bytes())))):
        raise TwopflError(
            f"{folder.path} lacks membership.json, and the server does not offer it. Ask the "
            "coordinator to upgrade and restart the server, or to send the invitation again."
        )
    folder.save_membership(Membership.model_validate_json(text))


def server_version(folder: SiteFolder) -> str | None:
    """The hash of the twopfl that the server was started with. The first release gave none."""
    return _notice(folder, VERSION_PATH)


def _notice(folder: SiteFolder, path: str) -> str | None:
    """It comes in hex, which needs no escaping in nginx's config."""
    try:
        return bytes.fromhex(_get(folder, path).raise_for_status().text).decode()
    except (httpx.HTTPError, ValueError):
        return None


def _get(folder: SiteFolder, path: str = "") -> httpx.Response:
    os.environ.update(loopback_without_proxy())
    return httpx.get(url(folder) + path, verify=tls_context(folder), timeout=_TIMEOUT_SECONDS)


def url(folder: SiteFolder) -> str:
    return f"https://{folder.invitation().server}"


def tls_context(folder: SiteFolder) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=folder.authority)
    except ssl.SSLError as error:
        raise BadCertificate(f"{folder.authority} is damaged. Copy it again.") from error
