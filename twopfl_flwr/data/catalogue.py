"""Works out each image's split, label and patient from names and sheets. Decodes nothing."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

import numpy as np

from twopfl_flwr.data import decode, tree
from twopfl_flwr.data.columns import Row, Sheet, SheetReader, column_key, patient_kind
from twopfl_flwr.data.declaration import NAME, Ambiguity, literal, offer
from twopfl_flwr.data.extras import extra_images
from twopfl_flwr.data.images import Integers
from twopfl_flwr.data.lists import OFFERED
from twopfl_flwr.data.matching import Matcher, above
from twopfl_flwr.data.sheets import SCORING
from twopfl_flwr.data.tree import SPLITS, Tree
from twopfl_flwr.data.walk import walk
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.names import canonical, distinct, patient_number

_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])$")
_FORMAT_1_COLUMNS = ("group", "patient", "patientid")
# Limits on the search for labels in .txt, .json and .xml files.
_TEXT_FILES, _TEXT_BYTES, _NAMES = 20, 2**20, 200


class Catalogue:
    """`files`, `splits` and `labels` are parallel lists. The label "" means unlabelled."""

    def __init__(self, root: Path) -> None:
        found = walk(root)
        self.root, self.declared, self.stamps = root, found.declared, found.images
        self.files, self.has_sheet = list(found.images), False
        self.notes = [f"Not images, so left out: {listing(found.others)}."] if found.others else []
        self.requested = [False] * len(self.files)  # Labelled in a list of images to label next.
        self._faults, self._ambiguities = found.problems, list[Ambiguity]()
        self._sources: dict[int, str] = {}  # The row that gave an image its label.
        self._patients: dict[str, dict[int, str]] = defaultdict(dict)  # By column, then image.
        self._offered: list[str] = []

        self._tree = Tree(self.files, self.declared, cache(self._patient_id))
        self._folder_splits = list(map(self._tree.split, self.files))
        self.splits = [split or "train" for split in self._folder_splits]
        self.labels = list(map(self._tree.label, self.files))
        self._matcher = Matcher(root, self.files, self.splits.copy())
        if self.files:
            self._read(found.sheets, found.others)

    @property
    def classes(self) -> tuple[str, ...]:
        """Labels from a label-next list do not count, as they may be typos."""
        given = zip(self.labels, self.requested, strict=True)
        return distinct(label for label, requested in given if label and not requested)

    def problems(self, other_classes: Collection[str] = ()) -> list[str]:
        """The problems that stop a run. A label-next list may also use `other_classes`."""
        suggestions = (
            [offer(self.root, self.declared, self._ambiguities)] if self._ambiguities else []
        )
        self._check_answers(other_classes)
        return self._faults + suggestions

    def hint(self) -> str | None:
        """If nothing is labelled but file names seem to hold classes, the setting to use them."""
        found = None if any(self.labels) else tree.classes_in_names(self.files)
        return offer(self.root, self.declared, [found]) if found else None

    def patients(self, dicom: Integers, format_1: bool) -> Integers:
        """Patient ids: a row for each image, a column for each source of ids, and 0 for none."""
        declared, names = self.declared, list(self._patients)
        if format_1:
            names = [name for name in _FORMAT_1_COLUMNS if name in names][:1]
        table = np.zeros((len(self.files), len(names)), np.int64)
        for column, name in zip(table.T, names, strict=True):
            for position, patient in self._patients[name].items():
                column[position] = patient_number(patient, patient_kind(name))
        stated = []
        if level := declared.patient_folder:
            stated.append(["".join(f.split("/")[:-1][level - 1 : level]) for f in self.files])
        if pattern := declared.patient_pattern:
            stated.append([tree.name_part(pattern, file) for file in self.files])
        columns = [np.array(list(map(patient_number, names))) for names in stated]
        return np.column_stack(
            [table, *columns, dicom * (declared.dicom_patient_id and not format_1)]
        )

    def _patient_id(self, file: str) -> str:
        return decode.patient_of(self.root / file)

    def _read(self, sheet_names: list[str], others: list[str]) -> None:
        faults = len(self._faults)
        sheets, unrelated = self._read_sheets(sheet_names)
        all_read = len(self._faults) == faults and not self._ambiguities
        self.has_sheet = len(unrelated) < len(sheet_names)
        covered = set[tuple[str, str]]()
        # Label-next lists come last, as they only add labels.
        for name, sheet in sorted(sheets.items(), key=lambda item: item[1].is_list):
            covered |= self._apply_sheet(name, sheet)
        free = self._clear_unlisted(covered, sheets)

        extras = extra_images(self.stamps, self.declared)
        listed = {self.files[position] for position in self._sources}
        self._ambiguities += dict.fromkeys(why for f, why in extras.items() if f not in listed)
        if not covered:
            self._ambiguities += filter(None, map(self._labels_in_text, _texts(others)))
        # Skipped if a sheet could not be read, since its labels may replace the folders'.
        if ambiguity := all_read and self._tree.ambiguity([f for f in free if f not in extras]):
            self._ambiguities.append(ambiguity)
        if unrelated:
            remark = f"No header row with the columns file and label: {listing(unrelated)}."
            if covered or len(self.classes) > 1:
                self.notes.append(f"{remark} Left out.")
            else:
                cause = f"{remark} Add one, unless that is about something else."
                self._ambiguities.append(Ambiguity(cause, ignore=list(map(literal, unrelated))))
        self._check_stated(sheets.values() if all_read else None)
        self._check_one_label_each()
        if ambiguity or not all_read:
            self.labels = [
                label if at in self._sources else "" for at, label in enumerate(self.labels)
            ]

    def _read_sheets(self, names: list[str]) -> tuple[dict[str, Sheet], list[str]]:
        sheets, unrelated, classes = {}, [], set(map(canonical, set(self.labels) - {""}))
        for name in names:
            try:
                if sheet := SheetReader(
                    self.root, name, self.declared, self._matcher, classes
                ).read():
                    sheets[name] = sheet
                else:
                    unrelated.append(name)
            except Ambiguity as ambiguity:
                self._ambiguities.append(ambiguity)
            except TwopflError as error:
                self._faults.append(f"{name} {error}")
        return sheets, unrelated

    def _apply_sheet(self, name: str, sheet: Sheet) -> set[tuple[str, str]]:
        """Apply its rows, and return the (folder prefix, split) pairs that the sheet covers."""
        folder, own = posixpath.split(name)
        split, splits = tree.split_in(own.rpartition(".")[0]), set()
        for row in sheet.rows:
            if sheet.is_list:
                self._offered.append(row.suggestion)
                if not row.label:
                    continue
            try:
                wanted = SPLITS.get(row.split.casefold(), split)
                position = self._matcher.locate(folder, row.file, wanted)
                splits.add(self.splits[position])
                if sheet.is_list and position not in self._sources:
                    self.requested[position] = True
                if split and not self._folder_splits[position]:
                    self.splits[position] = split  # As when test.csv lists some of images/.
                self._apply(name, row, position)
                splits.add(self.splits[position])
                is_answer = self.requested[position] and self.labels[position]
                if is_answer and row.purpose == SCORING and self.splits[position] == "train":
                    self.splits[position] = "sample"
            except TwopflError as error:
                self._faults.append(f"{name} row {row.number}: {error}")
        if sheet.is_list or not sheet.label_columns:
            return set()
        return {(self._matcher.scope(folder), one) for one in splits or [split or "train"]}

    def _apply(self, sheet: str, row: Row, position: int) -> None:
        cells = (row.label, *row.patients.values())
        if faulty := next(filter(_SPREADSHEET_ERROR.match, cells), None):
            raise TwopflError(f"it holds the error {faulty}. Fill the cell in, or leave it blank.")
        if row.split:
            if row.split.casefold() not in SPLITS:
                raise TwopflError(f"{row.split!r} is no split. Write train, val or test.")
            self.splits[position] = SPLITS[row.split.casefold()]
        for column, patient in row.patients.items():
            if canonical(self._patients[column].setdefault(position, patient)) != canonical(
                patient
            ):
                raise TwopflError(f"{row.file} has another {column} on an earlier row. Keep one.")
        if not row.label or tree.means_no_label(row.label):
            return
        if (label := canonical(row.label)) == "-1":
            raise TwopflError("-1 may be a class or no label. Leave it blank, or rename the class.")
        if position not in self._sources:
            self.labels[position], self._sources[position] = row.label, f"{sheet} row {row.number}"
        elif canonical(self.labels[position]) != label:
            raise TwopflError(
                f"{row.file} is {row.label!r} here, but {self.labels[position]!r} in "
                f"{self._sources[position]}. Keep one."
            )

    def _clear_unlisted(self, covered: set[tuple[str, str]], sheets: dict[str, Sheet]) -> list[str]:
        """Unlabel images that a sheet covers but does not label. Returns the uncovered files."""
        classes, lost, free = {canonical(self.labels[at]) for at in self._sources}, [], []
        for position, file in enumerate(self.files):
            if position in self._sources:
                continue
            if not covered or covered.isdisjoint((f, self.splits[position]) for f in above(file)):
                free.append(file)
            elif self.labels[position]:
                if canonical(self.labels[position]) in classes:
                    lost.append(file)
                self.labels[position] = ""
        if not lost:
            return free
        self.notes.append(
            f"{len(lost):,} images in class folders are unlabelled, as a sheet has it."
        )
        # A table of class numbers and names also seems to name images, if those are numbered.
        self._ambiguities += [
            Ambiguity(
                f"{name} would leave {len(lost):,} images in class folders without a label. If it "
                f"should, state file_column = {sheet.guessed_column!r}. More likely it is no sheet "
                "of labels.",
                ignore=[literal(name)],
            )
            for name, sheet in sheets.items()
            if sheet.guessed_column is not None
        ]
        return free

    def _labels_in_text(self, name: str) -> Ambiguity | None:
        with (self.root / name).open(errors="replace") as file:
            text = file.read(_TEXT_BYTES)
        # Between quotes, commas or tags a name may hold spaces. A bare number could be anything.
        pieces = {*re.split(r"""["',;<>\t\n]""", text), *text.split()}
        tokens = {piece.strip() for piece in pieces if re.search(r"[^\W\d]", piece)}
        folder = posixpath.dirname(name)
        named = {at for token in tokens for at in self._matcher.candidates(folder, token)[:1]}
        if len(named) <= min(len(self.files) / 2, _NAMES):
            return None
        return Ambiguity(
            f"{name} names the images, but is no sheet. If it holds their labels, save those as a "
            ".csv with the columns file and label. It may hold none.",
            ignore=[literal(name)],
        )

    def _check_one_label_each(self) -> None:
        names = set(self.labels)
        classes, several = set(map(canonical, names)), set()
        for name in names:
            parts = {canonical(part) for part in re.split("[|;,]", name)}
            if len(parts) > 1 and ("|" in name or parts <= classes):
                several.add(name)
        self._refuse(
            [at for at in self._sources if self.labels[at] in several],
            "is several labels, and multi-label data is not supported. Give each image one.",
        )

    def _refuse(self, positions: Iterable[int], fault: str) -> None:
        for at in positions:
            self._faults.append(f"{self._sources.pop(at)}: {self.labels[at]!r} {fault}")
            self.labels[at] = ""

    def _check_stated(self, sheets: Collection[Sheet] | None) -> None:
        """Report settings in twopfl.toml that match nothing."""
        declared, path = self.declared, self.root / NAME
        if (declared.class_pattern or declared.class_folder) and not any(self.labels):
            key = "class_pattern" if declared.class_pattern else "class_folder"
            self._faults.append(f"{key} in {path} gives no image a class. Correct it.")
        used = {*self._patients, *(c for sheet in sheets or () for c in sheet.label_columns)}
        for column in [*(declared.label_column or ()), *(declared.patient_column or ())]:
            if sheets is not None and column and column_key(column) not in used:
                self._faults.append(f"No sheet has the column {column!r} of {path}. Correct it.")
        stated = declared.patient_folder or declared.patient_pattern
        if stated and not self.patients(np.zeros(len(self.files), int), False).any():
            self._faults.append(f"{path} gives no image a patient. Correct it.")

    def _check_answers(self, other_classes: Collection[str]) -> None:
        if not (answers := [at for at in self._sources if self.requested[at]]):
            return
        path = self.root / OFFERED
        kept = path.read_text("utf-8", "replace").splitlines() if path.is_file() else []
        known = [*self.classes, *self.declared.classes, *other_classes, *kept, *self._offered]
        if classes := distinct(filter(None, known)):
            allowed = set(map(canonical, classes))
            self._refuse(
                [at for at in answers if canonical(self.labels[at]) not in allowed],
                f"is not one of the classes ({listing(classes)}). Correct it or, if it is new, "
                f"list it as `classes` in {NAME}.",
            )


def _texts(others: Iterable[str]) -> list[str]:
    """The text files that may hold labels. Many such files are per-image annotations."""
    texts = [name for name in others if name.lower().endswith((".txt", ".json", ".xml"))]
    return texts if len(texts) <= _TEXT_FILES else []
