"""The server's half. It relays keys and shares, and learns only the sum."""

import secrets
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from twopfl_flwr.errors import InvalidUpdate, MaskingError
from twopfl_flwr.flower_internals import primitives
from twopfl_flwr.messages import ADVERTISE, SHARE, UNMASK, Body, Question, from_record
from twopfl_flwr.privacy.secagg import masks
from twopfl_flwr.privacy.secagg.messages import (
    MASKED,
    UPDATES,
    Advert,
    Advertise,
    Masking,
    Revealed,
    Share,
    Shares,
    Unmask,
)
from twopfl_flwr.privacy.secagg.site import exposes
from twopfl_flwr.statistics import Statistics

# Sends messages of one type, by site. Yields what the sites answer, without those that fail.
Ask = Callable[[str, Mapping[str, RecordDict]], Iterator[tuple[str, RecordDict]]]


class SecureSum:
    """Call `prepare`, send `masking` with each question, `add` each reply, and then `unmask`."""

    def __init__(
        self, question: Question, layout: masks.Layout, ask: Ask, drop: Callable[[str, str], None]
    ) -> None:
        self._question, self._layout, self._ask, self._drop = question, layout, ask, drop
        self._ring: dict[str, Advert] = {}
        self._sealed: dict[str, dict[str, bytes]] = {}  # By sender, then by holder.
        self._sum = np.zeros(masks.length(layout), np.uint64)
        self.survivors: list[str] = []
        self.awaited: list[str] = []  # Sites without which it would expose them to sum again.

    @property
    def sharers(self) -> list[str]:
        return sorted(self._sealed)

    def prepare(self, gives: dict[str, list[str]]) -> None:
        """`gives` names, by site, the statistics that it is to be asked for."""
        question, settings = self._question, self._question.settings
        trainers = sum(bool(UPDATES.intersection(names)) for names in gives.values())
        invitations = {
            name: Advertise(
                settings=settings,
                run=question.run,
                step=question.step,
                name=name,
                gives=names,
                contributors=trainers if UPDATES.intersection(names) else len(gives),
            ).pack()
            for name, names in gives.items()
        }
        adverts = self._collect(ADVERTISE, invitations, Advert, lambda name, one: one.name == name)
        # A sum that was unmasked once may be taken again only over the same sites.
        if earlier := next(filter(None, (one.unmasked_for for one in adverts.values())), None):
            self.awaited = sorted(set(earlier) - adverts.keys())
            adverts = {} if self.awaited else {name: adverts[name] for name in earlier}
        order = secrets.SystemRandom().sample(list(adverts), len(adverts))
        self._ring = {name: adverts[name] for name in order}
        content = Share(settings=settings, ring=list(self._ring.values())).pack()
        shares = self._collect(
            SHARE,
            dict.fromkeys(adverts, content),
            Shares,
            lambda name, one: {name, *one.sealed} == set(self._holders(name)),
        )
        self._sealed = {name: one.sealed for name, one in shares.items()}
        if not self._can_recover(self.sharers, self.sharers):
            raise MaskingError("too few sites were left to mask with")

    def masking(self, name: str) -> ConfigRecord:
        senders = (other for other in self._holders(name) if other in self._sealed)
        sealed = {other: self._sealed[other][name] for other in senders if other != name}
        masking = Masking(sealed=sealed, sharers=self.sharers, layout=self._layout)
        return ConfigRecord({"json": masking.model_dump_json()})

    def add(self, name: str, content: RecordDict) -> None:
        try:
            vector = from_record(content.array_records[MASKED])
        except Exception as error:  # Whatever a reply holds, it must not end the run.
            raise InvalidUpdate("its reply is not masked") from error
        if (vector.dtype, vector.shape) != (self._sum.dtype, self._sum.shape):
            raise InvalidUpdate("its masked reply has the wrong shape or type")
        self._sum += vector
        self.survivors.append(name)

    def unmask(self) -> Statistics:
        """Raises a MaskingError, whose text is the reason."""
        adverts = ([self._ring[n] for n in names] for names in (self.sharers, self.survivors))
        if not self._can_recover(self.sharers, self.survivors) or exposes(*adverts):
            raise MaskingError("too few sites were left for their sum to be unmasked")
        content = Unmask(settings=self._question.settings, survivors=self.survivors).pack()
        revealed = self._collect(
            UNMASK,
            dict.fromkeys(self.survivors, content),
            Revealed,
            lambda name, one: one.shares.keys() == self._sealed.keys() & self._holders(name),
        )
        if not self._can_recover(self.sharers, list(revealed)):
            raise MaskingError("too few sites were left to unmask their sum")
        for name in self.sharers:
            holders = self._holders(name)
            shares = [revealed[holder].shares[name] for holder in holders if holder in revealed]
            try:
                self._remove(name, primitives().combine(shares[: masks.threshold(len(holders))]))
            except (ValueError, IndexError) as error:
                raise MaskingError("the sites' shares do not fit together") from error
        return masks.decode(self._sum, self._layout)

    def _remove(self, name: str, secret: bytes) -> None:
        if name in self.survivors:
            self._sum -= masks.expand(secret, len(self._sum))
        else:  # Its side of each pair's mask never came.
            others = set(self.survivors).intersection(self._holders(name))
            keys = {other: self._ring[other].mask_key for other in others}
            masks.add_pairwise(self._sum, name, secret, keys)

    def _can_recover(self, owners: list[str], answering: list[str]) -> bool:
        """Whether the sites that answer hold enough shares of the owners' secrets."""
        present, neighbourhoods = set(answering), map(self._holders, owners)
        return all(len(present.intersection(n)) >= masks.threshold(len(n)) for n in neighbourhoods)

    def _holders(self, name: str) -> list[str]:
        return masks.neighbourhood(list(self._ring), name)

    def _collect[Reply: Body](
        self,
        kind: str,
        contents: Mapping[str, RecordDict],
        reply: type[Reply],
        fits: Callable[[str, Reply], bool],
    ) -> dict[str, Reply]:
        found = {}
        for name, content in self._ask(kind, contents):
            try:
                if not fits(name, answer := reply.unpack(content)):
                    raise ValueError
                found[name] = answer
            except (KeyError, ValueError):
                self._drop(name, "its keys or shares are malformed")
        return found
