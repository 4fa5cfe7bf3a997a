"""Label sheets: which of a table's columns give the file, the label and the patient."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twopfl_flwr.data.declaration import Ambiguity, Declaration, literal
from twopfl_flwr.data.lists import LIST_NAME
from twopfl_flwr.data.matching import Matcher
from twopfl_flwr.data.sheets import HEADER_ROWS, PURPOSE, SUGGESTION, Table, as_written, read_tables
from twopfl_flwr.data.tree import SPLITS
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.names import canonical, words

_PATIENT = re.compile(r"(patient|subject|participant)(id|no|number|name)?|group")
_PART_OF_PATIENT = re.compile(r"(case|lesion|study)id")
_LIKELY_LABEL = re.compile(r"label|class|diagnos|^dx$|finding|target|categor|grade|level")
_MIN_NUMERIC_NAMES = 50
_SAMPLE = 2000  # Rows that are enough to tell the columns apart.


@dataclass(frozen=True)
class Row:
    number: int
    file: str
    label: str
    patients: dict[str, str]  # By `column_key`.
    split: str
    suggestion: str
    purpose: str


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    is_list: bool  # Whether it is a label-next list, even if renamed.
    label_columns: list[str]
    guessed_column: str | None  # The file column, if it was found by its values and not its header.


def column_key(column: str) -> str:
    return "".join(words(column)) or column.strip()


def patient_kind(column: str) -> str:
    """The namespace of a column's ids: shared for patients, separate for lesions and the like."""
    return column if _PART_OF_PATIENT.fullmatch(column) else ""


