"""The code that a job runs at a site, known by the hash of its files. Nothing here imports it."""

import ast
import difflib
import hashlib
import io
import json
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

import yaml

from twopfl_flwr.config.compose import CONF_DIR
from twopfl_flwr.storage import explained

PACKAGE = "twopfl_flwr"
_FILE = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*\.py|conf/(\w[\w.-]*/)*\w[\w.-]*\.yaml")
_MOST_BYTES = 64_000_000  # Unpacked. Flower takes no bundle over 10 MB.
Json = dict[str, Any]


@dataclass(frozen=True)
class Code:
    files: Mapping[str, bytes]  # By their path in a bundle.

    @cached_property
    def hash(self) -> str:
        listed = sorted((name, hashlib.sha256(one).hexdigest()) for name, one in self.files.items())
        return hashlib.sha256(json.dumps(listed).encode()).hexdigest()

    @classmethod
    def of(cls, settings: Json) -> "Code":
        """This machine's twopfl, and its files for the classes that the settings name."""
        modules = [str(part["target"]).partition(".")[0] for part in targets(settings).values()]
        return cls({**_modules(modules), **installed().files}) if modules else installed()

    @classmethod
    def in_bundle(cls, bundle: bytes) -> Self:
        """Its Python files and defaults, in memory. A damaged bundle holds none."""
        try:
            with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
                entries = [one for one in archive.infolist() if _FILE.fullmatch(one.filename)]
                if sum(one.file_size for one in entries) > _MOST_BYTES:
                    return cls({})
                return cls({one.filename: archive.read(one) for one in entries})
        except Exception:  # Damage can make the zip reader raise anything.
            return cls({})

    def unpack(self, parent: Path) -> Path:
        """Returns the folder to import it from. Only approved code may be unpacked."""
        if not (folder := parent / self.hash).exists():
            with explained(folder):
                parent.mkdir(parents=True, exist_ok=True)
                partial = Path(tempfile.mkdtemp(dir=parent))
                for name, content in self.files.items():
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    (partial / name).write_bytes(content)
                partial.rename(folder)
        return folder

    def diff(self) -> str:
        """How it differs from the installed twopfl."""

        def lines(code: Code, name: str) -> list[str]:
            return [
                # An escape, or a change in the direction of writing, could hide a line.
                "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text) + "\n"
                for line in code.files.get(name, b"").splitlines()
                for text in [line.decode(errors="backslashreplace")]
            ]

        own = installed()
        return "".join(
            line
            for name in sorted({*own.files, *self.files})
            if own.files.get(name) != self.files.get(name)
            for line in difflib.unified_diff(
                lines(own, name), lines(self, name), f"installed/{name}", f"job/{name}"
            )
        )


@cache
def installed() -> Code:
    """The package's code and defaults, wherever they are installed, and nothing else."""
    package = Path(__file__).resolve().parents[1]
    return Code(_files(package, "*.py", PACKAGE) | _files(CONF_DIR, "*.yaml", "conf"))


def targets(settings: Json) -> dict[str, Json]:
    """By section, each class that the settings name, with its arguments, but for our own rivals.

    They are read as plain JSON, since another version's settings need not fit this one's schema.
    """
    return {
        section: {"target": part["target"], "arguments": part.get("arguments") or {}}
        for section, part in settings.items()
        if isinstance(part, dict) and part.get("target") is not None
        if not (section == "method" and part["target"] in _rivals())
    }


@cache
def _rivals() -> list[str | None]:
    methods = (one for name, one in installed().files.items() if name.startswith("conf/method/"))
    return [yaml.safe_load(method).get("target") for method in methods]


def _files(folder: Path, pattern: str, prefix: str) -> dict[str, bytes]:
    paths = {f"{prefix}/{one.relative_to(folder).as_posix()}": one for one in folder.rglob(pattern)}
    return {name: path.read_bytes() for name, path in paths.items() if _FILE.fullmatch(name)}


def _modules(names: Iterable[str]) -> dict[str, bytes]:
    """The files of these top-level modules, and of those that they import.

    What pip has installed is left out, as each machine's owner chooses that.
    """
    files, seen, due = dict[str, bytes](), {PACKAGE, *sys.stdlib_module_names}, list(names)
    while due:
        if (name := due.pop()) not in seen and name.isidentifier():
            seen.add(name)
            files |= (found := _module(name))
            due += [imported for source in found.values() for imported in _imports(source)]
    return files


def _module(name: str) -> dict[str, bytes]:
    if not (spec := PathFinder.find_spec(name, [*sys.path, str(Path.cwd())])):
        return {}
    path = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    if {"site-packages", "dist-packages"} & set(path.parts):
        return {}
    if path.is_dir():
        return _files(path, "*.py", name)
    return {path.name: path.read_bytes()} if path.suffix == ".py" else {}


def _imports(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Importing it will say so.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
