"""Argument types that the commands share."""

import os
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from twopfl_flwr.host import check_device, user_path

AddParser = Callable[..., ArgumentParser]


def path(text: str) -> Path:
    return Path(os.path.abspath(user_path(text)))  # noqa: PTH100


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 4096:
        raise ArgumentTypeError("give a whole number from 1 to 4096")
    return int(text)


def device(text: str) -> str:
    try:
        return check_device(text)
    except ValueError as error:
        raise ArgumentTypeError(error) from error
