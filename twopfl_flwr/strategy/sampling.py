"""Client sampling, and the checks on who takes part."""

import logging
from collections import Counter
from collections.abc import Collection

from twopfl_flwr.config.schema import ClientType, Settings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import Profile
from twopfl_flwr.seeding import generator

log = logging.getLogger(__name__)
Clients = dict[int, Profile]  # By Flower's node id, in order of name.


def fit_to_nodes(settings: Settings, nodes: int) -> Settings:
    """Flower, not the app, decides how many nodes there are."""
    wanted = settings.protocol.clients
    if nodes != wanted and settings.dataset.source != "sites":
        log.warning(
            "Flower started %d nodes, so the type mix is scaled to them. For %d, add: "
            "--federation-config 'num-supernodes=%d client-resources-num-cpus=1'",
            *(nodes, wanted, wanted),
        )
    return settings.but(protocol=settings.protocol.but(clients=nodes))


def of_types(present: Clients, types: Collection[ClientType]) -> Clients:
    return {node: client for node, client in present.items() if client.takes_part(types)}


def sample(present: Clients, share: float, seed: int, round_number: int) -> Clients:
    """Draw the same share of each type, and at least one, so that labels are never left out."""
    rng = generator(seed, "participation", round_number)
    chosen: set[int] = set()
    for kind in ("I", "II", "III"):
        if nodes := list(of_types(present, [kind])):
            count = max(1, round(share * len(nodes)))
            chosen.update(nodes[position] for position in rng.permutation(len(nodes))[:count])
    return {node: client for node, client in present.items() if node in chosen}


def introduce(present: Clients, settings: Settings) -> None:
    """Say who is here, and refuse a federation that the method cannot start on."""
    clients = present.values()
    devices = {client.device for client in clients if client.device}
    types = Counter(client.type for client in clients)
    held = "{} Type I, {} Type II, {} Type III".format(*(types[k] for k in ("I", "II", "III")))
    if settings.is_private:
        held = "each keeps its type to itself"
    log.info(
        "%d clients%s: %s", len(clients), f" on {', '.join(sorted(devices))}" * bool(devices), held
    )
    if settings.method.reveal_labels and types["I"] < len(clients) and not settings.is_private:
        raise TwopflError(
            f"method={settings.method.label} needs a label for every image, and some have none. "
            "Use another method."
        )
    starters = settings.method.first_types
    if not any(client.labelled for client in of_types(present, starters).values()):
        raise TwopflError(
            f"method={settings.method.label} learns from the labels of Type "
            f"{' or '.join(starters)} clients, and there are none. "
            "Label some images, or change protocol, protocol.mix or method."
        )
