"""Finds the images and label sheets under a folder."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from twopfl_flwr.data import decode, sheets
from twopfl_flwr.data.cache import stamp
from twopfl_flwr.data.declaration import NAME, Declaration, read_declaration
from twopfl_flwr.data.limits import MAX_FILES
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import CONFIG, ROUNDS, SUGGESTIONS

_SYSTEM_FILES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "dicomdir", "$recycle.bin"}
_UNSUPPORTED = {"heic", "heif", "jp2", "jxl", "nii", "nrrd", "svs", "ppm", "pgm", "dng"}


@dataclass
class Found:
    """Paths are relative, with forward slashes."""

    declared: Declaration
    images: dict[str, str] = field(default_factory=dict)  # With each file's stamp.
    sheets: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def is_system_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILES


def walk(root: Path) -> Found:
    if not root.is_dir():
        raise TwopflError(f"There is no folder {root}. Give a folder of images, or an .npz file.")
    found = Found(read_declaration(root))
    _visit(str(root), "", found, ())
    if not found.images:
        found.problems.append(f"{root} holds no image, such as a PNG, JPEG, TIFF or DICOM file.")
    return found


def _visit(folder: str, prefix: str, found: Found, above: tuple[str, ...]) -> None:
    if (real := os.path.realpath(folder)) in above:
        return  # A symbolic link to a parent folder.
    try:
        with os.scandir(folder) as scan:
            entries = {entry.name: entry for entry in scan}
    except OSError as error:
        found.problems.append(f"{prefix or folder} cannot be opened ({error.strerror}).")
        return
    if prefix and entries.keys() >= {CONFIG, ROUNDS}:
        return  # A run's folder: its figures and predictions are not data.
    for name in sorted(entries):
        entry, path = entries[name], prefix + name
        if (
            is_system_file(name)
            or name == SUGGESTIONS
            or path == NAME
            or _is_ignored(path, entry, found)
        ):
            continue
        suffix = name.rpartition(".")[2].lower()
        try:
            if entry.is_dir():
                _visit(entry.path, f"{path}/", found, (*above, real))
            elif suffix in sheets.SUFFIXES:
                found.sheets.append(path)
            elif suffix in decode.SUFFIXES or (entry.is_file() and decode.is_dicom(entry.path)):
                found.images[path] = stamp(entry.stat())
            elif name.lower().startswith(NAME):
                found.problems.append(
                    f"{path} is not read. Make it {NAME}, at the top of the folder, or give the "
                    "folder that holds it."
                )
            elif suffix in _UNSUPPORTED:
                found.problems.append(f"{path} is in an unsupported format. Convert it to PNG.")
            elif suffix in ("xls", "xlsm", "ods", "numbers"):
                found.problems.append(f"{path} cannot be read. Save it as .xlsx or .csv instead.")
            else:
                found.others.append(path)
        except OSError as error:
            found.problems.append(f"{path} cannot be opened ({error.strerror}).")
        if len(found.images) + len(found.others) > MAX_FILES:
            raise TwopflError(f"{folder} brings the files over the limit of {MAX_FILES:,}.")


def _is_ignored(path: str, entry: os.DirEntry[str], found: Found) -> bool:
    declared = found.declared
    return bool(declared.ignore) and declared.ignored.match_file(path + "/" * entry.is_dir())
