"""A self-contained HTML page, with no scripts."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from twopfl_flwr.outcomes import ClassScores
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.tables import Table

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 1.2rem auto 3rem;
  padding: 0 1rem; color: #1a1a1a; background: white; overflow-wrap: anywhere }
h1 { font-size: 1rem; color: #555; margin: 0 } h2 { font-size: 1.1rem; margin: 1.8rem 0 .3rem }
p { margin: .5rem 0 } #answer { font-size: 1.35rem; line-height: 1.3; margin: .4rem 0 .8rem }
#warnings { border: 2px solid #B3261E; border-left-width: 8px; border-radius: 4px;
  background: #FDF0EE; padding: .1rem .9rem; margin: .8rem 0 }
#warnings strong { color: #B3261E } #warnings p { font-weight: 500 }
.remark { border-left: 4px solid #E69F00; padding-left: .7rem }
.note { color: #555; font-size: .9rem; margin: 0 0 .4rem }
img { width: 100%; max-width: 56rem; min-width: 38rem } section { overflow-x: auto }
details { margin: .6rem 0; padding: .4rem .8rem; border: 1px solid #ddd; border-radius: 4px }
summary { cursor: pointer; font-weight: 600 } details h2 { margin-top: .8rem; font-size: 1rem }
:not(details) + details { margin-top: 1.4rem }
table { border-collapse: collapse; font-size: .875rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .55rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap } th { overflow-wrap: normal; vertical-align: bottom }
:is(th, td):first-child, .text { text-align: left; white-space: normal; overflow-wrap: normal }
td.text { min-width: 9rem; overflow-wrap: anywhere }
.flagged { background: #FDF0EE } .flagged td:first-child { color: #B3261E; font-weight: 600 }
.flagged td:first-child::before { content: "\\26A0\\A0" }
td svg { display: block; width: 5rem; height: 5rem; border: 1px solid #bbb; fill: none }
td svg path { stroke: #aaa; stroke-dasharray: 4 } td svg circle { fill: #D55E00 }
td svg polyline { stroke: #0072B2; stroke-width: 2.5 }
@media (max-width: 40rem) { #answer { font-size: 1.15rem } }
</style>
"""
_LONGEST_FIGURE = 36  # In characters. A longer cell is text, so its column wraps.


@dataclass(frozen=True)
class ClassTable(Table):
    """Each row ends with its class's ROC curve. Thousands of these are quick, unlike figures."""

    classes: Sequence[ClassScores] = ()


@dataclass(frozen=True)
class Fold:
    """Closed until the reader opens it."""

    title: str
    parts: Sequence["Part"]


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str]


Part = Plot | Table | Fold | Section


@dataclass(frozen=True)
class Page:
    title: str
    answer: str
    parts: Sequence[Part] = ()
    warnings: Sequence[str] = ()
    remarks: Sequence[str] = ()  # The rest of the answer.
    notes: Sequence[str] = ()  # About the page itself.
    only_exported: Sequence[Table] = ()

    @property
    def text(self) -> str:
        """The opening, for a terminal."""
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return "\n".join([self.answer, *self.remarks, *warnings])

    def html(self) -> bytes:
        warnings = "".join(f"<p><strong>Warning.</strong> {escape(w)}</p>" for w in self.warnings)
        lines = [
            f"<title>{escape(self.title)}</title><h1>{escape(self.title)}</h1>",
            f'<p id="answer">{escape(self.answer)}</p>',
            f'<div id="warnings">{warnings}</div>' if warnings else "",
            *(f'<p class="remark">{escape(remark)}</p>' for remark in self.remarks),
            *map(_note, self.notes),
            *map(_part, self.parts),
        ]
        return (_HEAD + "\n".join(lines)).encode(errors="replace")

    def named(self) -> dict[str, Plot | Table]:
        """Its figures and tables, folded or not, by the name of their exported files."""
        parts = _unfolded([*self.parts, *self.only_exported])
        return {part.name: part for part in parts if part.name}

    def exports(self) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for name, part in self.named().items():
            if isinstance(part, Table):
                files |= part.files()
            else:
                files |= {f"{name}.{kind}": part.render(kind) for kind in ("pdf", "png")}
        return files


def _unfolded(parts: Sequence[Part]) -> Iterator[Plot | Table]:
    for part in parts:
        if isinstance(part, Fold):
            yield from _unfolded(part.parts)
        elif not isinstance(part, Section):
            yield part


def _part(part: Part) -> str:
    title = escape(part.title)
    if isinstance(part, Fold):
        return f"<details><summary>{title}</summary>{''.join(map(_part, part.parts))}</details>"
    if isinstance(part, Section):
        return f"<h2>{title}</h2>" + "".join(f"<p>{escape(text)}</p>" for text in part.paragraphs)
    if isinstance(part, Plot):
        source = base64.b64encode(part.render("svg")).decode()
        body = f'<img alt="{title}" src="data:image/svg+xml;base64,{source}">'
    else:
        body = _table(part)
    return f"{title and f'<h2>{title}</h2>'}{_note(part.note)}<section>{body}</section>"


def _note(text: str) -> str:
    return text and f'<p class="note">{escape(text)}</p>'


def _table(table: Table) -> str:
    kinds = [
        ' class="text"' * any(len(row[column]) > _LONGEST_FIGURE for row in table.rows)
        for column in range(len(table.header))
    ]

    def cells(tag: str, row: list[str]) -> str:
        pairs = zip(kinds, row, strict=True)
        return "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in pairs)

    header, rows = cells("th", table.header), [cells("td", row) for row in table.rows]
    if isinstance(table, ClassTable):
        header += "<th>ROC</th>"
        rows = [f"{row}<td>{_roc(one)}</td>" for row, one in zip(rows, table.classes, strict=True)]
    starts = ('<tr class="flagged">' if row[0] in table.flagged else "<tr>" for row in table.rows)
    body = "".join(f"{start}{row}</tr>" for start, row in zip(starts, rows, strict=True))
    return f"<table><tr>{header}</tr>{body}</table>"


def _roc(scores: ClassScores) -> str:
    if not scores.roc or scores.sensitivity is None or scores.specificity is None:
        return "–"
    points = dict.fromkeys(f"{100 * x:.0f},{100 * (1 - y):.0f}" for x, y in scores.roc)
    x, y = 100 * (1 - scores.specificity), 100 * (1 - scores.sensitivity)
    return (
        '<svg viewBox="-4 -4 108 108" role="img" aria-label="ROC curve"><path d="M0,100 100,0"/>'
        f'<polyline points="{" ".join(points)}"/><circle cx="{x:.0f}" cy="{y:.0f}" r="4"/></svg>'
    )
