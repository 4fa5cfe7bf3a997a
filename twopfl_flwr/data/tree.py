"""Infers each image's split and class from the names of folders and files.

One level of folders gives the classes. An ambiguous layout is not guessed at: it is reported, with
the settings that would resolve it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from twopfl_flwr.data.declaration import Ambiguity, Declaration, literal
from twopfl_flwr.errors import listing
from twopfl_flwr.names import canonical, distinct, words

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
CANNOT_TELL = "cannot tell"  # An answer in a label-next list that gives no label.
_NO_LABEL = {"unlabelled", "unlabeled", "nolabel", "nolabels", "cannottell"}
# Words that say nothing about the class, as in test_set or a folder called images.
_FILLER = {"set", "data", "dataset", "images", "img", "imgs", "dicom"}
_PATIENT = re.compile(r"(patient|subject|participant|case)(id)?\d|(pat|pt|sub)\d\d|p\d{3}")
_BATCH = re.compile(
    r"(batch|part|chunk|shard|fold|folder|export|upload|task|plate|well|slide"
    r"|scans?|study|st|series|se|session|visit)\d"
)
_NAME_THEN_NUMBER = "^([^0-9]+?)[-_. (]*[0-9]"


@dataclass(frozen=True)
class FolderInfo:
    """What a folder's path says of the images in it."""

    split: str | None
    levels: dict[int, str]  # The folders that could be classes, by depth, the likeliest first.
    inside_split: bool  # As in train/cat, and not cat/train or cat.

    @property
    def label(self) -> str:
        return next(iter(self.levels.values()), "")


