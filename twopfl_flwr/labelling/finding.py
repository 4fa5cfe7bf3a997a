"""Finds the label-next list that a path stands for."""

import logging
import re
from pathlib import Path

from twopfl_flwr.data import lists
from twopfl_flwr.data.lists import LIST_NAME
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.layout import SITES

log = logging.getLogger(__name__)
NO_ARRAYS = "The page shows image files only. Fill in the .npz's train_labels instead."
_LISTS = f"{LIST_NAME}*.csv"
_COPYING_SECONDS = 2  # Copying a folder gives its files about the same time, in any order.


def find_list(path: Path) -> Path:
    """A list itself, or the newest in a folder."""
    if not path.exists():
        raise TwopflError(f"There is no {path}. Give a site's folder, or a {LIST_NAME} list.")
    if path.is_dir():
        return _newest(path)
    if path.suffix.lower() == ".npz":
        raise TwopflError(f"{path} holds arrays. {NO_ARRAYS}")
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise TwopflError(
            f"{path} is no .csv file. Give a site's folder, or a list that is saved as CSV."
        )
    return path


def lists_in(folder: Path) -> list[Path]:
    """By number."""
    return sorted(folder.glob(_LISTS), key=lambda path: [*map(int, re.findall(r"\d+", path.name))])


def _newest(folder: Path) -> Path:
    if not (times := {path: _when_made(path) for path in lists_in(folder)}):
        raise _no_list(folder)
    *_, newest = (path for path in times if times[path] > max(times.values()) - _COPYING_SECONDS)
    if older := [path.name for path in times if path != newest]:
        log.info(
            "%s is the newest list. The answers in %s still count; to go on with an older list, "
            "give its path.",
            *(newest.name, listing(older)),
        )
    return newest


def _when_made(path: Path) -> float:
    """Answers change a list's own time, but not that of the receipt that the run left with it."""
    receipt = lists.receipt(path)
    return (receipt if receipt.exists() else path).lstat().st_mtime


def _no_list(folder: Path) -> TwopflError:
    below = [*folder.glob(f"*/{_LISTS}"), *folder.glob(f"{SITES}/*/{_LISTS}")]
    if sites := sorted({str(path.parent) for path in below}):
        return TwopflError(f"{folder} has no list of its own. Give one of: {listing(sites)}")
    return TwopflError(
        f"{folder} has no {LIST_NAME}.csv. `twopfl run` writes one for each site that has "
        "unlabelled images. If it is in the run's folder, give its path, and the site's folder as "
        "--images."
    )
