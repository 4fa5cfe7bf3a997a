"""A frozen backbone: each image's features are computed once, and replace it in training."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from twopfl_flwr.config.schema import Model, Settings
from twopfl_flwr.console import progress
from twopfl_flwr.data.images import UNLABELLED, Dataset, Images, Integers, Labelled, Pixels
from twopfl_flwr.data.limits import MAX_GIB
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning import augment, onednn
from twopfl_flwr.learning.backbones import Backbone
from twopfl_flwr.learning.devices import has_bfloat16, inference_batch
from twopfl_flwr.learning.feature_cache import Rows, feature_cache
from twopfl_flwr.learning.models import ModelSpec, frozen_backbone
from twopfl_flwr.learning.network import to_tensor
from twopfl_flwr.names import as_number

_AUGMENTED = 256  # Of a site's labelled images, as each view takes as long as an image does.
_lock = threading.Lock()


def as_trained(
    settings: Settings,
    data: Dataset,
    device: torch.device,
    augmented: bool = False,
    variant: object = None,
) -> tuple[ModelSpec, Dataset]:
    """The part of the model that trains, and the data as that part sees it.

    `variant` tells apart images that were changed after their digests were taken.
    """
    model, recipe = settings.model, settings.recipe
    spec = ModelSpec(model, data.train.images.shape, len(data.classes))
    if not model.frozen:
        return spec, data
    exact = _Encoder(model, spec.shape, device, variant, bfloat16=False)
    # Scores use float32. On a CPU, only transformers gain from bfloat16.
    is_quick = recipe.optimiser.bfloat16 and has_bfloat16(device) and model.name == "pretrained"
    with _lock:
        splits = {name: exact.encode(part) for name, part in data.splits.items() if name != "train"}
        if len(data.train):
            splits["train"] = replace(exact, bfloat16=is_quick).encode(data.train, augmented)
        widths = [part.images.shape[2] for part in splits.values() if len(part)]
        spec = replace(spec, features=widths[0] if widths else _backbone(model, spec.shape).width)
    return spec, data.with_splits({"train": data.train} | splits)


@dataclass(frozen=True)
class _Encoder:
    model: Model
    shape: tuple[int, int, int]
    device: torch.device
    variant: object
    bfloat16: bool

    def encode(self, part: Labelled, augmented: bool = False) -> Labelled:
        """With `augmented`, labelled images also get views as other scanners might show them."""
        digests, own = part.digests, np.arange(len(part))
        labelled = np.flatnonzero(part.labels != UNLABELLED)
        chosen = labelled[np.argsort(digests[labelled], kind="stable")[: _AUGMENTED * augmented]]
        positions = np.concatenate([own, *[chosen] * augment.SCANNERS])
        views = np.repeat(
            np.arange(1 + augment.SCANNERS), [len(own), *[len(chosen)] * augment.SCANNERS]
        )
        salts = np.array([as_number(f"{self.variant} {n}") for n in range(1 + augment.SCANNERS)])

        def read(items: Integers) -> Pixels:
            pixels = part.images[positions[items]].pixels()
            for row in np.flatnonzero(views[items]):
                seed = int(digests[positions[items[row]]])
                pixels[row] = augment.other_scanner(pixels[row], views[items[row]], seed)
            return pixels

        # Tokens take 25 times the room of pooled features.
        dtype = "f2" if self.model.tuned_blocks else "f4"
        key = repr((self.model.but(block_rate=None), self.shape, self.device.type, self.bfloat16))
        values, rows = feature_cache(key, dtype).get(
            digests[positions] ^ salts[views], lambda items: self._compute(items, read, dtype)
        )
        by_view = np.repeat(rows[: len(own), None], 1 + augment.SCANNERS * augmented, axis=1)
        by_view[positions, views] = rows
        return replace(part, images=part.images.encoded(values[:, None, None], by_view))

    def _compute(
        self, items: Integers, read: Callable[[Integers], Pixels], dtype: str
    ) -> Iterator[Rows]:
        backbone = _backbone(self.model, self.shape).to(self.device)
        if len(items) * backbone.width * np.dtype(dtype).itemsize > MAX_GIB * 2**30:
            raise TwopflError(
                f"The features would take over {MAX_GIB} GiB. Lower dataset.size, or set "
                "model.tuned_blocks=0."
            )
        on_cpu = self.device.type == "cpu"
        if on_cpu and self.model.name == "pretrained":
            backbone = _packed(self.model, self.shape, self.bfloat16)

        def compute(batch: Integers) -> Tensor:
            images = to_tensor(Images.of(read(batch)), self.device)
            with torch.autocast(self.device.type, torch.bfloat16, self.bfloat16 and not on_cpu):
                return backbone.frozen_part(images)

        step = inference_batch(self.device, backbone.size)
        with progress(f"Computing the features of {len(items):,} images", len(items)) as advance:
            for rows in onednn.in_batches(compute, items, step, self.device):
                yield rows.numpy()
                advance(len(rows))


@lru_cache(maxsize=2)
def _packed(model: Model, shape: tuple[int, int, int], bfloat16: bool) -> Backbone:
    return onednn.packed(_backbone(model, shape).cpu(), bfloat16)


@lru_cache(maxsize=1)
def _backbone(model: Model, shape: tuple[int, int, int]) -> Backbone:
    return frozen_backbone(model, shape, pretrained=True).eval()
