"""`twopfl deploy check`: whether a site can take part, and the fix for each thing that fails."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509

from twopfl_flwr.data.check import Check
from twopfl_flwr.deploy import fleet
from twopfl_flwr.deploy.code import installed
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.gate import size
from twopfl_flwr.deploy.site import SiteOptions, try_device
from twopfl_flwr.errors import DataProblems, TwopflError
from twopfl_flwr.privacy.policy import Policy, Refusal

_LEAST_FREE_GB = 1  # For a backbone, features and models, beside the decoded images.
_LEAST_DAYS = 30


class Finding(NamedTuple):
    subject: str
    verdict: str  # ok, FAILED or skipped
    text: str


def findings(
    folder: SiteFolder, options: SiteOptions, classes: Sequence[str] | None, side: int | None
) -> Iterator[Finding]:
    yield (reached := _try("reachability", _reachability, folder))
    yield (trusted := _after(reached, "certificate", _certificate, folder))
    yield _after(trusted, "clock", _clock, folder)
    yield _after(trusted, "version", _version, folder)
    yield _try("policy", _policy, folder)
    yield _try("data", _data, options, classes, side)
    yield _try("disk", _disk, folder)  # After the data, which the cache now holds.
    yield _try("device", try_device, options.device)


def _try(subject: str, check: Callable[..., str], *arguments: object) -> Finding:
    try:
        return Finding(subject, "ok", check(*arguments))
    except TwopflError as error:
        return Finding(subject, "FAILED", str(error))


def _after(
    earlier: Finding, subject: str, check: Callable[[SiteFolder], str], folder: SiteFolder
) -> Finding:
    if earlier.verdict == "ok":
        return _try(subject, check, folder)
    return Finding(subject, "skipped", f"it needs the check of the {earlier.subject}")


def _reachability(folder: SiteFolder) -> str:
    with suppress(fleet.BadCertificate):  # The next check reports it.
        if reason := fleet.unreachable(folder):
            raise TwopflError(
                f"{reason}. Ask the coordinator whether the server is up, and have that port "
                "opened for outgoing traffic, or set https_proxy."
            )
    return f"{folder.invitation().server} answers"


def _certificate(folder: SiteFolder) -> str:
    fleet.unreachable(folder)
    fleet.migrate(folder)
    name = folder.membership().certificate.name
    end = x509.load_pem_x509_certificate(folder.authority.read_bytes()).not_valid_after_utc
    if (end - datetime.now(UTC)).days < _LEAST_DAYS:
        raise TwopflError(f"It ends on {end:%Y-%m-%d}. Ask the coordinator to set up a new server.")
    return f"the server's is valid until {end:%Y-%m-%d}, and this site's key is {name}'s"


def _clock(folder: SiteFolder) -> str:
    fleet.check_clock(folder)
    return "it is close enough to the server's"


def _version(folder: SiteFolder) -> str:
    own, theirs = installed().hash, fleet.server_version(folder)
    if own != theirs:
        raise TwopflError(
            f"This site has twopfl {own[:12]}, and the server {(theirs or 'an older one')[:12]}. "
            "Install the coordinator's release, or its jobs will wait for `twopfl deploy approve`."
        )
    return f"twopfl {own[:12]}, as on the server"


def _policy(folder: SiteFolder) -> str:
    rules = Policy.read(folder.path).model_dump(exclude_defaults=True)
    return ", ".join(f"{name} = {str(value).lower()}" for name, value in rules.items()) or "none"


def _data(options: SiteOptions, classes: Sequence[str] | None, side: int | None) -> str:
    if options.partition:
        return "a public data set, which the job will name"
    check = Check(options.data, side, classes, as_sites=False)
    if check.all_problems:
        raise DataProblems(options.data, check.all_problems)
    return next(check.describe())


def _disk(folder: SiteFolder) -> str:
    if not os.access(folder.path, os.W_OK):
        raise TwopflError(f"{folder.path} cannot be written to. Make this account its owner.")
    free, used = shutil.disk_usage(folder.path).free / 1e9, size(folder.path) / 1e9
    if free < _LEAST_FREE_GB:
        raise TwopflError(
            f"Only {free:.1f} GB are free. Free {_LEAST_FREE_GB} GB or more, or move {folder.path}."
        )
    with suppress(Refusal):  # The policy's own check reports it.
        if (limit := Policy.read(folder.path).max_disk_gb) and used > limit:
            raise TwopflError(f"{folder.path} holds {used:.2g} GB. Raise max_disk_gb = {limit:g}.")
    return f"{free:,.0f} GB free, and {used:.1f} GB in use"
