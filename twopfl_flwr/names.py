"""When two spellings name the same class, or the same group."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import xxhash

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})([.,]00?)?")
_SERIAL_NUMBER = re.compile(r"(p|pt|pat|patient|s|sub|subject|case|id)?\W*_?0*\d{1,4}")


def spelling(name: str) -> str:
    """Without stray spaces, or the .0 that a spreadsheet adds."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(name)) else name


@lru_cache(4096)  # A sheet repeats its few labels on every row.
def canonical(name: str) -> str:
    name = spelling(unicodedata.normalize("NFKC", name))
    name = name.removesuffix(".") or name
    return str(int(name)) if _WHOLE_NUMBER.fullmatch(name) else name.casefold()


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """Each class once, as it is most often spelt: numbers by value, then words by alphabet."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(names).most_common():
        spellings.setdefault(canonical(name), spelling(name))
    numbers = sorted(filter(_WHOLE_NUMBER.fullmatch, spellings), key=int)
    return tuple(spellings[key] for key in numbers + sorted(spellings.keys() - set(numbers)))


def digest(text: str) -> str:
    """A short name for a long text."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def as_number(content: str | bytes | memoryview) -> int:
    """A quick digest that fits an int64."""
    if isinstance(content, str):
        content = content.encode(errors="surrogatepass")
    return xxhash.xxh3_64_intdigest(content) >> 1


def patient_number(name: str, kind: str = "") -> int:
    """0 for none. Numbers of two kinds, such as patients' and lesions', never match.

    It is odd for a serial number, such as P017, which another site may give to someone else.
    """
    if not (name := canonical(name)):
        return 0
    return as_number(f"{kind} {name}") & ~1 | bool(_SERIAL_NUMBER.fullmatch(name))


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", canonical(name))
