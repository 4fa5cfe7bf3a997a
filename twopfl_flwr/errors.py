"""The failures that a user can act on."""

from collections.abc import Iterable, Sequence

_SHOWN = 10


class TwopflError(Exception):
    """Names a cause and its fix. Commands print it as one message, without a traceback."""


class DeviceError(TwopflError):
    """A GPU is missing or out of memory."""


class DataProblems(TwopflError):
    """All that is wrong with a folder, so that it can be put right in one go."""

    def __init__(self, where: object, problems: Sequence[str]) -> None:
        lines = [f"{where} cannot be used as it is:", *problems[:_SHOWN]]
        if len(problems) > _SHOWN:
            lines.append(f"`twopfl check` lists {len(problems) - _SHOWN:,} more.")
        super().__init__("\n  ".join(lines))


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
