"""Images that are not data: masks, and a copy of the folder inside itself."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from twopfl_flwr.data.declaration import Ambiguity, Declaration, literal

_MASK_FOLDER = re.compile(r"masks|segmentations?|gt|ground.?truths?|annotations|labels", re.I)
_MASK_WORD = re.compile(r"(?<![a-z])(masks?|seg|segmentations?|gt)(?![a-z])", re.I)


def extra_images(stamps: Mapping[str, str], declared: Declaration) -> dict[str, Ambiguity]:
    """The files that seem not to be data, each with the setting that would ignore it."""
    found = dict(_copied_trees(stamps)) | dict(_masks(stamps))
    # A pattern that starts with ! says that they are wanted.
    return {f: why for f, why in found.items() if declared.ignored.check_file(f).include is None}


def _copied_trees(stamps: Mapping[str, str]) -> Iterator[tuple[str, Ambiguity]]:
    below, others = defaultdict(list), set()
    for file, stamp in stamps.items():
        top, _, rest = file.partition("/")
        if "/" in rest and stamps.get(rest, "").partition(" ")[0] == stamp.partition(" ")[0]:
            below[top].append(file)
        else:
            others.add(top)
    for top in below.keys() - others:
        cause = f"{top}/ seems to be a copy of the folders beside it."
        why = Ambiguity(cause, ignore=[literal(top)])
        yield from ((file, why) for file in below[top])


def _masks(files: Collection[str]) -> Iterator[tuple[str, Ambiguity]]:
    """Masks are in a mask folder, or have a word such as "mask" that other files there lack."""
    sizes = Counter(file.rpartition("/")[0] for file in files)
    patterns = {folder: _mask_folder(folder, sizes) for folder in sizes}
    named: dict[str, dict[str, str]] = defaultdict(dict)
    found = {}
    for file in files:
        folder, _, name = file.rpartition("/")
        if pattern := patterns[folder]:
            found[file] = pattern
        elif (word := _MASK_WORD.search(name)) and not _MASK_WORD.search(folder):
            named[folder][file] = (
                (f"*{name[word.start() - 1]}" if word.start() else "") + word[0] + "*"
            )
    for folder, own in named.items():
        found |= own if len(own) < sizes[folder] else {}
    reasons = {
        pattern: Ambiguity(
            f"{file} and its like seem to be masks. To keep them, ignore '!{pattern}'.",
            ignore=[pattern],
        )
        for file, pattern in reversed(found.items())
    }
    return ((file, reasons[pattern]) for file, pattern in found.items())


def _mask_folder(folder: str, folders: Collection[str]) -> str | None:
    """The pattern that ignores this folder, if it holds masks.

    A name such as mask or with_mask is a class, unless a matching image folder is beside it.
    """
    parts = folder.split("/")
    for depth, name in enumerate(parts):
        twins = (
            "/".join([*parts[:depth], _MASK_WORD.sub(word, name).strip("-_ "), *parts[depth + 1 :]])
            for word in ("", "image", "images", "img")
        )
        if _MASK_FOLDER.fullmatch(name) or (
            _MASK_WORD.search(name) and any(twin.strip("/") in folders for twin in twins)
        ):
            return f"{literal(name)[1:]}/"
    return None
