"""Sends messages over any Grid, and hands back the replies in a fixed order."""

import time
from collections.abc import Callable, Iterator

from flwr.app import DEFAULT_TTL, Error, Message
from flwr.serverapp import Grid

from twopfl_flwr.errors import TwopflError

POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.02, 0.25
OFFLINE, TIMED_OUT, _UNSENT = 197, 198, 199
_PATIENCE_SECONDS = 0.5  # Before asking whether a node is still there.
# Replies are pulled this far ahead of the one that is due, which bounds those held in memory.
_WINDOW = 32
Waiting = Callable[[list[int], float], None]  # Told the awaited nodes, and the seconds so far.


def send(grid: Grid, messages: list[Message], timeout: float) -> list[str]:
    """The messages' ids. That of one to a node which has just been revoked is empty."""
    for message in messages:
        # Flower drops a message that has expired, and a site gives its reply as long.
        message.metadata.ttl = timeout + DEFAULT_TTL
    ids = list(grid.push_messages(messages))
    if len(ids) != len(messages):
        raise TwopflError("Flower did not take every message. See the SuperLink's log.")
    return ids


def send_and_receive(
    grid: Grid, messages: list[Message], timeout: float, waiting: Waiting
) -> Iterator[Message]:
    """Send now, and yield each reply, which is an error if none came in time.

    They come in the order sent, so that arrival order changes no sum.
    """
    sent, arrived = {}, {}
    ids = send(grid, messages, timeout)
    for position, (key, message) in enumerate(zip(ids, messages, strict=True)):
        sent[key or str(position)] = message
        if not key:
            arrived[str(position)] = Message(Error(_UNSENT, "it has left"), reply_to=message)
    return _replies(grid, sent, arrived, time.monotonic(), timeout, waiting)


def _replies(
    grid: Grid,
    sent: dict[str, Message],
    arrived: dict[str, Message],
    started: float,
    timeout: float,
    waiting: Waiting,
) -> Iterator[Message]:
    ids = list(sent)
    nodes = {key: message.metadata.dst_node_id for key, message in sent.items()}
    for position, due in enumerate(ids):
        while due not in arrived:
            awaited = [key for key in ids[position : position + _WINDOW] if key not in arrived]
            replies = list(grid.pull_messages(awaited))
            arrived.update((reply.metadata.reply_to_message_id, reply) for reply in replies)
            if replies:
                continue
            if (seconds := time.monotonic() - started) > timeout:
                arrived[due] = Message(Error(TIMED_OUT), reply_to=sent[due])
            elif seconds > _PATIENCE_SECONDS and (gone := _offline(grid, nodes, awaited)):
                arrived |= {key: Message(Error(OFFLINE), reply_to=sent[key]) for key in gone}
            else:
                waiting([nodes[key] for key in awaited], seconds)
                # Less often as the wait grows, since each poll costs a real SuperLink some CPU.
                time.sleep(min(POLL_SECONDS + seconds / 10, _LONGEST_POLL_SECONDS))
        yield arrived.pop(due)


def _offline(grid: Grid, nodes: dict[str, int], awaited: list[str]) -> list[str]:
    """The messages to nodes that have died. Flower would keep them until they expire."""
    online = set(grid.get_node_ids())
    return [key for key in awaited if nodes[key] not in online]