class SheetReader:
    def __init__(
        self,
        root: Path,
        name: str,
        declared: Declaration,
        matcher: Matcher,
        folder_classes: set[str],
    ) -> None:
        self._folder_classes = folder_classes
        self._path, self._name, self._declared, self._matcher = root / name, name, declared, matcher
        self._folder = posixpath.dirname(name)
        self._file_headers = column_key(declared.file_column or "file"), "file"
        self._stated = [column_key(column) for column in declared.label_column or () if column]

    def read(self) -> Sheet | None:
        """None if it has nothing to do with the images."""
        tables = read_tables(self._path, _is_usual_header, self._names_image, self._label_header)
        headed = [(table, at) for table in tables if (at := self._header_row(table)) is not None]
        if not headed:
            for table in tables:
                if sheet := self._without_label_column(table):
                    return sheet
            return None
        sheets = [sheet for table, at in headed if (sheet := self._sheet(table, at))]
        if len(sheets) > 1:
            raise TwopflError("has file and label columns on several tabs. Keep one such tab.")
        if not sheets:
            raise Ambiguity(
                f"{self._name} has a label column, but none called file, and none that names "
                "these images. Rename the images' column, unless it is about something else.",
                ignore=[literal(self._name)],
            )
        return sheets[0]

    def _names_image(self, cells: Sequence[str]) -> bool:
        return any(map(self._images, cells))

    def _label_header(self, cells: Sequence[str]) -> bool:
        return bool(self._label_columns(list(map(column_key, cells))))

    def _images(self, cell: str) -> list[int]:
        return self._matcher.candidates(self._folder, cell.strip())

    def _label_columns(self, header: Sequence[str]) -> list[str]:
        if self._stated and set(self._stated) <= set(header):
            return self._stated
        return ["label"] if "label" in header else []

    def _header_row(self, table: Table) -> int | None:
        headers = [list(map(column_key, cells)) for cells in table[:HEADER_ROWS]]
        found = [
            number
            for number, header in enumerate(headers)
            if self._label_columns(header) and len(list(filter(None, header))) > 1
        ]
        return min(found, key=lambda number: "file" not in headers[number], default=None)

    def _file_column(self, header: Sequence[str], body: Table) -> int | None:
        for name in self._file_headers:
            if name in header:
                return header.index(name)
        named: list[set[int]] = [set() for _ in header]
        for cells in body[:_SAMPLE]:
            for images, cell in zip(named, cells, strict=False):
                images.update(self._images(cell)[:1])
        counts = [len(images) for images in named]
        if not (most := max(counts, default=0)):
            return None
        # If images are numbered, row numbers match them too, so prefer a file-like header.
        best = [column for column, count in enumerate(counts) if count > 0.9 * most]
        likely = [c for c in best if re.search("file|path|im(a?g)|id$", header[c])] or best
        if len(likely) > 1 and not self._agree(likely, body[:_SAMPLE]):
            names = [header[column] for column in likely]
            raise Ambiguity(
                f"In {self._name}, each of {listing(names)} could name the images; perhaps the "
                "first does.",
                file_column=names[0],
            )
        return min(likely, key=lambda c: sum(len(self._images(r[c])) for r in body[:9] if r[c:]))

    def _agree(self, columns: Sequence[int], body: Table) -> bool:
        """Whether these columns name the same image in each row, as a name and a path would."""
        rows = ([set(self._images(row[c])) for c in columns] for row in body if row[columns[-1] :])
        return all(set.intersection(*row) for row in rows if all(row))

    def _patient_columns(self, header: Sequence[str]) -> list[str]:
        if self._declared.patient_column is not None:
            return [
                name for name in map(column_key, self._declared.patient_column) if name in header
            ]
        return [c for c in header if _PATIENT.fullmatch(c) or _PART_OF_PATIENT.fullmatch(c)]

    def _sheet(self, table: Table, at: int) -> Sheet | None:
        header = list(map(column_key, table[at]))
        if (file := self._file_column(header, table[at + 1 :])) is None:
            return None
        if "confidence" in header or "submission" in words(self._name):
            raise Ambiguity(
                f"{self._name} looks like a model's guesses, by its name or its confidence column. "
                "If they are true labels, rename that. More likely it should be left out.",
                ignore=[literal(self._name)],
            )
        labels, patients = self._label_columns(header), self._patient_columns(header)
        split = _split_column(header, table[at + 1 :], taken=[header[file], *labels])
        wanted = filter(None, [header[file], *labels, *patients, split])
        if doubled := [name for name in wanted if header.count(name) > 1]:
            raise TwopflError(f"row {at + 1} has two {doubled[0]} columns. Keep one.")
        spellings = {name: table[at][header.index(name)].strip() for name in labels}
        rows = []
        for number, cells in enumerate(table[at + 1 :], at + 2):
            if any(cell.strip() for cell in cells[len(header) :]):
                raise TwopflError(
                    f"row {number} has more cells than the header. Put quotes around a name that "
                    "holds the separator."
                )
            cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
            if column_key(cells[file]) == header[file] != "":
                continue  # The header again, as where two sheets were joined.
            named = dict(zip(header, cells, strict=False))
            label = _label(number, {spellings[name]: named[name] for name in labels})
            if cells[file] or label:
                own = {name: named[name] for name in patients if name and named[name]}
                listed = as_written(named.get(SUGGESTION, "")), named.get(PURPOSE, "").casefold()
                rows.append(Row(number, cells[file], label, own, named.get(split, ""), *listed))
        is_list = SUGGESTION in header or self._path.name.lower().startswith(LIST_NAME)
        is_known = header[file] in self._file_headers
        return Sheet(rows, is_list, labels, None if is_known else table[at][file].strip())

    def _without_label_column(self, table: Table) -> Sheet | None:
        naming = [n for n, cells in enumerate(table[:_SAMPLE]) if self._names_image(cells)]
        names = {cell for n in naming for cell in table[n] if self._images(cell)}
        # A few numbers in a table about something else may happen to be images' names.
        is_few = len(names) < min(self._matcher.images / 2, _MIN_NUMERIC_NAMES)
        if is_few and all(map(_is_number, names)):
            self._refuse_labels_by_patient(table)
            return None
        # The header is the fullest row above the first image, and lacks at most one of its cells.
        *widths, width = (len(list(filter(str.strip, cells))) for cells in table[: naming[0] + 1])
        at = widths.index(max(widths)) if widths and max(widths) >= width - 1 else None
        if at is None or not any(table[at]):
            raise Ambiguity(
                f"{self._name} names images, but has no header row. Add one, such as file,label, "
                "unless it holds no labels.",
                ignore=[literal(self._name)],
            )
        if self._declared.label_column is not None and not self._stated:
            return self._sheet(table, at)
        header = [cell.strip() for cell in table[at]]
        cause = f"{self._name} names images, but its header ({listing(header)}) has no "
        cause += f"{listing(self._declared.label_column or ['label'])} column."
        if not self._stated:
            if guess := self._likely_labels(header, table[at + 1 : at + _SAMPLE]):
                raise Ambiguity(f"{cause} The labels may be in {guess!r}.", label_column=guess)
            cause += " If one of those gives the labels, state it as label_column."
            if self._patient_columns(list(map(column_key, header))):
                raise Ambiguity(f"{cause} It may give only the patients.", label_column="")
        raise Ambiguity(f"{cause} It may hold no labels.", ignore=[literal(self._name)])

    def _refuse_labels_by_patient(self, table: Table) -> None:
        for at, cells in enumerate(table[:HEADER_ROWS]):
            header = list(map(column_key, cells))
            for column in map(header.index, self._patient_columns(header)):
                if any(
                    row[column:] and canonical(row[column]) in self._folder_classes
                    for row in table[at:]
                ):
                    raise TwopflError(
                        "has a row for each patient's folder. Give it a row for each image, with "
                        "the columns file, label and patient, or ignore it in twopfl.toml."
                    )

    def _likely_labels(self, header: Sequence[str], body: Table) -> str | list[str] | None:
        names = list(map(column_key, header))
        taken = {"", "split", *self._patient_columns(names)}
        file = self._file_column(names, body)
        rows = [row for row in body if len(row) >= len(header) and any(row)]
        columns = {
            header[at]: [canonical(row[at]) for row in rows]
            for at, name in enumerate(names)
            if name not in taken and at != file
        }
        binary = {name: cells for name, cells in columns.items() if set(cells) <= {"0", "1", ""}}
        ones_per_row = {row.count("1") for row in zip(*binary.values(), strict=True)}
        is_one_hot = len(binary) > 1 and ones_per_row - {0} == {1}
        if is_one_hot and all("1" in cells for cells in binary.values()):
            return list(binary)
        if likely := [name for name in columns if _LIKELY_LABEL.search(column_key(name))]:
            return likely[0]
        # Guess only if there is one other column. Among several, it could be sex or licence.
        name, values = next(iter(columns.items()), ("", []))
        is_only_candidate = len(header) == 2 and len(self._folder_classes) < 2
        return name if is_only_candidate and 1 < len(set(values)) < len(values) else None


def _split_column(header: Sequence[str], body: Table, taken: Sequence[str]) -> str:
    """The column called split or, failing that, one that holds only names of splits."""
    for at, name in enumerate(header if "split" not in header else ()):
        values = {row[at].strip().casefold() for row in body[:_SAMPLE] if row[at:]} - {""}
        if name not in taken and values and values <= SPLITS.keys():
            return name
    return "split"


def _is_usual_header(cells: Sequence[str]) -> bool:
    return {"file", "label"} <= set(map(column_key, cells))


def _is_number(cell: str) -> bool:
    return canonical(cell).isdecimal()


def _label(number: int, cells: dict[str, str]) -> str:
    """A row's label, from a single column or from one-hot columns."""
    if len(cells) == 1:
        return as_written(*cells.values())
    one_hot = {name: canonical(cell) for name, cell in cells.items()}
    if set(one_hot.values()) - {"0", "1", ""}:
        raise TwopflError(f"row {number} has more than 0 and 1 in its class columns. Use those.")
    return "|".join(name for name, flag in one_hot.items() if flag == "1")
