"""Reads grey and RGB TIFF files of 8 bits or more."""

from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from twopfl_flwr.data.limits import check_image
from twopfl_flwr.data.scales import Raster

_CHANNELS = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.RGB: 3}


def read(stream: BinaryIO) -> tuple[Raster | None, int]:
    """The image and its EXIF orientation. Palettes, CMYK and the like are left to Pillow."""
    with tifffile.TiffFile(stream, name="image") as file:
        pages = [page.aspage() for page in file.pages]
        page, *others = [page for page in pages if not page.is_reduced] or pages[:1]
        check_image(page.imagelength, page.imagewidth, page.imagedepth + len(others))
        channels = _CHANNELS.get(PHOTOMETRIC(page.photometric))
        if not channels or page.bitspersample < 8:
            return None, 1
        # Four stain channels are often saved as RGBA, so the fourth must look like alpha.
        stains = ValueError(f"{page.samplesperpixel} channels, where grey or RGB is needed")
        if page.samplesperpixel > channels + 1:
            raise stains
        planes, _, height, width, _ = page.shaped
        by_plane = page.asarray().reshape(planes, height, width, -1)
        values = np.moveaxis(by_plane, 0, -1).reshape(height, width, -1)
        orientation = int(page.tags.valueof("Orientation", 1))
    if values.dtype.kind not in "iuf":
        raise ValueError(f"numbers of type {values.dtype}")

    colours, opacity = values[..., :channels], None
    if page.samplesperpixel > channels:
        alpha = values[..., -1] / (1 if values.dtype.kind == "f" else 2**page.bitspersample - 1)
        if np.sum(alpha == 1) <= np.sum((alpha != 0) & (alpha != 1)):
            raise stains
        opacity = np.rint(255 * alpha.clip(0, 1)).astype(np.uint8)
        if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
            colours = colours / np.where(alpha, alpha, 1)[..., None]
    return Raster(
        colours[..., 0] if channels == 1 else colours,
        (0, 255) if values.dtype == np.uint8 else None,
        page.photometric == PHOTOMETRIC.MINISWHITE,
        opacity=opacity,
    ), orientation
