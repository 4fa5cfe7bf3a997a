"""Works out each image's split, label and group from folder names and sheets. Decodes nothing."""

import posixpath
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PureWindowsPath

from twopfl_flwr.data.sheets import Row, read_sheet
from twopfl_flwr.data.walk import walk
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.names import identity

LIST_NAME = "label-next"
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_NO_LABEL = {"unlabelled", "unlabeled"}
_NO_CLASS = {*_NO_LABEL, "images", ""}


class Catalogue:
    """`files`, `stamps`, `splits` and `labels` run in parallel. A label of "" is none."""

    def __init__(self, root: Path) -> None:
        found = walk(root)
        self.root, self.problems = root, found.problems
        self.files, self.stamps = list(found.images), list(found.images.values())
        self.notes = [f"Not images, so left out: {listing(found.others)}."] if found.others else []
        folders = [file.rpartition("/")[0] for file in self.files]
        meanings = {folder: _meaning(folder) for folder in set(folders)}
        self.splits = [meanings[folder][0] for folder in folders]
        self.labels = [meanings[folder][1] for folder in folders]
        self.groups: dict[int, str] = {}
        self._sources: dict[int, str] = {}  # The row that gave an image its label.
        if not self.files:
            self.problems.append("It holds no PNG, JPEG, TIFF, BMP, WebP or DICOM image.")
        elif not self._read_sheets(found.sheets):
            self._check_split_folders(meanings)
        self._check_groups()

    def _read_sheets(self, names: list[str]) -> bool:
        """Whether any sheet replaced the folder names. A filled-in list only adds labels."""
        sheets, lists, unrelated = {}, {}, []
        for name in names:
            try:
                rows = read_sheet(self.root / name)
            except TwopflError as error:
                self.problems.append(f"{name} {error}")
                continue
            if rows is None:
                unrelated.append(name)
            elif posixpath.basename(name).lower().startswith(LIST_NAME):
                lists[name] = [row for row in rows if row.label]
            else:
                sheets[name] = rows
        if unrelated:
            remark = f"No header row with the columns file and label: {listing(unrelated)}."
            if sheets or len(set(filter(None, self.labels))) > 1:
                self.notes.append(f"{remark} Left out.")
            else:
                self.problems.append(f"{remark} Add one, or move the file out of the folder.")

        governed = tuple(name[: name.rfind("/") + 1] for name in sheets)
        if governed:
            self.labels = [
                "" if file.startswith(governed) else label
                for file, label in zip(self.files, self.labels, strict=True)
            ]
        for name, rows in (sheets | lists).items():
            for row in rows:
                try:
                    self._apply(name, row)
                except TwopflError as error:
                    self.problems.append(f"{name} row {row.number}: {error}")
        return bool(sheets)

    def _apply(self, sheet: str, row: Row) -> None:
        position = self._locate(posixpath.dirname(sheet), row.file)
        if row.group and self.groups.setdefault(position, group := identity(row.group)) != group:
            raise TwopflError(f"{row.file} is in another group on an earlier row. Keep one.")
        if not row.label or (label := identity(row.label)) in _NO_LABEL:
            return
        if label == "-1":
            raise TwopflError("-1 may be a class or no label. Leave it blank, or rename the class.")
        if position not in self._sources:
            self.labels[position], self._sources[position] = row.label, f"{sheet} row {row.number}"
        elif identity(self.labels[position]) != label:
            raise TwopflError(
                f"{row.file} is {row.label!r} here, but {self.labels[position]!r} in "
                f"{self._sources[position]}. Keep one."
            )

    def _locate(self, folder: str, written: str) -> int:
        if not written:
            raise TwopflError("it has a label but no file. Fill in the file, or delete the row.")
        path = posixpath.normpath(posixpath.join(folder, written.replace("\\", "/")))
        path = path.removeprefix(f"{self.root.absolute().as_posix()}/")
        if path.startswith(("../", "/")) or (":" in path and PureWindowsPath(path).is_absolute()):
            raise TwopflError(f"{written} is outside the folder. Give its path from the sheet.")
        if path in self._positions:
            return self._positions[path]
        alike = self._loose_positions.get(_loose(path), [])
        if len(alike) > 1:
            options = listing(self.files[position] for position in alike)
            raise TwopflError(f"{written} could be any of {options}. Match its letter case.")
        if not alike:
            raise TwopflError(f"there is no image {written}. Give its path from the sheet.")
        return alike[0]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {file: position for position, file in enumerate(self.files)}

    @cached_property
    def _loose_positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, file in enumerate(self.files):
            positions[_loose(file)].append(position)
        return positions

    def _check_split_folders(self, meanings: dict[str, tuple[str, str]]) -> None:
        tops = {folder: folder.partition("/")[0] for folder in meanings}
        splits = {top for top in tops.values() if top.casefold() in SPLITS}
        labelled = {top for folder, top in tops.items() if meanings[folder][1]}
        for top in sorted(splits - labelled) if labelled - splits else []:
            self.problems.append(
                f"{top}/ could be a class or a split. Move the class folders into a folder train/, "
                f"and {top}/ with them if it is a class."
            )

    def _check_groups(self) -> None:
        sides = defaultdict(set)
        for position, group in self.groups.items():
            sides[group].add(self.splits[position])
        self.problems += [
            f"Group {group!r} has images in {' and '.join(sorted(splits))}. Move them to one."
            for group, splits in sides.items()
            if len(splits) > 1
        ]


def _meaning(folder: str) -> tuple[str, str]:
    """The split and the label that a folder gives its images."""
    first, second, *_ = *folder.split("/"), ""
    split = SPLITS.get(first.casefold())
    label = second if split else first
    return split or "train", "" if identity(label) in _NO_CLASS else label


def _loose(path: str) -> str:
    """Windows ignores letter case, and macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", path).casefold()
