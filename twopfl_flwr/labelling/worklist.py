"""The images to label, the classes to choose from, and the rules that keep every answer."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from twopfl_flwr.data import lists
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.declaration import NAME
from twopfl_flwr.data.lists import OFFERED
from twopfl_flwr.data.matching import Matcher
from twopfl_flwr.data.tree import CANNOT_TELL, means_no_label
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.labelling.finding import NO_ARRAYS, lists_in
from twopfl_flwr.labelling.list_file import Entry, ListFile
from twopfl_flwr.names import canonical, distinct, spelling
from twopfl_flwr.storage import explained, write_whole


class Worklist:
    """Only the file holds the state, so any number of tabs and processes can share it."""

    def __init__(self, path: Path, images: Path) -> None:
        if images.suffix.lower() == ".npz":
            raise TwopflError(f"{images} holds arrays. {NO_ARRAYS}")
        self.path, self.site = path, Catalogue(images)
        files = self.site.files
        matcher = Matcher(images, files, self.site.splits)
        self._open = cache(
            partial(ListFile, site_files=files, matcher=matcher, declared=self.site.declared)
        )
        self._list = self._open(path)
        entries = self._list.read()
        self._check_usable(entries)
        self.classes = self._classes(entries)
        self.choices = {*self.classes, CANNOT_TELL}
        self._spellings = {canonical(name): name for name in self.classes}
        # A second label that differed would stop the next run, so these are not asked about.
        labelled = {file for file, label in zip(files, self.site.labels, strict=True) if label}
        self._settled = labelled - {file for file, entry in entries.items() if entry.label}
        self._given: set[str] = set()  # The images that were answered through this process.
        self._journal = path.with_name(f".{path.name}.answers")
        self._threads = threading.Lock()
        self.restored = 0  # How many answers have been put back.

    @property
    def next_step(self) -> str:
        if self.path.parent.samefile(self.site.root):
            return "The next run will use the answers."
        return f"For the next run to use the answers, copy {self.path} into {self.site.root}."

    def labels(self) -> dict[str, str]:
        """Each image's answer so far, or "", in the list's order."""
        with self._current() as entries:
            return {file: self._spelt(entry.label) for file, entry in entries.items()}

    def entry(self, file: str) -> Entry:
        with self._current() as entries:
            return self._listed(entries, file)

    def answer(self, file: str, label: str, was: str) -> None:
        """Replace the answer `was`, and no other, so that nobody overwrites one unseen."""
        with self._current() as entries:
            entry = self._listed(entries, file)
            if label and label not in self.choices:
                raise TwopflError(f"{label!r} is not one of the classes. Choose one of them.")
            if label and entry.problem:
                raise TwopflError(entry.problem)
            if (now := self._spelt(entry.label)) not in (was, label):
                raise TwopflError(
                    f"The answer for {file} was changed elsewhere, to {now or 'none'}. "
                    "Answer again to replace it."
                )
            if label and label != CANNOT_TELL:
                self._check_other_lists(file, label)
            self._list.write({file: label})
            write_whole(self._journal, json.dumps(self._last_answers() | {file: label}).encode())
            self._given.add(file)

    @contextmanager
    def _current(self) -> Iterator[dict[str, Entry]]:
        """The entries, under the lock that a run takes to replace a list."""
        folder = self.path.parent
        with self._threads, explained(folder), lists.lock(folder):
            self._restore()
            entries = self._list.read().items()
            yield {file: one for file, one in entries if one.label or file not in self._settled}

    def _restore(self) -> None:
        """Put back what a spreadsheet wiped by saving a copy that it had opened earlier."""
        blank = [
            f for f, entry in self._list.read().items() if not entry.label and f in self._given
        ]
        last = self._last_answers() if blank else {}
        if lost := {file: last[file] for file in blank if last.get(file)}:
            self._list.write(lost)
            self.restored += len(lost)

    def _last_answers(self) -> dict[str, str]:
        """They are on disk, so that one that another process withdrew does not count as lost."""
        try:
            return dict(json.loads(self._journal.read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}

    def _listed(self, entries: dict[str, Entry], file: str) -> Entry:
        if file not in entries:
            raise TwopflError(f"{file} is not in {self.path.name}, which may have been replaced.")
        return entries[file]

    def _spelt(self, label: str) -> str:
        if label and means_no_label(label):
            return CANNOT_TELL
        return self._spellings.get(canonical(label), label)

    def _check_other_lists(self, file: str, label: str) -> None:
        for path in lists_in(self.path.parent):
            other = ""
            with suppress(TwopflError):  # `twopfl check` names a list that cannot be read.
                other = self._spelt(self._open(path).read().get(file, Entry()).label)
            if path != self.path and other not in ("", CANNOT_TELL, label):
                raise TwopflError(f"{file} is {other} in {path.name}. Change it there.")

    def _check_usable(self, entries: dict[str, Entry]) -> None:
        if not entries:
            raise TwopflError(f"{self.path} lists no image. `twopfl run` writes a new list.")
        if all(entry.problem for entry in entries.values()):
            if all(map(str.isdecimal, entries)):
                raise TwopflError(f"{self.path} lists the rows of an .npz. {NO_ARRAYS}")
            raise TwopflError(
                f"{self.site.root} has none of the images in {self.path}, such as "
                f"{next(iter(entries))}. Give the site's folder as --images."
            )
        if not all(os.access(path, os.W_OK) for path in (self.path, self.path.parent)):
            raise TwopflError(
                f"{self.path} or its folder is read-only. Copy the list to another folder, and "
                f"give that copy with --images {self.site.root}."
            )

    def _classes(self, entries: dict[str, Entry]) -> list[str]:
        """All that a run accepts. The run's own come first, in its order, so keys stay put."""
        paths = [folder / OFFERED for folder in (self.path.parent, self.site.root)]
        offered = next((p.read_text("utf-8", "replace") for p in paths if p.is_file()), "")
        seen = distinct([*self.site.classes, *(entry.suggestion for entry in entries.values())])
        names: dict[str, str] = {}
        for name in map(spelling, [*offered.splitlines(), *self.site.declared.classes, *seen]):
            if name and not means_no_label(name):
                names.setdefault(canonical(name), name)
        if len(names) < 2:
            raise TwopflError(
                f"The classes of {self.path} are not known. List them in {self.site.root / NAME}, "
                'as in classes = ["normal", "pneumonia"].'
            )
        return list(names.values())
