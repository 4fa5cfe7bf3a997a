"""Maps the stored values of deep images, those of more than 8 bits, to 8-bit grey levels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from twopfl_flwr.config.schema import Frozen, Scale

# The share ignored at each end of an image's values, as hot or dead pixels.
_OUTLIER_PIXELS = 0.005
_OUTLIER_IMAGES = 0.01
_BURNT_IN = 65_535  # Burnt-in text is pure white, whatever the bit depth of the rest.
# Scales that differ by two bits or more are taken to be in different units.
_OTHER_UNITS = 3.9


@dataclass(frozen=True)
class Raster:
    """An image's values, before they are 8-bit."""

    values: NDArray[Any]  # Height, width and, if it is in colour, three channels.
    scale: Scale | None = None  # Black and white, if the file defines them.
    inverted: bool = False
    padding: NDArray[np.bool_] | None = None
    opacity: NDArray[np.uint8] | None = None
    # A DICOM file's values before rescaling, and their bits. Only format 1 scaled by these.
    stored: tuple[NDArray[Any], int] | None = None

    def extent(self) -> Scale:
        """Its lowest and highest values, ignoring outliers."""
        shown = np.ones(self.values.shape[:2], bool) if self.padding is None else ~self.padding
        if self.opacity is not None:
            shown &= self.opacity > 0
        if np.mean(burnt_in := self.values == _BURNT_IN) < 0.5:
            shown &= ~np.atleast_3d(burnt_in).any(2)
        step = max(1, min(shown.shape) // 256)
        sample = self.values[::step, ::step][shown[::step, ::step]].ravel()
        if not sample.size:
            return 0, 0
        outliers = int(_OUTLIER_PIXELS * sample.size)
        low, high = np.partition(sample, [outliers, -1 - outliers])[[outliers, -1 - outliers]]
        # A bright spot, as of a stain, is not an outlier if it fills two by two pixels.
        spots = np.where(np.atleast_3d(shown), np.atleast_3d(self.values), low)
        spots = np.minimum(spots[1:], spots[:-1])
        return float(low), float(np.minimum(spots[:, 1:], spots[:, :-1]).max(initial=high))

    def as_bytes(self, scale: Scale | None) -> NDArray[np.uint8]:
        """Without any scale, each image gets one of its own, as in format 1."""
        values, scale = self.values, self.scale or scale
        if not scale:
            values, bits = self.stored or (values, 16)
            scale = _format_1_scale(values, bits)
        black, white = scale
        greys = (values.astype(np.float32) - black) * (255 / max(white - black, 1e-12))
        pixels = np.asarray(np.rint(greys.clip(0, 255)), np.uint8)
        if self.inverted:
            pixels = 255 - pixels
        if self.padding is not None:
            pixels[self.padding] = 0
        return pixels


class SiteScale(Frozen):
    """The scale fitted to one site's images, or stated in its twopfl.toml."""

    own: Scale
    stated: bool

    def under(self, common: Scale | None) -> Scale:
        """The scale to apply: the common one, so that brightness does not depend on class mix."""
        return self.own if self.stated or not common else common

    def misfit(self, common: Scale | None) -> str | None:
        """A message if its range is far from the common one, as it may be in other units."""
        if 1 / _OTHER_UNITS < _width(self.own) / _width(self.under(common)) < _OTHER_UNITS:
            return None
        assert common
        return (
            f"Its values run from {span(self.own)}, but the federation's from {span(common)}. "
            f"State in its twopfl.toml: range = {as_list(common)} if they are in the same "
            f"units, or range = {as_list(self.own)} if not."
        )


class ModelScales(Frozen):
    """Saved with a model, so that new images are scaled as its training images were."""

    shared: Scale | None = None
    by_site: dict[str, Scale] = Field(default={})  # Replaces `shared` if the sites' scales differ.
    stated: bool = False  # Stated by a user, who may intend it to clip most values.
    per_image: bool = False  # As in format 1.

    @classmethod
    def of(cls, sites: dict[str, SiteScale], common: Scale | None, per_image: bool) -> Self:
        by_site = {name: site.under(common) for name, site in sites.items()}
        stated = any(site.stated for site in sites.values())
        if len(set(by_site.values())) > 1:
            return cls(by_site=by_site, stated=stated, per_image=per_image)
        return cls(shared=next(iter(by_site.values()), common), stated=stated, per_image=per_image)

    def for_site(self, site: str | None) -> Scale | None:
        return self.by_site.get(site or "") or self.shared


def common_scale(sites: Iterable[SiteScale | None]) -> Scale | None:
    """The smallest scale that covers the fitted scales or, if there are none, the stated ones."""
    deep = list(filter(None, sites))
    scales = [site.own for site in deep if not site.stated] or [site.own for site in deep]
    return (min(s[0] for s in scales), max(s[1] for s in scales)) if scales else None


def fit(extents: NDArray[np.float64]) -> Scale | None:
    """A scale for these (low, high) rows. It ends at powers of two, so it seldom changes."""
    if not len(extents := extents[~np.isnan(extents[:, 0])]):
        return None
    low = np.quantile(extents[:, 0], _OUTLIER_IMAGES, method="lower")
    high = np.quantile(extents[:, 1], 1 - _OUTLIER_IMAGES, method="higher")
    black, white = -_power_of_two(-low), _power_of_two(high)
    return black + 0.0, white - (white >= 256) if white or black else 1.0


def beyond(extents: NDArray[np.float64], scale: Scale) -> NDArray[np.bool_]:
    """Which images are so far off the scale that they must be in other units."""
    reach = np.maximum(extents[:, 1] - scale[0], scale[1] - extents[:, 0])
    return np.asarray(reach > _OTHER_UNITS * _width(scale))


def faint(extents: NDArray[np.float64], scale: Scale) -> NDArray[np.bool_]:
    """Which images the scale leaves with 16 greys or fewer above black."""
    return np.asarray(extents[:, 1] - scale[0] <= _width(scale) / 16)


def span(scale: Scale) -> str:
    return f"{scale[0]:g} to {scale[1]:g}"


def as_list(scale: Scale) -> list[float]:
    return [int(end) if float(end).is_integer() else end for end in scale]


def _width(scale: Scale) -> float:
    return scale[1] - scale[0]


def _power_of_two(value: float) -> float:
    """Round up to a power of two. A value up to 1% above one rounds down to it."""
    return 2.0 ** math.ceil(math.log2(value / 1.01)) if value > 0 else 0.0


def _format_1_scale(values: NDArray[Any], bits: int) -> Scale:
    """Models and runs in format 1 were trained on this, so it stays their preprocessing."""
    low, high = float(values.min()), float(values.max())
    if low < 0 or high > 65_535:
        return low, high
    if values.dtype.kind == "f" and high < 128:
        return 0, max(high, 1)
    if bits < 16:
        return 0, 2**bits - 1
    high = float(values.max(initial=0, where=values < _BURNT_IN)) or high
    depths = {256: 255, 819: 1023, 4096: 4095, 13_107: 16_383, 65_535: 65_535}
    return 0, next(white for top, white in depths.items() if high <= top)
