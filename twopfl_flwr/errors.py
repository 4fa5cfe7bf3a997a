"""The failures that a user can act on."""

import errno
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_SHOWN = 10
# By their text, so that no command imports PyTorch for this. Most are plain RuntimeErrors.
_GPU_FULL = "^OutOfMemoryError|(CUDA|HIP) error: out of memory|STATUS_ALLOC_FAILED"
_CPU_FULL = "DefaultCPUAllocator|bad_alloc|bad allocation|Cannot allocate memory"
_TRAIN_ON_LESS = (
    "Lower workers (clients trained side by side), recipe.batch_size, dataset.size or "
    "model.min_size."
)


class TwopflError(Exception):
    """Names a cause and its fix. Commands print it as one message, without a traceback."""


class DeviceError(TwopflError):
    """A GPU cannot be used, or memory has run out."""


class MethodError(TwopflError):
    """A mistake in a method's code, or its file is not there."""


class InvalidUpdate(TwopflError):
    """Says why, in our own words and never the sender's."""


class MaskingError(TwopflError):
    """A step of secure aggregation is not as the protocol has it."""


class DataProblems(TwopflError):
    """All that is wrong with a folder, so that it can be put right in one go."""

    def __init__(self, where: object, problems: Sequence[str]) -> None:
        lines = [f"{where} cannot be used as it is:", *problems[:_SHOWN]]
        if len(problems) > _SHOWN:
            lines.append(f"`twopfl check` lists {len(problems) - _SHOWN:,} more.")
        super().__init__("\n  ".join(lines))


class DataChanged(TwopflError):
    def __init__(self, owner: str) -> None:
        super().__init__(
            f"The data of {owner} has changed since the run began. "
            "Restore it, or start a new run in another out=."
        )


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


@contextmanager
def explained_memory_errors(fix: str | None = None) -> Iterator[None]:
    """`fix` replaces the advice for training.

    Causes count too, as code that catches any failure of a library would blame a file or a model.
    """
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            text = f"{type(cause).__name__}: {cause}" if isinstance(cause, RuntimeError) else ""
            if (
                isinstance(cause, MemoryError)
                or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
                or re.search(_CPU_FULL, text)
            ):
                message = f"This machine ran out of memory. {fix or _TRAIN_ON_LESS}"
                raise DeviceError(message) from error
            if re.search(_GPU_FULL, text):
                fix = fix or f"{_TRAIN_ON_LESS} Under `flwr run`, raise client-resources-num-gpus."
                raise DeviceError(f"The GPU ran out of memory. {fix}") from error
            cause = cause.__cause__
        raise
