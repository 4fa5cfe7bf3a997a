"""Runs on federations of real images, which several benchmarks share.

ROOT/SEED/TASK is a folder of sites, each with a labelled test folder. ROOT/SEED/TASK-all-labels is
the same with every label shown. `python -m benchmarks.shifted` makes such a pair.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from twopfl_flwr.config.compose import compose
from twopfl_flwr.engine.sweep import run_once


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog=__doc__.partition("\n")[2])
    parser.add_argument("root", type=Path, metavar="ROOT")
    parser.add_argument("tasks", nargs="+", metavar="TASK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--out", type=Path, default=Path("runs/sites"))
    return parser


def run(arguments: argparse.Namespace, root: Path, seed: int, words: str = "method=2pfl") -> Path:
    """Returns the run's folder. A run that has finished is not repeated."""
    job = [f"seed={seed}", *words.split()]
    settings = compose(["dataset=sites", f"dataset.root='{root}'", *job, *arguments.set])
    with redirect_stdout(sys.stderr):
        return run_once(arguments.out, " ".join([root.name, *job]), settings.but(report=False))
