"""Tables in and out: CSV, .xlsx and JSON Lines files, as rows of text."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from twopfl_flwr.errors import TwopflError

SUFFIXES = {"csv", "tsv", "xlsx", "jsonl"}
MAX_MIB = 512
GUESS_COLUMNS = ("file", "label", "confidence")
SUGGESTION, PURPOSE = "suggestion", "purpose"
LIST_COLUMNS = ("file", "label", SUGGESTION, PURPOSE)
TRAINING, SCORING = "training", "scoring"  # The purposes.
HEADER_ROWS = 100  # How far down the header may be.
# What a spreadsheet would run as a formula, or turn into a date or another number.
_NOT_TEXT = re.compile(r" *[-=+@\t\r\n]|(0\d+|\d{16,}|\d+([-/:eE]\d+)+|\d+(\.\d+){2,})$")
Table = list[list[str]]
RowTest = Callable[[Sequence[str]], bool]


def read_tables(path: Path, *tests: RowTest) -> list[Table]:
    """One table for each tab.

    A CSV's separator is the one under which most rows pass one of `tests`, tried in order.
    """
    try:
        if path.suffix.lower() == ".xlsx":
            return _workbook(path)
        text, _ = read_text(path)
        return [_json_lines(text) if path.suffix.lower() == ".jsonl" else as_table(text, tests)]
    except (TwopflError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook can make openpyxl raise anything.
        raise TwopflError(f"cannot be read ({error}). Save it again as .csv or .xlsx.") from error


def as_written(cell: str) -> str:
    """Without the apostrophe that `as_csv` may have added."""
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.match(cell[1:]) else cell


def as_csv(
    header: Sequence[str], rows: Iterable[Sequence[str]], first_is_file: bool = True
) -> bytes:
    """Escapes names that a spreadsheet would convert, and adds a BOM for Excel if not ASCII."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([escaped(cell, "'") for cell in header])
    for file, *cells in rows:
        # ./ keeps a path valid. For other text, spreadsheets understand a leading apostrophe.
        writer.writerow(
            [
                escaped(file, "./" if first_is_file else "'"),
                *(escaped(cell, "'") for cell in cells),
            ]
        )
    content = text.getvalue()
    return content.encode("ascii" if content.isascii() else "utf-8-sig", "surrogateescape")


def escaped(cell: str, prefix: str) -> str:
    """With `prefix`, if a spreadsheet would otherwise not keep it as text."""
    return prefix + cell if _NOT_TEXT.match(cell) else cell


def _check_size(size: int) -> None:
    if size > MAX_MIB * 2**20:
        raise TwopflError(f"holds {size / 2**20:,.0f} MiB, over the limit of {MAX_MIB}. Split it.")


def _workbook(path: Path) -> list[Table]:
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


def read_text(path: Path) -> tuple[str, str]:
    """The text, and its encoding."""
    from charset_normalizer import from_bytes

    _check_size(path.stat().st_size)
    encodings = ["utf_8", "utf_16", "cp1252"]
    fitting = from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=9)
    # Bytes are hardly ever valid UTF-8 by accident, however odd the text looks.
    found = min(fitting, key=lambda one: "utf_8" not in one.could_be_from_charset, default=None)
    # Almost any bytes decode as Windows-1252. Three accented letters in a row suggest it is wrong.
    if found is None or (found.encoding == "cp1252" and re.search(r"[\xc0-\xff]{3}", str(found))):
        raise TwopflError("is in an unknown encoding. Save it as CSV UTF-8.")
    return str(found), "utf_8_sig" if found.bom and found.encoding == "utf_8" else found.encoding


def _json_lines(text: str) -> Table:
    records = [json.loads(line) for line in io.StringIO(text, None) if line.strip()]
    header = list(dict.fromkeys(key for record in records for key in record))

    def cell(value: object) -> str:
        if isinstance(value, list):
            return "|".join(map(cell, value))
        return "" if value is None else str(value)

    return [header, *([cell(record.get(key)) for key in header] for record in records)]


def find_separator(text: str, tests: Sequence[RowTest]) -> str | None:
    head = text[:100_000].replace('"', "").splitlines()[: 2 * HEADER_ROWS]

    def lines_with(test: RowTest, separator: str | None) -> int:
        return sum(len(row) > 1 and test(row) for row in (line.split(separator) for line in head))

    # A title, or a comma in a name, misleads csv.Sniffer.
    for test in tests:
        if lines_with(test, separator := max(",;\t|", key=partial(lines_with, test))):
            return separator
    if any(lines_with(test, None) > len(head) / 3 for test in tests):
        raise TwopflError("has spaces as its separator. Save it with commas or tabs.")
    return None


def as_table(text: str, tests: Sequence[RowTest]) -> Table:
    if not (separator := find_separator(text, tests)):
        return [
            [cell.strip('" ') for cell in re.split("[,;\t|]", row)] for row in text.splitlines()
        ]
    # Remove spaces after a closing quote, which are harmless but which `strict` refuses.
    lines = io.StringIO(re.sub(rf'" +(?=[{separator}\r\n]|$)', '"', text), newline="")
    table: Table = []
    try:
        table.extend(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise TwopflError(f"row {len(table) + 1} has a stray quote. Remove it.") from error
    return table
