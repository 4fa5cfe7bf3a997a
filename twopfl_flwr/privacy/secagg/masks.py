"""The arithmetic that sites and server share. Masks add and cancel modulo 2⁶⁴."""

import base64
import math
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from twopfl_flwr.errors import InvalidUpdate
from twopfl_flwr.flower_internals import primitives
from twopfl_flwr.statistics import SCALE, Statistics

Vector = NDArray[np.uint64]
Layout = dict[str, tuple[int, ...]]  # The shapes of the arrays in a vector, in order.
UPDATE = "weighted update"  # Among them, the weights times their weight in the average.
MOST_SITES = 500
_EACH_SIDE = 7  # Neighbours on the ring.
_CURVE, _KEY_BYTES = ec.SECP384R1(), 48


def neighbourhood(ring: Sequence[str], name: str) -> list[str]:
    """A site and those that it shares masks with, which is all of them up to 15."""
    at = ring.index(name)
    return sorted({ring[(at + step) % len(ring)] for step in range(-_EACH_SIDE, _EACH_SIDE + 1)})


def threshold(holders: int) -> int:
    """A majority, so that no two groups can give up one secret each of the same site."""
    return holders // 2 + 1


def length(layout: Layout) -> int:
    return sum(map(math.prod, layout.values()))


def encode(arrays: Statistics, layout: Layout, sites: int) -> Vector:
    """In fixed point. An array that is left out is zero."""
    parts = (arrays[name] if name in arrays else np.zeros(shape) for name, shape in layout.items())
    scaled = np.rint(np.concatenate([part.ravel() for part in parts]) * SCALE)
    if not np.abs(scaled).max() < 2.0**63 / sites:  # NaN fails too.
        raise InvalidUpdate("its values are too large to be masked")
    return scaled.astype(np.int64).view(np.uint64)


def decode(vector: Vector, layout: Layout) -> Statistics:
    ends = np.cumsum([math.prod(shape) for shape in layout.values()])
    parts = np.split(vector.view(np.int64) / SCALE, ends[:-1])
    return {name: part.reshape(layout[name]) for name, part in zip(layout, parts, strict=True)}


def expand(seed: bytes, size: int) -> Vector:
    """AES in counter mode. Flower's generator folds a seed into 32 bits, which can be searched."""
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(stream.update(bytes(8 * size)), "<u8")


def add_pairwise(vector: Vector, name: str, key: bytes, others: dict[str, bytes]) -> None:
    """Adds the masks that this site shares with others, who each subtract the same."""
    private = _private(key)
    for other, public in others.items():
        seed = base64.urlsafe_b64decode(primitives().shared_key(private, _public(public)))
        (np.add if name < other else np.subtract)(vector, expand(seed, len(vector)), out=vector)


def new_key() -> tuple[bytes, bytes]:
    """Its private and its public part."""
    key = ec.generate_private_key(_CURVE)
    form = serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    private = key.private_numbers().private_value.to_bytes(_KEY_BYTES)
    return private, key.public_key().public_bytes(*form)


def channel_keys(key: bytes, others: dict[str, bytes]) -> dict[str, bytes]:
    """To encrypt what this site and each other one send through the server."""
    private = _private(key)
    return {name: primitives().shared_key(private, _public(one)) for name, one in others.items()}


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(key), _CURVE)


def _public(key: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, key)
