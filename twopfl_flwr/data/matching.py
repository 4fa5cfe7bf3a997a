"""Finds the image that a sheet's cell names."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from twopfl_flwr.data.decode import SUFFIXES
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.names import canonical


class Matcher:
    """A name may lack its extension or leading folders, or have extra leading folders."""

    def __init__(self, root: Path, files: Sequence[str], splits: Sequence[str]) -> None:
        self._root, self._files, self._splits = root.absolute().as_posix(), files, splits
        self.images = len(files)
        self._positions = {file: position for position, file in enumerate(files)}

    def locate(self, folder: str, written: str, split: str | None) -> int:
        """The image that a sheet in `folder` names. If several match, prefer one in `split`."""
        if not written:
            raise TwopflError("it has a label but no file. Fill in the file, or delete the row.")
        found = self.candidates(folder, written)
        if len(found) > 1:
            found = [position for position in found if self._splits[position] == split] or found
        if len(found) > 1:
            options = listing(self._files[position] for position in found)
            raise TwopflError(f"{written} could be any of {options}. Write its whole path.")
        if not found:
            if self._is_outside(self._joined(folder, written)):
                raise TwopflError(f"{written} is outside the folder. Give its path from the sheet.")
            raise TwopflError(f"there is no image {written}. Give its path from the sheet.")
        return found[0]

    def candidates(self, folder: str, written: str) -> list[int]:
        path = self._joined(folder, written)
        if path in self._positions:
            return [self._positions[path]]
        if not written:
            return []
        stem, _, suffix = written.rpartition(".")
        # Images are often converted to another format after the sheet was written.
        return self._loose_matches(folder, written) or (
            self._loose_matches(folder, stem) if stem and suffix.lower() in SUFFIXES else []
        )

    def scope(self, folder: str) -> str:
        """The path prefix that a sheet in `folder` covers: "" if that folder has no images."""
        return f"{folder}/" if f"{folder}/" in self._folders else ""

    def _loose_matches(self, folder: str, written: str) -> list[int]:
        if whole := self._by_suffix.get(("", *_parts(self._joined(folder, written)))):
            return whole
        parts = _parts(posixpath.normpath(written.replace("\\", "/")))
        if found := self._by_suffix.get(parts):
            if not (scope := self.scope(folder)):
                return found
            return [position for position in found if self._files[position].startswith(scope)]
        # Paths may start above this folder, or on the machine where the sheet was made.
        parts = _parts(written.replace("\\", "/").replace("?d=", "/"))
        for start in range(1, len(parts)):
            if parts[start - 1] in self._top_level_names or parts[start - 1] == "..":
                break
            if found := self._by_suffix.get(("", *parts[start:])):
                return found
        return []

    def _joined(self, folder: str, written: str) -> str:
        path = posixpath.normpath(posixpath.join(folder, written.replace("\\", "/")))
        return path.removeprefix(f"{self._root}/")

    def _is_outside(self, path: str) -> bool:
        on_a_drive = ":" in path and PureWindowsPath(path).is_absolute()
        return path.startswith(("../", "/")) or on_a_drive

    @cached_property
    def _folders(self) -> set[str]:
        examples = {file.rpartition("/")[0]: file for file in self._files}
        return {folder for file in examples.values() for folder in above(file)}

    @cached_property
    def _top_level_names(self) -> set[str]:
        return set(map(canonical, {file.partition("/")[0] for file in self._files}))

    @cached_property
    def _by_suffix(self) -> dict[tuple[str, ...], list[int]]:
        """Positions by each trailing part of a path. A whole path is also keyed with "" first."""
        positions = defaultdict(list)
        folders = {f: _parts(f) for f in {file.rpartition("/")[0] for file in self._files} if f}
        for position, file in enumerate(self._files):
            folder, _, name = file.rpartition("/")
            stem, _, suffix = name.rpartition(".")
            above = ("", *folders.get(folder, ()))
            for last in map(canonical, [name, stem] if suffix.lower() in SUFFIXES else [name]):
                for start in range(len(above) + 1):
                    positions[*above[start:], last].append(position)
        return dict(positions)


def above(file: str) -> Iterator[str]:
    """The path prefix of each folder that contains the file, starting with "" for the root."""
    return (file[: at + 1] for at in (-1, *(at for at, sign in enumerate(file) if sign == "/")))


def _parts(path: str) -> tuple[str, ...]:
    """Normalised: Windows ignores case, macOS decomposes accents, and spreadsheets drop zeros."""
    return tuple(map(canonical, path.split("/")))
