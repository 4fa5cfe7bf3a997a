"""Turns one image file into 8-bit pixels. Worker processes import this, so it stays light."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 80_000_000
# Naming them keeps Pillow from trying formats that run other programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")
SUFFIXES = {
    "png",
    "jpg",
    "jpeg",
    "jpe",
    "jfif",
    "tif",
    "tiff",
    "bmp",
    "webp",
    "gif",
    "dcm",
    "dicom",
}
Size = tuple[int, int]  # Height and width.
Decoded = tuple[NDArray[np.uint8], Size]  # The pixels, and the size in the file.


def is_dicom(path: str) -> bool:
    """Scanners often give their files no extension."""
    with open(path, "rb") as file:  # noqa: PTH123
        return file.read(132)[128:] == b"DICM"


def decode_all(paths: Sequence[str], size: Size) -> list[Decoded | str]:
    """For a file that cannot be read, the reason."""
    outcomes: list[Decoded | str] = []
    for path in paths:
        try:
            outcomes.append(decode(path, size))
        except Exception as error:  # A damaged file can make a decoder raise anything.
            unknown = isinstance(error, UnidentifiedImageError)
            outcomes.append("not an image" if unknown else " ".join(str(error).split())[:300])
    return outcomes


def decode(path: str, size: Size) -> Decoded:
    """Upright, opaque and of `size`; with one channel if it is grey, else three."""
    # Given a path, Pillow maps a plain TIFF into memory, and garbles one that is rotated.
    with open(path, "rb") as stream:  # noqa: PTH123
        try:
            file = Image.open(stream, formats=_FORMATS)
        except UnidentifiedImageError:
            if not is_dicom(path):
                raise
            image = _dicom(path)
            return resize(image, size), (image.height, image.width)
        original = file.height, file.width
        # A camera's JPEG may carry a preview as a second frame.
        _check_size(original, 1 if file.format == "MPO" else getattr(file, "n_frames", 1))
        file.draft(None, (2 * max(size), 2 * max(size)))
        return resize(_plain(file, path), size), original


def resize(image: Image.Image, size: Size) -> NDArray[np.uint8]:
    if image.size != size[::-1]:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR, reducing_gap=3)
    pixels = np.asarray(image).reshape(*size, -1)
    return pixels[..., :1] if is_grey(pixels) else pixels


def is_grey(pixels: NDArray[np.uint8]) -> bool:
    return pixels.shape[2] == 1 or (
        pixels[..., 0].tobytes() == pixels[..., 1].tobytes() == pixels[..., 2].tobytes()
    )


def _check_size(size: Size, frames: int) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"{size[1]}×{size[0]} pixels, over the limit of {MAX_PIXELS:,}")
    if frames > 1:
        raise ValueError(f"{frames} frames, where one is needed")


def _plain(file: Any, path: str) -> Image.Image:
    """As mode L or RGB."""
    deep_colour = file.mode in ("RGB", "RGBA") and any(";16" in str(t.args) for t in file.tile)
    ImageOps.exif_transpose(file, in_place=True)
    if deep_colour:
        image = Image.fromarray(_to_bytes(_deep_colour(file, path)))
        if file.mode == "RGBA":
            image.putalpha(file.getchannel("A"))
    elif file.mode[0] in "IF":
        image = Image.fromarray(_to_bytes(np.asarray(file)))
        if file.format == "TIFF" and file.tag_v2.get(262) == 0:  # White is zero.
            image = ImageOps.invert(image)
    else:
        image = file
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _deep_colour(high_bytes: Image.Image, path: str) -> NDArray[np.uint16]:
    """Pillow keeps only the high byte of 16-bit colour. With the byte order swapped, the low."""

    def swapped(mode: str) -> str:
        return mode[:-1] + ("L" if mode.endswith("B") else "B")

    with Image.open(path, formats=_FORMATS) as low_bytes:
        low_bytes.tile = [
            tile._replace(
                args=(swapped(tile.args[0]), *tile.args[1:])
                if isinstance(tile.args, tuple)
                else swapped(str(tile.args))
            )
            for tile in low_bytes.tile
        ]
        ImageOps.exif_transpose(low_bytes, in_place=True)
        values = np.asarray(high_bytes).astype(np.uint16) << 8 | np.asarray(low_bytes)
    return np.asarray(values[..., :3], np.uint16)


def _to_bytes(values: NDArray[Any], bits: int = 16) -> NDArray[np.uint8]:
    """Scale by the bit depth that the values suggest, so that images stay comparable."""
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("pixels that are not numbers")
    if low < 0 or high > 65_535:
        return _window(values, low, high)
    if values.dtype.kind == "f" and high < 128:
        return _window(values, 0, max(high, 1))
    if bits < 16:
        return _window(values, 0, 2**bits - 1)
    # Text burnt into an image is pure white, whatever the depth of the rest.
    high = float(values.max(initial=0, where=values < 65_535)) or high
    # A dim 12- or 16-bit image is likelier than a 10- or 14-bit one, until it is nearly black.
    depths = {256: 255, 819: 1023, 4096: 4095, 13_107: 16_383, 65_535: 65_535}
    return _window(values, 0, next(white for top, white in depths.items() if high <= top))


def _window(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    scaled = (values.astype(np.float32) - black) * (255 / max(white - black, 1e-12))
    return np.asarray(np.rint(scaled.clip(0, 255)), np.uint8)


def _dicom(path: str) -> Image.Image:
    import pydicom
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

    with warnings.catch_warnings(action="ignore"):  # About header fields that are not used here.
        file = pydicom.dcmread(path)
        if "PixelData" not in file:
            raise ValueError("a DICOM file without an image")
        _check_size((file.Rows, file.Columns), int(file.get("NumberOfFrames") or 1))
        values, meaning = file.pixel_array, file.PhotometricInterpretation
        if meaning == "PALETTE COLOR":
            pixels = _to_bytes(apply_color_lut(values, file)[..., :3])
        elif values.ndim == 2 and file.get("WindowWidth") and file.get("WindowCenter") is not None:
            centre, width = (np.ravel(value)[0] for value in (file.WindowCenter, file.WindowWidth))
            black = centre - width / 2
            pixels = _window(apply_modality_lut(values, file), black, black + width - 1)
        else:
            pixels = _to_bytes(values, file.BitsStored)
    return Image.fromarray(255 - pixels if meaning == "MONOCHROME1" else pixels)
