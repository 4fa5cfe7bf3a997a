"""The messages of one masked sum, in their order. Sites are known by name."""

from collections import Counter
from collections.abc import Iterable

from pydantic import ConfigDict

from twopfl_flwr.messages import Body, Request, RunName
from twopfl_flwr.privacy.secagg.masks import Layout

MASKING, MASKED = "masking", "masked"  # The records of a question's `Masking`, and of its reply.
UPDATES = frozenset({"weight", "gradient"})  # A site that is asked for one of these trains.


class Binary(Body):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Advertise(Request):
    run: RunName
    step: str
    name: str
    gives: list[str]  # The statistics that it will be asked for.
    contributors: int  # As planned: the sites that are to train or, if none is, to answer.


class Advert(Binary):
    """A site's keys for this sum alone."""

    name: str
    channel_key: bytes
    mask_key: bytes
    gives: list[str]
    insists: bool  # That no sum which it is part of has fewer than `FEWEST` contributors.
    unmasked_for: list[str] | None  # The sites whose sum it has helped to unmask at this step.
    certificate: str = ""
    signature: bytes = b""


class Share(Binary, Request):
    ring: list[Advert]


class Shares(Binary):
    """Encrypted, and by the site that each is for."""

    sealed: dict[str, bytes]


class Masking(Binary):
    """Goes with the question."""

    sealed: dict[str, bytes]  # By the neighbour that each is from.
    sharers: list[str]
    layout: Layout


class Unmask(Request):
    survivors: list[str]


class Revealed(Binary):
    """By site, a share of its seed if it has survived, and otherwise of its mask key."""

    shares: dict[str, bytes]


def givers(adverts: Iterable[Advert]) -> Counter[str]:
    """By statistic, how many of these sites give it."""
    return Counter(name for advert in adverts for name in set(advert.gives))
