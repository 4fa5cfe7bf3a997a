"""Leaves the final model with the clients."""

from flwr.app import ArrayRecord, Message, MessageType
from flwr.serverapp import Grid

from twopfl_flwr.messages import Task
from twopfl_flwr.strategy.exchange import exchange
from twopfl_flwr.strategy.roll import Roll


def deliver(grid: Grid, roll: Roll, task: Task, arrays: ArrayRecord) -> set[str]:
    """Returns the clients that have kept it."""
    present, kept = dict(roll.present), set()
    messages = [Message(task.pack(arrays), node, MessageType.EVALUATE) for node in present]
    replies = exchange(grid, messages, task.settings.timeout, roll.waiting)
    for (node, client), reply in zip(present.items(), replies, strict=True):
        if reply.has_error():
            roll.failed(node, reply)
        else:
            kept.add(client.name)
    return kept
