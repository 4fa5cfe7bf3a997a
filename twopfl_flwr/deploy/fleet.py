"""Requests that a site makes to the server directly, and not through its SuperNode."""

import os
import ssl
import time
from email.utils import parsedate_to_datetime

import httpx

from twopfl_flwr.deploy.credentials import private_key
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.processes import loopback_without_proxy
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.flower_internals import refuses_run

_TIMEOUT_SECONDS = 10
# Flower refuses a clock 5 s fast or 305 s slow. The margin is for the Date header's whole seconds.
_FAST_SECONDS, _SLOW_SECONDS = 3.5, 303.5


def unreachable(folder: SiteFolder) -> str | None:
    """Why the server does not answer, if it does not."""
    server = folder.invitation().server
    try:
        _get(folder)
    except httpx.TransportError as error:
        if "certificate has expired" in str(error) or "not yet valid" in str(error):
            raise TwopflError(
                f"The server's certificate is not valid on {time.strftime('%Y-%m-%d')}, the date "
                "on this machine. Set its clock or, if that is right, ask the coordinator to set "
                "up a new server."
            ) from error
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise TwopflError(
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


def has_ended(folder: SiteFolder, node: int, run: int) -> bool:
    """Whether the run is over. An unreachable server does not count: the network may be down."""
    key = private_key(folder.key.read_bytes())
    try:
        return refuses_run(_url(folder), _tls_context(folder), key, node, run, _TIMEOUT_SECONDS)
    except httpx.TransportError:
        return False


def _get(folder: SiteFolder) -> httpx.Response:
    os.environ.update(loopback_without_proxy())
    return httpx.get(_url(folder), verify=_tls_context(folder), timeout=_TIMEOUT_SECONDS)


def _url(folder: SiteFolder) -> str:
    return f"https://{folder.invitation().server}"


def _tls_context(folder: SiteFolder) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=folder.authority)
