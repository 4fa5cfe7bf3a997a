"""Random distortions, applied to many images at once."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.data.images import Pixels

SCANNERS = 2  # The kinds of `other_scanner`.


@dataclass(frozen=True)
class Augmentation:
    mirror: bool
    shift: float  # As a share of the image's side.
    warp: float  # The most rotation, shear and zoom, in radians or as a share.

    def __call__(
        self, images: Tensor, strength: NDArray[np.floating], rng: np.random.Generator
    ) -> Tensor:
        """A `strength` above 0 moves an image further, alters its contrast and blanks a patch."""
        if self.mirror or self.shift or self.warp or strength.any():
            images = self._move(images, strength, rng)
        return _obscure(images, strength, rng) if strength.any() else images

    def _move(
        self, images: Tensor, strength: NDArray[np.floating], rng: np.random.Generator
    ) -> Tensor:
        count, _, height, width = images.shape
        sides = np.array([width, height])
        warp = (self.warp * (1 + strength))[:, None, None]
        linear = np.eye(2) + warp * rng.uniform(-1, 1, (count, 2, 2))
        if self.mirror:
            linear[:, :, 0] *= rng.choice([-1, 1], (count, 1))
        # Whole pixels, so that an image that is only shifted stays sharp.
        reach = self.shift * (1 + strength)[:, None] * sides
        offset = np.rint(reach * rng.uniform(-1, 1, (count, 2))) * 2 / sides
        theta = upload(np.concatenate([linear, offset[:, :, None]], axis=2), images.device)
        grid = F.affine_grid(theta, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _obscure(images: Tensor, strength: NDArray[np.floating], rng: np.random.Generator) -> Tensor:
    count, _, height, width = images.shape
    gain = np.exp(0.5 * strength * rng.uniform(-1, 1, count))
    half_side = 0.25 * strength * rng.uniform(0, 1, count)

    def band(side: int) -> Tensor:
        centre = rng.uniform(0, 1, (count, 1))
        inside = np.abs((np.arange(side) + 0.5) / side - centre) < half_side[:, None]
        return upload(inside, images.device)

    patch = band(height)[:, None, :, None] * band(width)[:, None, None, :]
    scaled = (images * upload(gain, images.device).view(-1, 1, 1, 1)).clamp_(max=1)
    return scaled.mul_(1 - patch)


def mix_up(
    images: Tensor, targets: Tensor, alpha: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Blend each image, and its target likewise, with its neighbour in the shuffled batch."""
    if not alpha:
        return images, targets
    blend = rng.beta(alpha, alpha, len(images))
    share = upload(np.minimum(blend, 1 - blend), images.device)
    return (
        images.lerp(images.roll(1, 0), share.view(-1, 1, 1, 1)),
        targets.lerp(targets.roll(1, 0), share.view(-1, 1)),
    )


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(device, non_blocking=True)


def other_scanner(pixels: Pixels, kind: int, seed: int) -> Pixels:
    """One image with another gamma, and with noise if `kind` is 1 or blur if it is 2."""
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng([seed, kind])
    values = (pixels / 255) ** np.exp(rng.uniform(-0.3, 0.3))
    if kind == 1:
        values += rng.normal(0, rng.uniform(0.01, 0.05), values.shape)
    else:
        values = gaussian_filter(values, rng.uniform(0.003, 0.01) * len(pixels), axes=(0, 1))
    return np.asarray(np.rint(values.clip(0, 1) * 255), np.uint8)
