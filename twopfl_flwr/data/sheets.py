"""Label sheets, in and out: CSV and .xlsx files whose columns are file, label and maybe group."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from twopfl_flwr.errors import TwopflError

SUFFIXES = {"csv", "tsv", "xlsx"}
MAX_MIB = 512
GUESS_COLUMNS = ("file", "label", "confidence")
LIST_COLUMNS = ("file", "label", "suggestion")
_GROUP_COLUMNS = ("group", "patient", "patient_id", "patient id", "patientid")
# What a spreadsheet would run as a formula, or turn into a date or another number.
_NOT_TEXT = re.compile(r" *[-=+@\t\r\n]|(0\d+|\d{16,}|\d+([-/:eE]\d+)+|\d+(\.\d+){2,})$")
_HEADER_ROWS = 100  # How far down the header may be.


@dataclass(frozen=True)
class Row:
    number: int
    file: str
    label: str
    group: str
    split: str


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    is_list: bool  # A list of images to label next, under whatever name.


def read_sheet(path: Path) -> Sheet | None:
    """None if it has no file and label columns."""
    try:
        tables = _workbook(path) if path.suffix.lower() == ".xlsx" else [_text_table(path)]
    except TwopflError:
        raise
    except Exception as error:  # A damaged workbook can make openpyxl raise anything.
        raise TwopflError(f"cannot be read ({error}). Save it again as .csv or .xlsx.") from error
    found = [sheet for table in tables if (sheet := _sheet(table))]
    if len(found) > 1:
        raise TwopflError("has file and label columns on several tabs. Keep one such tab.")
    if not found and any(
        "label" in _names(row) for table in tables for row in table[:_HEADER_ROWS]
    ):
        raise TwopflError(
            "has a column called label, but none called file. Rename the images' one."
        )
    return found[0] if found else None


def as_csv(
    header: Sequence[str], rows: Iterable[Sequence[str]], first_is_file: bool = True
) -> bytes:
    """Every name stays text, and Excel knows the encoding."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([_defused(cell, "'") for cell in header])
    for file, *cells in rows:
        # ./ leaves a path as good as it was; for other text, spreadsheets know the apostrophe.
        writer.writerow(
            [
                _defused(file, "./" if first_is_file else "'"),
                *(_defused(cell, "'") for cell in cells),
            ]
        )
    content = text.getvalue()
    return content.encode("ascii" if content.isascii() else "utf-8-sig", "surrogateescape")


def _defused(cell: str, prefix: str) -> str:
    return prefix + cell if _NOT_TEXT.match(cell) else cell


def _check_size(size: int) -> None:
    if size > MAX_MIB * 2**20:
        raise TwopflError(f"holds {size / 2**20:,.0f} MiB, over the limit of {MAX_MIB}. Split it.")


def _workbook(path: Path) -> list[list[list[str]]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_size(sum(entry.file_size for entry in archive.infolist()))
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # About styles.
        tabs = openpyxl.load_workbook(file, data_only=True).worksheets
    for tab in tabs:
        for merged in list(tab.merged_cells.ranges):
            # A patient's name, merged down several rows, holds for each.
            if merged.min_col == merged.max_col:
                value = merged.start_cell.value
                tab.unmerge_cells(str(merged))
                for row, column in merged.cells:
                    tab.cell(row, column).value = value
    return [
        [["" if cell is None else str(cell) for cell in row] for row in tab.values] for tab in tabs
    ]


def _text_table(path: Path) -> list[list[str]]:
    from charset_normalizer import from_bytes

    _check_size(path.stat().st_size)
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = str(from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=9).best() or "")
    # The separator is the one that gives the header; a title or a comma misleads csv.Sniffer.
    head = text[:100_000].splitlines()[:_HEADER_ROWS]
    for separator in ",;\t|":
        if any(_is_header(line.replace('"', "").split(separator)) for line in head):
            break
    else:
        return [re.split(r'[,;\t|"]', line) for line in head[:1]]
    # Spaces after a closing quote are the one looseness that `strict` would refuse.
    lines = io.StringIO(re.sub(rf'" +(?=[{separator}\r\n]|$)', '"', text), newline="")
    table: list[list[str]] = []
    try:
        table.extend(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise TwopflError(f"row {len(table) + 1} has a stray quote. Remove it.") from error
    return table


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _is_header(cells: Sequence[str]) -> bool:
    return {"file", "label"} <= set(_names(cells))


def _sheet(table: list[list[str]]) -> Sheet | None:
    start = next((n for n, cells in enumerate(table[:_HEADER_ROWS], 1) if _is_header(cells)), None)
    if start is None:
        return None
    header = _names(table[start - 1])
    if "confidence" in header:
        raise TwopflError(
            "has a confidence column, so it looks like a model's guesses. Move it out of the "
            "folder or, if these are true labels, delete that column."
        )
    wanted = ("file", "label", next((n for n in _GROUP_COLUMNS if n in header), "group"), "split")
    if doubled := [name for name in wanted if header.count(name) > 1]:
        raise TwopflError(f"row {start} has two {doubled[0]} columns. Keep one.")
    rows = []
    for number, cells in enumerate(table[start:], start + 1):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise TwopflError(
                f"row {number} has more cells than the header. Put quotes around a name that "
                "holds the separator."
            )
        named = dict(zip(header, cells, strict=False))
        file, label, group, split = (named.get(name, "").strip() for name in wanted)
        if (file or label) and not _is_header(cells):
            escaped = label.startswith("'") and _NOT_TEXT.match(label[1:])
            rows.append(Row(number, file, label[1:] if escaped else label, group, split))
    return Sheet(rows, is_list=LIST_COLUMNS[-1] in header)
