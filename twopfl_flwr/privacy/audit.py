"""An append-only log of what left a site, and of what a server received.

Each line holds the hash of the one before it, so that a changed or removed line shows.
"""

import hashlib
import json
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from twopfl_flwr.privacy.policy import Refusal
from twopfl_flwr.storage import append, explained

if TYPE_CHECKING:
    from flwr.app import Message, RecordDict

Entry = dict[str, Any]


@dataclass(frozen=True)
class AuditLog:
    path: Path

    def add(self, event: str, **fields: object) -> None:
        """It is on disk when this returns."""
        with explained(self.path), FileLock(self.path.with_name(f".{self.path.name}.lock")):
            last, is_torn = self._end()
            now = datetime.now(UTC).isoformat(timespec="seconds")
            entry = {"time": now, "event": event, **fields, "previous": _link(last)}
            start = "\n" * is_torn
            append(self.path, f"{start}{json.dumps(entry)}\n".encode())

    def entries(self) -> Iterator[Entry]:
        return filter(None, map(_parse, self._lines()))

    def breaks(self) -> list[int]:
        """The numbers of the lines that do not follow from the entry before them."""
        found, last = [], b""
        for number, line in enumerate(self._lines(), 1):
            if entry := _parse(line):
                found += [number] * (entry["previous"] != _link(last))
                last = line
        return found

    def _lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from file

    def _end(self) -> tuple[bytes, bool]:
        """The last whole entry, and whether a power cut has left the file in mid-line."""
        if not (self.path.exists() and self.path.stat().st_size):
            return b"", False
        with (
            self.path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            end, line = len(content), b""
            while end and not _parse(line):
                start = content.rfind(b"\n", 0, end - 1) + 1
                line, end = content[start:end], start
            return line if _parse(line) else b"", content[-1:] != b"\n"


def describe_reply(reply: "Message") -> Entry:
    """Its fields, their sizes in bytes, and its hash, which site and server work out alike."""
    about = reply.metadata
    entry: Entry = {"type": about.message_type, "message": about.reply_to_message_id}
    if reply.has_error():
        entry |= {"error": (code := reply.error.code), "fields": {}}
        if refusal := Refusal.of(code):
            entry["rule"] = refusal.rule
        content = f"error {code}"
    else:
        entry["fields"] = {"/".join(name): len(data) for name, _, data in _fields(reply.content)}
        content = content_hash(reply.content)
    # With the message's id, so that two replies which hold the same still differ.
    return entry | {"hash": _sha256(f"{about.reply_to_message_id} {content}".encode())}


def content_hash(content: "RecordDict") -> str:
    listed = [[name, kind, _sha256(data)] for name, kind, data in _fields(content)]
    return _sha256(json.dumps([sorted(content), listed]).encode())


def _fields(content: "RecordDict") -> Iterator[tuple[tuple[str, str], str, bytes]]:
    """Each value's record and key, its type and its bytes, in an order that sending preserves."""
    from flwr.app import Array

    for name, record in sorted(content.items()):
        for key, value in sorted(record.items()):
            if isinstance(value, Array):
                kind, data = f"{value.dtype} {tuple(value.shape)} {value.stype}", value.data
            elif isinstance(value, bytes):
                kind, data = "bytes", value
            else:
                kind, data = "json", json.dumps(value, default=lambda one: [one.hex()]).encode()
            yield (name, key), f"{type(record).__name__} {kind}", data


def _parse(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and entry.keys() >= {"event", "previous"} else None


def _link(line: bytes) -> str:
    return _sha256(line.removesuffix(b"\n"))


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
