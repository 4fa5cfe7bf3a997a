"""Sends messages over any Grid, and hands back the replies in a fixed order."""

import time
from collections.abc import Iterator

from flwr.app import Message
from flwr.serverapp import Grid

from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import REFUSED

POLL_SECONDS = 0.01
# Replies are pulled this far ahead of the one that is due, which bounds those held in memory.
_WINDOW = 32


def exchange(grid: Grid, messages: list[Message], timeout: float) -> Iterator[Message]:
    """Send now, and yield replies in the order sent, so that arrival order changes no sum."""
    ids = list(grid.push_messages(messages))
    if len(ids) != len(messages) or not all(ids):
        raise TwopflError("Flower did not take every message. See the SuperLink's log.")
    return _replies(grid, ids, timeout)


def _replies(grid: Grid, ids: list[str], timeout: float) -> Iterator[Message]:
    deadline = time.monotonic() + timeout
    arrived: dict[str, Message] = {}
    for position, due in enumerate(ids):
        while due not in arrived:
            awaited = [key for key in ids[position : position + _WINDOW] if key not in arrived]
            replies = list(grid.pull_messages(awaited))
            arrived.update((reply.metadata.reply_to_message_id, reply) for reply in replies)
            if replies:
                continue
            if time.monotonic() > deadline:
                raise TwopflError(f"A client did not answer within {timeout:g} s. Raise timeout.")
            time.sleep(POLL_SECONDS)
        reply = arrived.pop(due)
        if reply.has_error():
            prefix = "" if reply.error.code == REFUSED else "A client failed: "
            raise TwopflError(f"{prefix}{reply.error.reason}")
        yield reply
