"""twopfl.toml: what a user states about a data folder, where its layout does not say."""

import difflib
import json
import re
import tomllib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pathspec import GitIgnoreSpec
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from twopfl_flwr.config.schema import Frozen, Scale
from twopfl_flwr.errors import TwopflError

NAME = "twopfl.toml"
_SHOWN = 10


def _has_one_group(pattern: re.Pattern[str]) -> re.Pattern[str]:
    if pattern.groups != 1:
        raise ValueError("Put one pair of brackets in it, around the name")
    return pattern


def _rises(scale: Scale) -> Scale:
    if scale[0] >= scale[1]:
        raise ValueError("Give it as [black, white], the lower first")
    return scale


def _are_patterns(lines: tuple[str, ...]) -> tuple[str, ...]:
    GitIgnoreSpec.from_lines(lines)
    return lines


Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
Patterns = Annotated[Names, AfterValidator(_are_patterns)]  # As in a .gitignore.
Pattern = Annotated[re.Pattern[str], AfterValidator(_has_one_group)]
Level = Annotated[int, Field(ge=0, strict=True)]  # 1 is a folder directly in the data folder.


class Declaration(Frozen):
    ignore: Patterns = ()
    unlabelled: Patterns = ()
    val: Patterns = ()
    test: Patterns = ()
    class_folder: Level | None = None
    class_pattern: Pattern | None = None
    classes: Names = ()
    file_column: str | None = None
    label_column: Names | None = None
    patient_column: Names | None = None
    patient_folder: Level = 0
    patient_pattern: Pattern | None = None
    dicom_patient_id: bool = True
    range: Annotated[Scale, AfterValidator(_rises)] | None = None

    @cached_property
    def ignored(self) -> GitIgnoreSpec:
        return GitIgnoreSpec.from_lines(self.ignore)

    @cached_property
    def without_label(self) -> GitIgnoreSpec:
        return GitIgnoreSpec.from_lines(self.unlabelled)

    @cached_property
    def splits(self) -> dict[str, GitIgnoreSpec]:
        stated = {"test": self.test, "val": self.val}
        return {split: GitIgnoreSpec.from_lines(lines) for split, lines in stated.items() if lines}


class Ambiguity(TwopflError):
    """A layout that can be read in several ways, and the settings that most likely resolve it."""

    def __init__(self, cause: str, **settings: Any) -> None:
        super().__init__(cause)
        self.settings = settings


def read_declaration(root: Path) -> Declaration:
    if not (path := root / NAME).is_file():
        return Declaration()
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TwopflError(
            f"{path} cannot be read: {error}. Write each key once, as in ignore = ['masks'], and "
            "save it as UTF-8."
        ) from error
    try:
        return Declaration.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        key, reason = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            closest = difflib.get_close_matches(key, Declaration.model_fields, 1, 0)[0]
            raise TwopflError(f"{path} has no setting {key!r}. Did you mean {closest}?") from error
        raise TwopflError(f"{path}: {key} is not valid. {reason}.") from error


def offer(root: Path, declared: Declaration, ambiguities: Sequence[Ambiguity]) -> str:
    """One message with the causes, and the twopfl.toml lines that resolve them.

    Suggested lists include the entries that the file already has.
    """
    settings: dict[str, Any] = {}
    for ambiguity in ambiguities:
        for key, value in ambiguity.settings.items():
            if key in ("ignore", "unlabelled", "test"):
                earlier = settings.get(key, getattr(declared, key))
                settings[key] = list(dict.fromkeys([*earlier, *value]))
            else:
                settings[key] = settings.get(key) or value
    instead = ", in place of its own" if settings.keys() & declared.model_fields_set else ""
    # These values are written alike in JSON and TOML.
    lines = (f"\n    {key} = {json.dumps(settings[key], ensure_ascii=False)}" for key in settings)
    causes = "\n  ".join(map(str, ambiguities[:_SHOWN]))
    return f"{causes}\n  If so, write in {root / NAME}{instead}:{''.join(lines)}"


def literal(path: str) -> str:
    """The pattern that matches this path alone."""
    return "/" + re.sub(r"[][*?\\]| $", r"\\\g<0>", path)
