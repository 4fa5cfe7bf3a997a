"""Leaves the final model with the clients."""

from flwr.app import Message

from twopfl_flwr.messages import DELIVER, Delivery, Weights, to_record
from twopfl_flwr.outcomes import RunResult
from twopfl_flwr.report import model_card
from twopfl_flwr.strategy.setup import Setup


def deliver(setup: Setup, weights: Weights, result: RunResult) -> set[str]:
    """Returns the clients that have kept it. Those that a protocol deals have nothing to keep."""
    settings, clients = setup.settings, setup.clients
    if settings.engine != "deployment" and settings.dataset.source != "sites":
        return set()
    present, kept = dict(clients.present), set()
    state, arrays, messages = setup.state, to_record(weights), []
    for node, client in present.items():
        card = model_card.write(settings, result, state.shape, for_site=client.name)
        body = Delivery(settings=settings, run=state.name, decision=state.decision, card=card)
        messages.append(
            Message(body.pack(weights=arrays, **setup.attachments(node)), node, DELIVER)
        )
    replies = clients.send(messages)
    for (node, client), reply in zip(present.items(), replies, strict=True):
        if reply.has_error():
            clients.failed(node, reply)
        else:
            kept.add(client.name)
    return kept
