"""Changes cells of a CSV file, and leaves the rest as its owner saved it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from twopfl_flwr.data.columns import column_key
from twopfl_flwr.data.sheets import HEADER_ROWS, Table, as_table, escaped, find_separator, read_text
from twopfl_flwr.errors import TwopflError


def with_cells(path: Path, column: str, values: Mapping[int, str]) -> bytes:
    """The file with these values in a column. Rows are numbered from 1, as in a spreadsheet."""

    def is_header(cells: Sequence[str]) -> bool:
        return column in map(column_key, cells) and len(list(filter(str.strip, cells))) > 1

    text, encoding = read_text(path)
    table, separator = as_table(text, [is_header]), find_separator(text, [is_header])
    headers = [list(map(column_key, row)) for row in table[:HEADER_ROWS] if is_header(row)]
    if separator and headers:
        at = min(headers, key=lambda header: "file" not in header).index(column)
        cells = {number - 1: escaped(value, "'") for number, value in values.items()}
        changed = "".join(_spliced(text, separator, at, cells))
        # It is read back, so that no odd quoting can put an answer in the wrong cell.
        if as_table(changed, [is_header]) == _expected(table, at, cells):
            # Excel needs a BOM to see UTF-8, and Windows-1252 lacks most letters.
            fits = encoding == "utf_16" or all(map(str.isascii, cells.values()))
            return changed.encode(encoding if fits else "utf_8_sig")
    raise TwopflError("cannot be changed safely. Save it again as CSV UTF-8.")


def _spliced(text: str, separator: str, at: int, cells: Mapping[int, str]) -> Iterator[str]:
    """Python's csv writer would requote every row, and drop spaces."""
    field = rf'( *"(?:[^"]|"")*" *|[^{separator}\r\n]*)([{separator}]|\r\n|\r|\n|\Z)'
    row = column = 0
    for cell, end in re.findall(field, text):
        if row in cells and column == at:
            cell = _quoted(cells[row])
        elif row in cells and column < at and end != separator:  # A row that stops short.
            cell += separator * (at - column) + _quoted(cells[row])
        yield cell + end
        row, column = (row, column + 1) if end == separator else (row + 1, 0)


def _quoted(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""')) if re.search('[",;|\t\r\n]', cell) else cell


def _expected(table: Table, at: int, cells: Mapping[int, str]) -> Table:
    return [
        [*row[:at], *[""] * (at - len(row)), cells[number], *row[at + 1 :]]
        if number in cells
        else row
        for number, row in enumerate(table)
    ]
