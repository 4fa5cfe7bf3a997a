"""The coordinator's Grid: it signs each message, and logs each reply in the run's folder."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from flwr.app import DEFAULT_TTL, Message, RecordDict
from flwr.serverapp import Grid

from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.deploy import jobs
from twopfl_flwr.deploy.code import Code, installed, targets
from twopfl_flwr.deploy.folders import FOLDER_VARIABLE, ServerFolder
from twopfl_flwr.flower_internals import Run, hasten_downloads
from twopfl_flwr.layout import REPLIES
from twopfl_flwr.privacy.audit import AuditLog, describe_reply
from twopfl_flwr.privacy.policy import Refusal
from twopfl_flwr.run.folder import with_absolute_paths
from twopfl_flwr.strategy.transport import send_and_receive

log = logging.getLogger(__name__)


def signed(grid: Grid, *words: str) -> Grid:
    """For a ServerApp of your own, given the words of `twopfl run`. A simulation's is unchanged."""
    if not (home := os.environ.get(FOLDER_VARIABLE)):
        return grid
    settings = with_absolute_paths(compose(words), Path(home, "runs"))
    return SigningGrid(grid, ServerFolder(Path(home)), settings)


class SigningGrid(Grid):
    def __init__(self, grid: Grid, folder: ServerFolder, settings: Settings) -> None:
        hasten_downloads()
        self._grid, self._folder = grid, folder
        self._key = folder.signing_key()
        plain = settings.model_dump(mode="json")
        self._job = jobs.Job(code=Code.of(plain).hash, settings=plain)
        self._log = AuditLog(Path(str(settings.out), REPLIES))
        self._names: dict[int, str] = {}  # With those of sites that have since been revoked.
        self._waiting: set[tuple[str, str]] = set()

    @property
    def run(self) -> Run:
        return self._grid.run

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        self._names |= self._folder.nodes()
        for message in (batch := list(messages)):
            jobs.sign(message, self._job, self._key)
        return self._grid.push_messages(batch)

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> list[Message]:
        replies = list(self._grid.pull_messages(reply_to_message_ids, message_ids=message_ids))
        if replies:
            self._names |= self._folder.nodes()
        for reply in replies:
            if site := self._names.get(reply.metadata.src_node_id):
                self._log.add("reply", run=self.run.run_id, site=site, **describe_reply(reply))
                if reply.has_error() and (refusal := Refusal.of(reply.error.code)):
                    self._say_what_waits(site, refusal)
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        seconds = DEFAULT_TTL if timeout is None else timeout
        return list(send_and_receive(self, list(messages), seconds, lambda *_: None))

    def _say_what_waits(self, site: str, refusal: Refusal) -> None:
        every_job = refusal.rule == "approve_every_job"
        is_news = (site, refusal.rule) not in self._waiting
        if is_news and (every_job or refusal.rule == "approve_code"):
            self._waiting.add((site, refusal.rule))
            named = [str(part["target"]) for part in targets(self._job.settings).values()]
            code = " and ".join(named) or f"twopfl {installed().hash[:12]}, which is not its own"
            log.info(
                "%s has yet to approve %s. There: twopfl deploy approve FOLDER %s",
                *(site, "this job" if every_job else code, self._job.approval(every_job)),
            )
