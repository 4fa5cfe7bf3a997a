"""Works out each image's split, label and group from folder names and sheets. Decodes nothing."""

import posixpath
import re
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
_FILLER = re.compile(r"(^|[-_ ])(set|data|images)$")  # As in test_set, or a folder called images.
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])$")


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
        self.requested = [False] * len(self.files)  # Labelled in a list of images to label next.
        self.groups: dict[int, str] = {}
        self._sources: dict[int, str] = {}  # The row that gave an image its label.
        if self.files and not self._read_sheets(found.sheets):
            self._check_split_folders(meanings)
        self._check_groups()

    def _read_sheets(self, names: list[str]) -> bool:
        """Whether any sheet replaced the folder names. A filled-in list only adds labels."""
        sheets, lists, unrelated = {}, {}, []
        for name in names:
            try:
                sheet = read_sheet(self.root / name)
            except TwopflError as error:
                self.problems.append(f"{name} {error}")
                continue
            if sheet is None:
                unrelated.append(name)
            elif sheet.is_list or posixpath.basename(name).lower().startswith(LIST_NAME):
                lists[name] = [row for row in sheet.rows if row.label]
            else:
                sheets[name] = sheet.rows
        if unrelated:
            remark = f"No header row with the columns file and label: {listing(unrelated)}."
            if sheets or len(set(filter(None, self.labels))) > 1:
                self.notes.append(f"{remark} Left out.")
            else:
                self.problems.append(f"{remark} Add one, or move the file out of the folder.")

        governed = set()
        for name, rows in (sheets | lists).items():
            for row in rows:
                try:
                    position = self._locate(posixpath.dirname(name), row.file)
                    if name in sheets:
                        governed.add((name[: name.rfind("/") + 1], self.splits[position]))
                    elif position not in self._sources:
                        self.requested[position] = True
                    self._apply(name, row, position)
                except TwopflError as error:
                    self.problems.append(f"{name} row {row.number}: {error}")
        self._clear_unlisted(governed)
        return bool(sheets)

    def _clear_unlisted(self, governed: set[tuple[str, str]]) -> None:
        """A sheet speaks for every image below it, in each split of which it lists any."""
        classes, lost = {identity(self.labels[position]) for position in self._sources}, 0
        folders = {split: tuple(f for f, own in governed if own == split) for split in SPLITS}
        for position, file in enumerate(self.files if governed else ()):
            if position not in self._sources and file.startswith(folders[self.splits[position]]):
                lost += identity(self.labels[position]) in classes
                self.labels[position] = ""
        if lost:
            self.notes.append(
                f"{lost:,} images in class folders are unlabelled, as a sheet has it."
            )

    def _apply(self, sheet: str, row: Row, position: int) -> None:
        if faulty := next(filter(_SPREADSHEET_ERROR.match, (row.label, row.group)), None):
            raise TwopflError(f"it holds the error {faulty}. Fill the cell in, or leave it blank.")
        if row.split:
            if row.split.casefold() not in SPLITS:
                raise TwopflError(f"{row.split!r} is no split. Write train, val or test.")
            self.splits[position] = SPLITS[row.split.casefold()]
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
    """The split and the label that a folder gives its images: train/cat and cat/train alike."""
    parts = [(part, _FILLER.sub("", identity(part))) for part in folder.split("/")]
    at = next((index for index, (_, word) in enumerate(parts) if word in SPLITS), None)
    ordered = parts if at is None else parts[at + 1 :] + parts[:at][::-1]
    label, word = next(((part, word) for part, word in ordered if word), ("", ""))
    unlabelled = word in _NO_LABEL or parts[0][1] in _NO_LABEL
    return "train" if at is None else SPLITS[parts[at][1]], "" if unlabelled else label


def _loose(path: str) -> str:
    """Windows ignores letter case, and macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", path).casefold()
