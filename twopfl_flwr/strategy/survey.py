"""Before the first round: sums over the sites' images, which describe the federation's look."""

from collections.abc import Callable

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from twopfl_flwr import statistics
from twopfl_flwr.adaptation.site import declare
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.messages import SURVEY, Subject, Survey
from twopfl_flwr.statistics import Statistics
from twopfl_flwr.strategy.clients import ClientManager
from twopfl_flwr.strategy.transport import send_and_receive

Attachments = Callable[[int], dict[str, ArrayRecord]]  # What goes with any message to this node.


def survey(
    grid: Grid,
    settings: Settings,
    clients: ClientManager,
    attachments: Attachments,
    subject: Subject,
    width: int,
) -> Statistics:
    """Asks again, as a round does, until enough clients have answered."""
    while True:
        clients.await_quorum(settings.method.first_types)
        present, messages, asked = dict(clients.present), [], []
        for node, client in present.items():
            declared = declare(settings, subject, client, width)
            totals = statistics.zeros(declared)
            asked.append({name: one for name, one in declared.items() if one.limit})
            body = Survey(
                settings=settings,
                subject=subject,
                statistics=asked[-1],
                fingerprint=client.fingerprint,
            )
            messages.append(Message(body.pack(**attachments(node)), node, SURVEY))
        replies = send_and_receive(grid, messages, settings.timeout, clients.waiting)
        answered = []
        for (node, client), declared, reply in zip(present.items(), asked, replies, strict=True):
            if reply.has_error():
                clients.failed(node, reply)
                continue
            try:
                values = statistics.unpack(reply.content.metric_records["statistics"], declared)
            except Exception:  # Whatever a reply holds, it must not end the run.
                clients.drop(node, "its reply is malformed, or its sums are impossible")
                continue
            statistics.add(totals, values)
            answered.append(client)
        if clients.round_stands(1, len(answered), not any(one.labelled for one in answered)):
            return totals
