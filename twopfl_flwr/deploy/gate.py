"""Decides whether a site works on a message, and records each reply before it leaves.

It is always the site's installed code, and knows no message by name.
"""

import logging
import os
import shlex
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from flwr.app import Context, Message

from twopfl_flwr.deploy import jobs
from twopfl_flwr.deploy.approvals import Approvals
from twopfl_flwr.deploy.code import Code, Json, installed, targets
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.privacy.audit import AuditLog, describe_reply
from twopfl_flwr.privacy.policy import Policy, Refusal

log = logging.getLogger(__name__)


class ClientTask(NamedTuple):
    message: Message
    context: Context
    bundle: Callable[[], bytes]  # Downloads the job's.


class Admitted(NamedTuple):
    """The code to run."""

    hash: str
    folder: Path | None  # Where it is unpacked, unless this machine has it.


class Gate:
    """For each message: `admit`, then `check_limits` while it is worked on, then `release`."""

    def __init__(self, folder: SiteFolder) -> None:
        self._coordinator, self._bundled = folder.membership().keys.coordinator, (0, Code({}))
        self._folder, self._approvals = folder, Approvals(folder)
        self._audit, self._policy = AuditLog(folder.audit), Policy()
        self._run, self._started = 0, time.monotonic()
        self._recorded: list[tuple[int, Json]] = []
        self._last_error: tuple[int, str] | None = None
        self._seconds = defaultdict[int, float](float)  # Of work, by run. A restart forgives none.
        for entry in self._audit.entries():
            if entry["event"] == "reply":
                self._seconds[entry["run"]] += entry["seconds"]

    def admit(self, task: ClientTask) -> Admitted:
        self._run, self._started = task.context.run_id, time.monotonic()
        job = jobs.verify(task.message, self._coordinator, self._run, task.context.node_id)
        settings = jobs.settings_in(task.message)
        if (self._run, settings) not in self._recorded:
            self._audit.add("job", run=self._run, code=job.code, settings=settings)
            self._recorded.append((self._run, settings))
        self._policy = Policy.read(self._folder.path)
        if not job.covers(settings, self._policy.approve_every_job):
            raise Refusal("signature", "Its settings are not the job's.")
        is_here = (code := Code.of(job.settings)).hash == job.code
        if not is_here and (code := self._in_bundle(task)).hash != job.code:
            raise Refusal("code")
        self._check_approval(job, code)
        self.check_limits()
        return Admitted(code.hash, None if is_here else code.unpack(self._folder.state / "code"))

    def check_limits(self) -> None:
        hours, gigabytes = self._policy.max_hours, self._policy.max_disk_gb
        if hours and self._seconds[self._run] + time.monotonic() - self._started > hours * 3600:
            raise Refusal("max_hours", f"The limit is {hours:g} hours.")
        if gigabytes and size(self._folder.path) > gigabytes * 1e9:
            raise Refusal(
                "max_disk_gb",
                f"Raise the limit of {gigabytes:g} GB, or stop the site and delete "
                f"{self._folder.state}, which holds its caches.",
            )

    def release(self, reply: Message) -> None:
        """The reply may leave only if this returns."""
        seconds = round(time.monotonic() - self._started, 3)
        self._audit.add("reply", run=self._run, seconds=seconds, **describe_reply(reply))
        self._seconds[self._run] += seconds
        if not reply.has_error():
            self._last_error = None

    def report(self, error: TwopflError) -> None:
        """Once, though the server keeps asking."""
        if self._last_error != (self._run, str(error)):
            self._last_error = self._run, str(error)
            log.error("%s", error)

    def _in_bundle(self, task: ClientTask) -> Code:
        if self._bundled[0] != self._run:
            self._bundled = self._run, Code.in_bundle(task.bundle())
        return self._bundled[1]

    def _check_approval(self, job: jobs.Job, code: Code) -> None:
        every_job = self._policy.approve_every_job
        if not every_job and code.hash == installed().hash and not targets(job.settings):
            return
        if not self._approvals.has(key := job.approval(every_job)):
            self._approvals.request(key, job, code)
            command = shlex.join(["twopfl", "deploy", "approve", str(self._folder.path)])
            raise Refusal(
                "approve_every_job" if every_job else "approve_code",
                f"Its hash is {key}. To review it: {command}",
            )


def size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # A worker has just replaced it.
                total += Path(parent, name).lstat().st_size
    return total
