"""A run's folder, and the files in it."""

import json
import secrets
import shlex
import time
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from twopfl_flwr import storage
from twopfl_flwr.config import saved
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import user_path
from twopfl_flwr.layout import CHECKPOINT, CONFIG, MODEL, NAME, RESULT, ROUNDS


def new_name(settings: Settings) -> str:
    """A folder name that sorts by time, and that jobs started together do not share."""
    stamp, tag = time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)
    method = "".join(filter(lambda sign: sign.isascii() and sign.isalnum(), settings.method.name))
    return f"{stamp}-{settings.dataset.source}-{method[:30]}-{tag}"


def resume_hint(settings: Settings) -> str:
    return f"To go on: {shlex.join(['twopfl', 'run', f'out={settings.out}', 'resume=true'])}"


def with_absolute_paths(settings: Settings, parent: Path = Path("runs")) -> Settings:
    """So that they mean the same in another process, and when resumed from elsewhere."""

    def absolute(path: str | None) -> str | None:
        return path and str(user_path(path).resolve())

    dataset = settings.dataset
    return settings.but(
        out=absolute(settings.out or str(parent / new_name(settings))),
        init=absolute(settings.init),
        deployment=absolute(settings.deployment),
        dataset=dataset.but(root=absolute(dataset.root), test=absolute(dataset.test)),
    )


class RunFolder:
    """Checks on creation that the job may have `out`, and touches nothing until `claim`."""

    def __init__(self, settings: Settings) -> None:
        self.path = user_path(str(settings.out))
        self._settings = settings
        self._lock = FileLock(self.path / ".lock", blocking=False)
        self._check()

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / CHECKPOINT).exists()

    @property
    def is_claimed(self) -> bool:
        return self._lock.is_locked

    def claim(self, settings: Settings) -> None:
        """Of two jobs given one folder, only one gets past this."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise TwopflError(
                f"A job is running in {self.path}. Wait for it, or stop it: in a deployment, "
                "with `twopfl deploy stop`."
            ) from error
        except OSError as error:
            raise self._unusable(error) from error
        self._settings = settings
        self._check()
        storage.append(self.path / ROUNDS, b"")
        self.write(CONFIG, saved.serialise(settings))

    def name(self) -> str:
        """A run that is resumed keeps it, even from before its first round, as sites remember."""
        path = self.path / NAME
        if self._settings.resume and path.exists():
            return path.read_text()
        return new_name(self._settings)

    def release(self) -> None:
        self._lock.release(force=True)

    def keep_rounds(self, count: int) -> None:
        """Forget the lines that follow a checkpoint, as those rounds will be recorded again."""
        lines = (self.path / ROUNDS).read_bytes().splitlines(keepends=True)
        self.write(ROUNDS, b"".join(lines[:count]))

    def add_round(self, record: dict[str, Any]) -> None:
        storage.append(self.path / ROUNDS, f"{json.dumps(record)}\n".encode())

    def write(self, name: str, content: bytes) -> None:
        storage.write_whole(self.path / name, content)

    def _check(self) -> None:
        try:
            names = {entry.name for entry in self.path.iterdir()}
        except FileNotFoundError:
            return
        except OSError as error:
            raise self._unusable(error) from error
        if self._settings.resume and names >= {CONFIG, ROUNDS}:
            before = saved.read(self.path / CONFIG)
            saved.check_unchanged(with_absolute_paths(before), self._settings)
            if CHECKPOINT in names:
                return
        taken = names & {CONFIG, ROUNDS, MODEL, RESULT, CHECKPOINT}
        # A run that never finished a round holds nothing to lose.
        unbegun = taken - {CONFIG} == {ROUNDS} and not (self.path / ROUNDS).stat().st_size
        if taken and not unbegun:
            fix = "Add resume=true to go on with it, or choose" if CHECKPOINT in taken else "Choose"
            raise TwopflError(f"{self.path} already holds a run. {fix} another out=.")

    def _unusable(self, error: OSError) -> TwopflError:
        return TwopflError(
            f"Cannot write a run to {self.path} ({error.strerror}). Choose another out=."
        )
