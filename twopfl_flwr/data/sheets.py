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
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_HEADER_ROWS = 100  # How far down the header may be.


@dataclass(frozen=True)
class Row:
    number: int
    file: str
    label: str
    group: str


def read_sheet(path: Path) -> list[Row] | None:
    """None if it has no file and label columns."""
    try:
        tables = _workbook(path) if path.suffix.lower() == ".xlsx" else [_text_table(path)]
    except TwopflError:
        raise
    except Exception as error:  # A damaged workbook can make openpyxl raise anything.
        raise TwopflError(f"cannot be read ({error}). Save it again as .csv or .xlsx.") from error
    found = [rows for table in tables if (rows := _rows(table)) is not None]
    if len(found) > 1:
        raise TwopflError("has file and label columns on several tabs. Keep one such tab.")
    return found[0] if found else None


def as_csv(header: Sequence[str], rows: Iterable[Sequence[str]]) -> bytes:
    """The first column is a file. No cell starts a formula, and Excel knows the encoding."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    for file, *cells in rows:
        # ./ leaves a path as good as it was; for other text, spreadsheets know the apostrophe.
        writer.writerow([_defused(file, "./"), *(_defused(cell, "'") for cell in cells)])
    content = text.getvalue()
    return content.encode("ascii" if content.isascii() else "utf-8-sig", "surrogateescape")


def _defused(cell: str, prefix: str) -> str:
    return prefix + cell if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def _check_size(size: int) -> None:
    if size > MAX_MIB * 2**20:
        raise TwopflError(f"holds {size / 2**20:,.0f} MiB, over the limit of {MAX_MIB}. Split it.")


def _workbook(path: Path) -> list[list[list[str]]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_size(sum(entry.file_size for entry in archive.infolist()))
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # About styles.
        tabs = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for tab in tabs:
            tab.reset_dimensions()  # Some programs declare fewer rows than they write.
        return [
            [["" if cell is None else str(cell) for cell in row] for row in tab.values]
            for tab in tabs
        ]


def _text_table(path: Path) -> list[list[str]]:
    from charset_normalizer import from_bytes

    _check_size(path.stat().st_size)
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = str(from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=9).best() or "")
    # A title above the header would mislead the sniffer, so it is shown the header alone.
    head = text[:100_000].splitlines()[:_HEADER_ROWS]
    header = next((line for line in head if _is_header(re.split(r'[,;\t|"]', line))), None)
    if header is None:
        return []
    separator = csv.Sniffer().sniff(header, ",;\t|").delimiter
    lines = io.StringIO(text, newline="")
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _is_header(cells: Sequence[str]) -> bool:
    return {"file", "label"} <= {cell.strip().casefold() for cell in cells}


def _rows(table: list[list[str]]) -> list[Row] | None:
    start = next((n for n, cells in enumerate(table[:_HEADER_ROWS], 1) if _is_header(cells)), None)
    if start is None:
        return None
    header = [cell.strip().casefold() for cell in table[start - 1]]
    if "confidence" in header:
        raise TwopflError(
            "has a confidence column, so it looks like a model's guesses. Move it out of the "
            "folder or, if these are true labels, delete that column."
        )
    wanted = ("file", "label", "group")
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
        file, label, group = (named.get(name, "").strip() for name in wanted)
        if (file or label) and not _is_header(cells):
            escaped = label.startswith("'") and label[1:].startswith(_FORMULA_STARTS)
            rows.append(Row(number, file, label[escaped:], group))
    return rows
