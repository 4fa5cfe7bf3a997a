"""Leaves the final model with the clients."""

from flwr.app import Message
from flwr.serverapp import Grid

from twopfl_flwr.messages import DELIVER, Delivery, Weights, to_record
from twopfl_flwr.strategy.setup import Setup
from twopfl_flwr.strategy.transport import send_and_receive


def deliver(grid: Grid, setup: Setup, weights: Weights) -> set[str]:
    """Returns the clients that have kept it. Those that a protocol deals have nothing to keep."""
    settings, clients = setup.settings, setup.clients
    if settings.engine != "deployment" and settings.dataset.source != "sites":
        return set()
    present, kept = dict(clients.present), set()
    delivery, arrays = Delivery(settings=settings, run=setup.state.name), to_record(weights)
    messages = [
        Message(delivery.pack(weights=arrays, **setup.attachments(node)), node, DELIVER)
        for node in present
    ]
    replies = send_and_receive(grid, messages, settings.timeout, clients.waiting)
    for (node, client), reply in zip(present.items(), replies, strict=True):
        if reply.has_error():
            clients.failed(node, reply)
        else:
            kept.add(client.name)
    return kept
