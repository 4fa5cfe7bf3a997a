"""A self-contained HTML page, with no scripts."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.tables import Table

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem;
  color: #1a1a1a; background: white; overflow-wrap: anywhere }
h1 { font-size: 1.1rem; color: #555 } h2 { font-size: 1.1rem; margin: 2.2rem 0 .5rem }
#answer { font-size: 1.4rem } .note { border-left: 4px solid #E69F00; padding-left: .7rem }
img { width: 100% } section { overflow-x: auto }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap } th { overflow-wrap: normal }
td:nth-child(2):last-child { white-space: normal; text-align: left }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: normal }
</style>
"""


@dataclass(frozen=True)
class Page:
    title: str
    answer: str
    parts: Sequence[Plot | Table]
    notes: list[str]

    def html(self) -> bytes:
        lines = [
            f"<title>{escape(self.title)}</title><h1>{escape(self.title)}</h1>",
            f'<p id="answer">{escape(self.answer)}</p>',
            *(f'<p class="note">{escape(note)}</p>' for note in self.notes),
            *(
                f"<h2>{escape(part.title)}</h2><section>{_body(part)}</section>"
                for part in self.parts
            ),
        ]
        return (_HEAD + "\n".join(lines)).encode(errors="replace")

    def exports(self) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for part in self.parts:
            if isinstance(part, Table):
                files |= part.files()
            else:
                files |= {f"{part.name}.{kind}": part.render(kind) for kind in ("pdf", "png")}
        return files


def _body(part: Plot | Table) -> str:
    if isinstance(part, Plot):
        source = base64.b64encode(part.render("svg")).decode()
        return f'<img alt="{escape(part.title)}" src="data:image/svg+xml;base64,{source}">'
    return (
        f"<table>{_row('th', part.header)}{''.join(_row('td', row) for row in part.rows)}</table>"
    )


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
