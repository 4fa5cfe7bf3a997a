"""A table of text, and its CSV, Markdown and LaTeX."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from twopfl_flwr.data.sheets import as_csv

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    **{"±": r"$\pm$", "φ": r"$\varphi$", "–": "--", "−": "$-$", "\n": " ", "*": "{*}"},
}


def as_markdown(text: str) -> str:
    """On one line, and showing just as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


@dataclass(frozen=True)
class Table:
    name: str  # Of its exported files. Without one, it is not exported.
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""  # Shown above it on a page.
    flagged: Collection[str] = ()  # The first cells of rows that a page marks with a warning.

    def files(self) -> dict[str, bytes]:
        return {
            f"{self.name}.csv": as_csv(self.header, self.rows, first_is_file=False),
            f"{self.name}.md": self.markdown().encode(),
            f"{self.name}.tex": self._latex().encode(),
        }

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            return f"| {' | '.join(map(as_markdown, cells))} |\n"

        return "".join(map(line, [self.header, ["---"] * len(self.header), *self.rows]))

    def _latex(self) -> str:
        def line(cells: list[str]) -> str:
            return " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells) + " \\\\\n"

        return (
            f"\\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}\n\\hline\n{line(self.header)}"
            f"\\hline\n{''.join(map(line, self.rows))}\\hline\n\\end{{tabular}}\n"
        )