class Tree:
    def __init__(
        self, files: Sequence[str], declared: Declaration, patient_of: Callable[[str], str]
    ) -> None:
        self._declared, self._patient_of = declared, patient_of
        self._contents: dict[str, list[str]] = defaultdict(list)
        for file in files:
            self._contents[file.rpartition("/")[0]].append(file)
        paths = [folder.split("/") for folder in self._contents if folder]
        self._parents = {name for path in paths for name in path[:-1]}
        self._split_words: dict[str, set[str]] = defaultdict(set)
        for name in {name for path in paths for name in path}:
            split, rest = _split_and_rest(name)
            self._split_words[rest].update([split] if split else [])
        self._in_several_splits = {
            rest for rest, s in self._split_words.items() if rest and len(s) > 1
        }
        self._places: dict[str, FolderInfo] = {}

    def split(self, file: str) -> str | None:
        stated = (split for split, files in self._declared.splits.items() if files.match_file(file))
        return next(stated, self._place(file).split)

    def label(self, file: str) -> str:
        if self._is_stated_unlabelled(file):
            return ""
        if pattern := self._declared.class_pattern:
            return "" if _is_under_no_label(file) else name_part(pattern, file)
        return self._place(file).label

    def split_of(self, name: str) -> str | None:
        """bullet_train is a class. seg_train is a split if it holds folders, or has a seg_test."""
        split, rest = _split_and_rest(name)
        is_split = not rest or name in self._parents or rest in self._in_several_splits
        return split if is_split else None

    def ambiguity(self, files: Sequence[str]) -> Ambiguity | None:
        """The first ambiguity in the classes of these images, which no sheet covers."""
        if self._declared.class_folder is not None or self._declared.class_pattern:
            return None
        files = [file for file in files if not self._is_stated_unlabelled(file)]
        places = {file.rpartition("/")[0]: self._place(file) for file in files}
        labelled = {folder: place for folder, place in places.items() if place.levels}
        one_class = len({canonical(place.label) for place in labelled.values()}) == 1
        return (
            _several_levels(labelled)
            or (classes_in_names(files) if one_class else None)
            or _batches(labelled)
            or _beside_splits(places)
        )

    def _is_stated_unlabelled(self, file: str) -> bool:
        return bool(self._declared.unlabelled) and self._declared.without_label.match_file(file)

    def _place(self, file: str) -> FolderInfo:
        if (folder := file.rpartition("/")[0]) not in self._places:
            self._places[folder] = self._read(folder)
        return self._places[folder]

    def _read(self, folder: str) -> FolderInfo:
        parts = dict(enumerate(folder.split("/") if folder else [], 1))
        stated = self._declared.class_folder
        splits = {d: s for d, name in parts.items() if d != stated and (s := self.split_of(name))}
        at = min(splits, default=0)
        if stated is not None:
            levels = {stated: parts[stated]} if stated in parts else {}
        else:
            # In train/train, the second is a class of vehicle.
            if len(splits) > 1 and canonical(parts[len(parts)]) in SPLITS:
                del splits[len(parts)]
            levels = {
                d: name for d, name in parts.items() if _without_fillers(name) and d not in splits
            }
            # What lies in a patient's folder is that patient's studies and series.
            ends = [d for d, name in levels.items() if self._is_patient(name, folder)]
            end = min([*ends, self._declared.patient_folder or len(parts) + 1])
            after = {d: name for d, name in levels.items() if at < d < end}
            levels = after or {d: levels[d] for d in reversed(levels) if d < min(at, end)}
            if at and not levels and len(self._in_several_splits) > 1:
                rest = _split_and_rest(parts[at])[1]  # As in train_cat and test_dog.
                levels = {at: rest} if rest in self._in_several_splits else {}
        if any(map(means_no_label, parts.values())):
            levels = {}
        return FolderInfo(splits.get(at), levels, 0 < at <= min(levels, default=0))

    def _is_patient(self, name: str, folder: str) -> bool:
        """Whether `name` is the PatientID of three sampled files. One could match by chance."""
        files = self._contents[folder]
        patients = (canonical(self._patient_of(files[at])) for at in {0, len(files) // 2, -1})
        return all(p == canonical(name) or (p[2:] and p in words(name)) for p in patients)


def name_part(pattern: re.Pattern[str], file: str) -> str:
    match = pattern.search(file.rpartition("/")[2])
    return (match and match[1]) or ""


@lru_cache(4096)
def means_no_label(name: str) -> bool:
    return _without_fillers(name) in _NO_LABEL


def split_in(name: str) -> str | None:
    return _split_and_rest(name)[0]


def is_filler(name: str) -> bool:
    return not _without_fillers(name)


def classes_in_names(files: Sequence[str]) -> Ambiguity | None:
    pattern = re.compile(_NAME_THEN_NUMBER)
    names = [name_part(pattern, file).strip("-_. (") for file in files]
    counts = Counter(map(canonical, filter(None, names)))
    if len(counts) < 2 or min(counts.values()) < 2 or counts.total() < 0.9 * len(files):
        return None
    tops = [file.partition("/")[0] for file in files]
    strays = sorted(set(tops) - {top for top, name in zip(tops, names, strict=True) if name})
    return Ambiguity(
        f"The files' names, and not their folders, seem to give the classes: "
        f"{listing(distinct(filter(None, names)))}. Otherwise, state class_folder.",
        class_pattern=_NAME_THEN_NUMBER,
        **({"ignore": list(map(literal, strays))} if strays else {}),
    )


def _several_levels(labelled: Mapping[str, FolderInfo]) -> Ambiguity | None:
    places = labelled.values()
    inner: dict[str, set[str]] = defaultdict(set)
    for place in places:
        inner[place.label].add("/".join(list(place.levels.values())[1:]))
    # One stray subfolder, in a class that has images of its own, changes nothing.
    if all("" in names and len(names) <= 2 for names in inner.values()):
        return None
    by_depth: dict[int, set[tuple[str, str]]] = defaultdict(set)
    for place in places:
        for depth, name in place.levels.items():
            by_depth[depth].add((place.label, name))
    names = {depth: distinct(name for _, name in by_depth[depth]) for depth in sorted(by_depth)}
    likely = [d for d in names if len(names[d]) > 1 and not all(map(_is_batch, names[d]))]
    # Classes recur in every batch or site, while the folders within a class do not.
    recurring = [depth for depth in likely if len(by_depth[depth]) > len(names[depth])]
    level = next(iter(recurring + likely), 0)
    patients = [
        d for d in names if all(_PATIENT.match(_without_fillers(name)) for name in names[d])
    ]
    # Beside a train/, another folder of classes is held out, whatever it is called.
    trained = any(place.split == "train" for place in places) and level > 1
    others = (f for f, place in labelled.items() if not place.split and level in place.levels)
    held_out = sorted({folder.partition("/")[0] for folder in others}) if trained else []
    levels = "; ".join(f"level {depth} has {listing(names[depth])}" for depth in names)
    return Ambiguity(
        f"Folders lie within folders, and any level could give the classes: {levels}. "
        f"{f'Level {level}' if level else 'None'} seems to. For sites, use dataset=sites.",
        class_folder=level,
        **({"patient_folder": patients[0]} if patients else {}),
        **({"test": list(map(literal, held_out))} if held_out else {}),
    )


def _batches(labelled: Mapping[str, FolderInfo]) -> Ambiguity | None:
    if not (odd := {f: place for f, place in labelled.items() if _is_batch(place.label)}):
        return None
    names, depth = distinct(p.label for p in odd.values()), min(next(iter(odd.values())).levels)
    cause = f"{listing(names)}: these seem to be batches or patients, without labels. "
    cause += f"If they are classes, state class_folder = {depth}."
    if len(odd) < len(labelled):
        patterns = (re.sub(r"\d+", "[0-9]*", f"{literal(p.label)[1:]}/") for p in odd.values())
        return Ambiguity(cause, unlabelled=list(dict.fromkeys(patterns)))
    patients = {"patient_folder": depth} if _PATIENT.match(_without_fillers(names[0])) else {}
    return Ambiguity(cause, class_folder=0, **patients)


def _beside_splits(places: Mapping[str, FolderInfo]) -> Ambiguity | None:
    inside = {canonical(place.label) for place in places.values() if place.inside_split}
    outside = {f: place for f, place in places.items() if place.levels and not place.inside_split}
    if inside and (strays := [f for f, p in outside.items() if canonical(p.label) not in inside]):
        return Ambiguity(
            f"{listing(strays)}: not a split, nor a class that the splits have. It seems to hold "
            "images without labels. If it is a class, move it into train/.",
            unlabelled=list(map(literal, strays)),
        )
    flat = [f for f, place in places.items() if place.split and not place.levels and "/" not in f]
    if inside or not flat or all(place.split for place in outside.values()):
        return None
    cause = f"{flat[0]}/ could be a class or a split."
    if places[flat[0]].split == "train":
        return Ambiguity(f"{cause} It lies beside classes, so may be one.", class_folder=1)
    return Ambiguity(
        f"{cause} If it is a class, state class_folder = 1. More likely it has no labels.",
        unlabelled=list(map(literal, flat)),
    )


def _without_fillers(name: str) -> str:
    """The name's words, joined, without those in _FILLER."""
    found = words(name)
    return "".join(word for word in found if word not in _FILLER) if found else name


def _split_and_rest(name: str) -> tuple[str | None, str]:
    """The split that a name holds, if any, and its other words.

    Words also end at a number or a capital, as in train2017 and trainLabels.
    """
    found = words(re.sub(r"\d+|(?<=[a-z])(?=[A-Z])", " ", name))
    splits = {SPLITS[word] for word in found if word in SPLITS}
    rest = "_".join(word for word in found if word not in _FILLER and word not in SPLITS)
    return splits.pop() if len(splits) == 1 else None, rest


def _is_under_no_label(file: str) -> bool:
    return any(map(means_no_label, file.split("/")[:-1]))


def _is_batch(name: str) -> bool:
    """Whether it names a batch or patient, like a date, 40x or images_01. A number is a class."""
    rest = _without_fillers(name)
    if rest[:1].isdecimal():
        return bool(re.match(r"\d{4}-\d\d-\d\d|\d+[xX]$", name)) or words(name)[0] in _FILLER
    return bool(_BATCH.match(rest) or _PATIENT.match(rest))
