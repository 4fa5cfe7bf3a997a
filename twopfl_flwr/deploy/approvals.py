"""The jobs that wait for a site's operator, and those that the operator has approved."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.deploy.audit_summary import headline
from twopfl_flwr.deploy.code import Code, installed, targets
from twopfl_flwr.deploy.folders import SiteFolder
from twopfl_flwr.deploy.jobs import SHORT_HASH, Job
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.privacy.audit import AuditLog
from twopfl_flwr.storage import write_whole


class Approvals:
    """Each is a file named by its hash."""

    def __init__(self, folder: SiteFolder) -> None:
        self._waiting, self._approved = folder.path / "waiting", folder.path / "approved"
        self._audit = AuditLog(folder.audit)

    def has(self, key: str) -> bool:
        return self._file(self._approved, key).exists()

    def request(self, key: str, job: Job, code: Code) -> None:
        """The code is kept as a diff alone, to be read and never imported."""
        if not (path := self._file(self._waiting, key)).exists():
            write_whole(self._diff(key), code.diff().encode())
            write_whole(path, job.model_dump_json(indent=1).encode())

    def waiting(self) -> list[str]:
        paths = sorted(self._waiting.glob("*.json"), key=lambda path: path.stat().st_mtime)
        return [path.stem for path in paths if not self.has(path.stem)]

    def job(self, key: str) -> Job:
        try:
            return Job.model_validate_json(self._file(self._waiting, key).read_bytes())
        except (OSError, ValueError) as error:
            raise TwopflError(
                f"No job with the hash {key} has come to this site. Give the whole of one that "
                "`twopfl deploy approve` lists."
            ) from error

    def describe(self, key: str) -> Iterator[str]:
        job = self.job(key)
        yield f"{key}: {headline(job.settings)}"
        yield f"Settings: {self._file(self._waiting, key)}"
        for section, named in targets(job.settings).items():
            yield f"It names code: {json.dumps({section: named})}"
        if job.code != installed().hash:
            yield f"How its code differs from this site's twopfl: {self._diff(key)}"

    def own_settings(self, key: str) -> Settings:
        """Those of a job that runs nothing but this site's twopfl."""
        job = self.job(key)
        if job.code != installed().hash or targets(job.settings):
            raise TwopflError(
                "That job has code of its own, which decides what it sends. Read it: "
                "`twopfl deploy approve` says where."
            )
        return Settings.model_validate(job.settings)

    def approve(self, key: str) -> None:
        job = self.job(key)
        self._audit.add("approved", approval=key, code=job.code)
        write_whole(self._file(self._approved, key), job.model_dump_json(indent=1).encode())

    def withdraw(self, key: str) -> None:
        if not self.has(key):
            raise TwopflError(f"{key} is not approved. Those that are lie in {self._approved}.")
        self._file(self._approved, key).unlink()
        self._audit.add("withdrawn", approval=key)

    def _diff(self, key: str) -> Path:
        return self._file(self._waiting, key).with_suffix(".diff")

    def _file(self, folder: Path, key: str) -> Path:
        if not re.fullmatch(f"[0-9a-f]{{{SHORT_HASH}}}", key):
            raise TwopflError(f"{key!r} is not a job's hash. Give all its {SHORT_HASH} characters.")
        return folder / f"{key}.json"
