"""Who is in the federation, learnt by asking."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from twopfl_flwr.config.schema import ClientType, Settings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import Profile, Request
from twopfl_flwr.seeding import generator
from twopfl_flwr.strategy.exchange import POLL_SECONDS, exchange

log = logging.getLogger(__name__)
Roster = dict[int, Profile]  # By Flower's node id, in order of name.


def call_roll(grid: Grid, settings: Settings) -> Roster:
    """Ask nodes as they register, until as many have answered as they say there are."""
    roster: Roster = {}
    deadline = time.monotonic() + settings.timeout
    while len(roster) < max((client.federation_size for client in roster.values()), default=1):
        nodes = [node for node in grid.get_node_ids() if node not in roster]
        if nodes:
            question = Request(settings=settings)
            questions = [Message(question.pack(), node, MessageType.QUERY) for node in nodes]
            for node, reply in zip(nodes, exchange(grid, questions, settings.timeout), strict=True):
                roster[node] = Profile.unpack(reply.content)
        elif time.monotonic() > deadline:
            raise TwopflError(
                f"Only {len(roster)} nodes joined within {settings.timeout:g} s. "
                "Start the others, or raise timeout."
            )
        else:
            time.sleep(POLL_SECONDS)
    return dict(sorted(roster.items(), key=lambda entry: entry[1].name))


def fit_to_nodes(settings: Settings, nodes: int) -> Settings:
    """Flower, not the app, decides how many nodes there are."""
    wanted = settings.protocol.clients
    if nodes != wanted:
        log.warning(
            "Flower started %d nodes, so the type mix is scaled to them. For %d, add: "
            "--federation-config 'num-supernodes=%d client-resources-num-cpus=1'",
            *(nodes, wanted, wanted),
        )
    return settings.but(protocol=settings.protocol.but(clients=nodes))


def of_types(roster: Roster, types: Collection[ClientType]) -> Roster:
    return {node: client for node, client in roster.items() if client.type in types}


def sample(roster: Roster, share: float, seed: int, round_number: int) -> Roster:
    """Draw the same share of each type, and at least one, so that labels are never left out."""
    rng = generator(seed, "participation", round_number)
    chosen: set[int] = set()
    for kind in ("I", "II", "III"):
        if nodes := list(of_types(roster, [kind])):
            count = max(1, round(share * len(nodes)))
            chosen.update(nodes[position] for position in rng.permutation(len(nodes))[:count])
    return {node: client for node, client in roster.items() if node in chosen}


def introduce(roster: Roster, settings: Settings, classes: Sequence[str]) -> None:
    """Say who is here, and refuse a federation that the method cannot start on."""
    clients = roster.values()
    types = Counter(client.type for client in clients)
    log.info(
        "%d clients on %s: %d Type I, %d Type II, %d Type III; %s images labelled, %s not",
        len(clients),
        ", ".join(sorted({client.device for client in clients})),
        *(types[kind] for kind in ("I", "II", "III")),
        f"{sum(client.labelled for client in clients):,}",
        f"{sum(client.unlabelled for client in clients):,}",
    )
    starters = settings.method.phases[0].types
    teachers = [client for client in of_types(roster, starters).values() if client.labelled]
    if not teachers:
        raise TwopflError(
            f"method={settings.method.name} learns from the labels of Type "
            f"{' or '.join(starters)} clients, and there are none. "
            "Change protocol, protocol.mix or method."
        )
    labels = np.sum([client.labels_by_class for client in teachers], axis=0)
    if missing := [repr(name) for name, count in zip(classes, labels, strict=True) if not count]:
        log.warning(
            "No client that trains has a label for class %s, so the model cannot learn it",
            ", ".join(missing),
        )
