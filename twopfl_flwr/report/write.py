"""`twopfl report`."""

from dataclasses import dataclass
from pathlib import Path

from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import EXPORTS, REPORT
from twopfl_flwr.report import drawing, one_run, sweep
from twopfl_flwr.report.runs import find_runs, is_run, read_run
from twopfl_flwr.storage import write_whole


@dataclass(frozen=True)
class Written:
    path: Path
    answer: str
    problems: list[str]  # Damaged runs, which were left out.


def write_report(folder: Path, export: bool = False) -> Written:
    problems: list[str] = []
    with drawing.style():
        if is_run(folder):
            page = one_run.page(read_run(folder))
        else:
            runs, problems = find_runs(folder)
            if not runs:
                raise TwopflError(
                    "\n  ".join(
                        [f"{folder} holds no run. Give the out= of a run or a sweep.", *problems]
                    )
                )
            page = sweep.page(runs, problems)
        write_whole(folder / REPORT, page.html())
        for name, content in page.exports().items() if export else ():
            write_whole(folder / EXPORTS / name, content)
    return Written(folder / REPORT, page.text, problems)
