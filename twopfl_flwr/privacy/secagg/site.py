"""A site's half. Its secrets last for one sum, and are kept in its node's memory, not on disk."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from cryptography.fernet import InvalidToken
from flwr.app import ConfigRecord, RecordDict

from twopfl_flwr.errors import MaskingError
from twopfl_flwr.flower_internals import primitives
from twopfl_flwr.names import digest
from twopfl_flwr.privacy.policy import FEWEST, Refusal
from twopfl_flwr.privacy.secagg import masks
from twopfl_flwr.privacy.secagg.messages import (
    UPDATES,
    Advert,
    Advertise,
    Binary,
    Masking,
    Revealed,
    Share,
    Shares,
    Unmask,
    givers,
)
from twopfl_flwr.statistics import Statistics
from twopfl_flwr.storage import write_whole

_STATE, _PURPOSE = "secure aggregation", "mask keys"
_ADVERTISED, _SHARED, _MASKED = range(3)


class Signer(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def certificate(self) -> str: ...
    def sign(self, purpose: str, content: bytes) -> bytes: ...
    def verify(
        self, name: str, certificate: str, purpose: str, content: bytes, signature: bytes
    ) -> bool: ...


class _Pair(Binary):
    """One holder's shares of a site's two secrets."""

    owner: str
    seed: bytes
    key: bytes


class _Secrets(Binary):
    stage: int
    run: str
    step: str
    advert: Advert
    channel_key: bytes
    mask_key: bytes
    seed: bytes
    ring: list[Advert] = []  # noqa: RUF012
    channels: dict[str, bytes] = {}  # noqa: RUF012
    held: dict[str, _Pair] = {}  # noqa: RUF012
    sharers: list[str] = []  # noqa: RUF012

    @property
    def holders(self) -> list[str]:
        return masks.neighbourhood([advert.name for advert in self.ring], self.advert.name)

    def among(self, names: list[str]) -> list[Advert]:
        wanted = set(names)
        return [advert for advert in self.ring if advert.name in wanted]


class Participant:
    """Each stage is taken once, and in order. Two inputs under one mask would show their gap."""

    def __init__(
        self, state: RecordDict, folder: Path, signer: Signer | None, insists: bool
    ) -> None:
        """Simulated sites have no `signer`."""
        self._state, self._folder, self._signer, self._insists = state, folder, signer, insists

    def advertise(self, request: Advertise) -> Advert:
        if self._signer and self._signer.name != request.name:
            raise MaskingError("The server calls this site by another name than its certificate.")
        self._insist(request.contributors)
        (channel_key, channel), (mask_key, mask) = masks.new_key(), masks.new_key()
        advert = Advert(
            name=request.name,
            channel_key=channel,
            mask_key=mask,
            gives=request.gives,
            insists=self._insists,
            unmasked_for=self._unmasked_for(request.run, request.step),
        )
        own = _Secrets(
            stage=_ADVERTISED,
            run=request.run,
            step=request.step,
            advert=advert,
            channel_key=channel_key,
            mask_key=mask_key,
            seed=secrets.token_bytes(32),
        )
        if self._signer:
            signature = self._signer.sign(_PURPOSE, _statement(own, advert))
            advert = advert.but(certificate=self._signer.certificate, signature=signature)
        self._keep(own.but(advert=advert))
        return advert

    def share(self, request: Share) -> Shares:
        own, ring = self._take(_ADVERTISED), {advert.name: advert for advert in request.ring}
        name = own.advert.name
        if len(ring) < len(request.ring) or ring.get(name) != own.advert:
            raise MaskingError("The server's list of keys has a site twice, or lacks this one's.")
        for one in request.ring:
            signed = one.name, one.certificate, _PURPOSE, _statement(own, one), one.signature
            if self._signer and not self._signer.verify(*signed):
                raise MaskingError(f"The keys that the server gives as {one.name!r}'s are not.")
        holders = (own := own.but(ring=request.ring)).holders
        seeds, keys = (
            primitives().split(secret, masks.threshold(len(holders)), len(holders))
            for secret in (own.seed, own.mask_key)
        )
        pairs = {
            holder: _Pair(owner=name, seed=seed, key=key)
            for holder, seed, key in zip(holders, seeds, keys, strict=True)
        }
        held = {name: pairs.pop(name)}
        with _from_others():
            channels = masks.channel_keys(own.channel_key, {n: ring[n].channel_key for n in pairs})
        self._keep(own.but(stage=_SHARED, channels=channels, held=held))
        return Shares(
            sealed={
                holder: primitives().encrypt(channels[holder], pair.model_dump_json().encode())
                for holder, pair in pairs.items()
            }
        )

    def mask(self, run: str, step: str, masking: Masking, arrays: Statistics) -> masks.Vector:
        own = self._take(_SHARED)
        name, held, sharers = own.advert.name, dict(own.held), own.among(masking.sharers)
        if (run, step) != (own.run, own.step) or arrays.keys() - {masks.UPDATE, *own.advert.gives}:
            raise MaskingError("The server asks for another sum than the keys were made for.")
        others = {one.name: one.mask_key for one in sharers if one.name in own.channels}
        with _from_others():
            for other in others:
                opened = primitives().decrypt(own.channels[other], masking.sealed[other])
                held[other] = _Pair.model_validate_json(opened)
        if any(pair.owner != owner for owner, pair in held.items()):
            raise MaskingError("The server has sent this site's own shares back to it.")
        if len(held) < masks.threshold(len(own.holders)):
            raise MaskingError("Too few sites are left to mask with.")
        if self._insists:
            counts = givers(sharers)
            self._insist(min([len(sharers), *(counts[n] for n in UPDATES & arrays.keys())]))
            arrays = {n: a for n, a in arrays.items() if n == masks.UPDATE or counts[n] >= FEWEST}
        vector = masks.encode(arrays, masking.layout, len(sharers))
        vector += masks.expand(own.seed, len(vector))
        with _from_others():
            masks.add_pairwise(vector, name, own.mask_key, others)
        self._keep(own.but(stage=_MASKED, held=held, sharers=masking.sharers))
        return vector

    def unmask(self, request: Unmask) -> Revealed:
        """It gives one share for each site and never both, so a late input stays masked."""
        own = self._take(_MASKED)
        sharers = own.among(own.sharers)
        survivors = [advert for advert in sharers if advert.name in request.survivors]
        names = sorted(advert.name for advert in survivors)
        if own.advert.name not in names or (
            len(own.held.keys() & names) < masks.threshold(len(own.holders))
        ):
            raise MaskingError("Too few sites are left for their sum to be unmasked.")
        if exposes(sharers, survivors):
            raise MaskingError("A site that insists on masks would be left with too few others.")
        if self._unmasked_for(own.run, own.step) not in (None, names):
            raise MaskingError("This sum was unmasked for other sites, and the gap would show one.")
        write_whole(self._record(own.run, own.step), json.dumps(names).encode())
        return Revealed(shares={n: p.seed if n in names else p.key for n, p in own.held.items()})

    def _insist(self, contributors: int) -> None:
        if self._insists and contributors < FEWEST:
            raise Refusal(
                "require_secure_aggregation",
                f"Masks need {FEWEST} contributors to hide anything, and this sum has "
                f"{contributors}.",
            )

    def _record(self, run: str, step: str) -> Path:
        return self._folder / run / f"{digest(step)}.json"

    def _unmasked_for(self, run: str, step: str) -> list[str] | None:
        path = self._record(run, step)
        return json.loads(path.read_bytes()) if path.exists() else None

    def _keep(self, own: _Secrets) -> None:
        self._state[_STATE] = ConfigRecord({"json": own.model_dump_json()})

    def _take(self, stage: int) -> _Secrets:
        record = self._state.pop(_STATE, None)
        own = record and _Secrets.model_validate_json(str(record["json"]))
        if not own or own.stage != stage:
            raise MaskingError("This site has no keys for that step, as happens after a restart.")
        return own


def exposes(sharers: list[Advert], survivors: list[Advert]) -> bool:
    """Whether dropouts leave a site that insists in a sum of too few."""
    before, after = givers(sharers), givers(survivors)
    given = (name for advert in survivors if advert.insists for name in advert.gives)
    return any(after[name] < FEWEST <= before[name] for name in given)


def _statement(own: _Secrets, advert: Advert) -> bytes:
    fields = advert.model_dump(mode="json", exclude={"certificate", "signature"})
    return json.dumps([own.run, own.step, fields]).encode()


@contextmanager
def _from_others() -> Iterator[None]:
    try:
        yield
    except (InvalidToken, KeyError, ValueError) as error:
        raise MaskingError("Another site's key or shares are missing or damaged.") from error
