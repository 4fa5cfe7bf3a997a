"""One label-next list on disk, which a spreadsheet, a run or another page may change too."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from twopfl_flwr.data.cache import stamp
from twopfl_flwr.data.columns import SheetReader
from twopfl_flwr.data.declaration import Ambiguity, Declaration
from twopfl_flwr.data.matching import Matcher
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.labelling.cells import with_cells
from twopfl_flwr.storage import write_whole


@dataclass
class Entry:
    """One image. A list may name it on several rows."""

    problem: str = ""  # Why no image of the site has this name.
    label: str = ""
    suggestion: str = ""
    rows: list[int] = field(default_factory=list)


class ListFile:
    def __init__(self, path: Path, site_files: list[str], matcher: Matcher, declared: Declaration):
        self.path, self._files, self._matcher = path, site_files, matcher
        self._reader = SheetReader(path.parent, path.name, declared, matcher, set())
        self._identify = cache(self._locate)
        self._stamp = self._column = ""
        self._entries: dict[str, Entry] = {}

    def read(self) -> dict[str, Entry]:
        """As a run reads it, by each image's path in the site's folder, in the list's order."""
        with self._explained():
            if (now := stamp(self.path.stat())) != self._stamp:
                self._entries, self._stamp = self._parse(), now
        return self._entries

    def write(self, labels: Mapping[str, str]) -> None:
        """Set labels in the list as it was last read."""
        values = {row: label for file, label in labels.items() for row in self._entries[file].rows}
        with self._explained():
            content, status = with_cells(self.path, self._column, values), self.path.stat()
            if stamp(status) != self._stamp:
                raise TwopflError("is being saved by another program. Answer again.")
        target, mode = self.path.resolve(), stat.S_IMODE(status.st_mode)
        try:
            write_whole(target, content, mode)
        except TwopflError as error:
            if isinstance(error.__cause__, PermissionError):  # On Windows, Excel locks its files.
                raise TwopflError(
                    f"{self.path} may not be changed. Close any spreadsheet that has it open."
                ) from error
            raise
        with suppress(OSError):  # Windows and network drives allow neither.
            target.chmod(mode)  # The umask may have shut out a colleague.
            _sync(target.parent)

    def _parse(self) -> dict[str, Entry]:
        try:
            sheet = self._reader.read()
        except Ambiguity:  # Its advice is about data sets.
            sheet = None
        if not sheet or len(sheet.label_columns) != 1:
            raise TwopflError("is no list to label. It needs a header row with file and label.")
        self._column = sheet.label_columns[0]
        entries: dict[str, Entry] = {}
        for row in sheet.rows:
            if row.file:
                file, problem = self._identify(row.file)
                entry = entries.setdefault(file, Entry(problem))
                entry.rows.append(row.number)
                entry.label = entry.label or row.label
                entry.suggestion = entry.suggestion or row.suggestion
        return entries

    def _locate(self, written: str) -> tuple[str, str]:
        """A name only ever picks one of the site's images. It is never opened as a path."""
        try:
            return self._files[self._matcher.locate("", written, None)], ""
        except TwopflError as error:
            return written, f"In {self.path.name}, {error}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TwopflError as error:
            raise TwopflError(f"{self.path} {error}") from error
        except OSError as error:
            raise TwopflError(
                f"{self.path} cannot be read ({error.strerror}). Put it back, or start again."
            ) from error


def _sync(folder: Path) -> None:
    """Make a rename in it outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
