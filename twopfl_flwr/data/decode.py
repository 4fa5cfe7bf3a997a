"""Turns one image file into 8-bit pixels. Worker processes import this, so it stays light."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from twopfl_flwr.config.schema import Scale
from twopfl_flwr.data.limits import MAX_PIXELS, check_image
from twopfl_flwr.data.scales import Raster
from twopfl_flwr.names import as_number

# An explicit list keeps Pillow from trying formats that run other programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "AVIF")
_DICOM_SUFFIXES = (".dcm", ".dicom")
SUFFIXES = {
    *("png", "jpg", "jpeg", "jpe", "jfif", "tif", "tiff", "bmp", "webp", "gif", "avif"),
    *("dcm", "dicom"),
}
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_BYTES = 32 * MAX_PIXELS  # Four channels of float64.
Size = tuple[int, int]  # Height and width.


class Decoded(NamedTuple):
    pixels: NDArray[np.uint8] | None  # None for a DICOM file that is no image, such as a report.
    size: Size = (0, 0)  # Before resizing.
    digest: int = 0  # Of the file's bytes.
    patient: str = ""
    extent: Scale = (np.nan, np.nan)  # Its lowest and highest values, if it needs the site's scale.

    @property
    def is_deep(self) -> bool:
        return not np.isnan(self.extent[0])


def is_dicom(path: str) -> bool:
    """Scanners often give their files no extension."""
    with open(path, "rb") as file:  # noqa: PTH123
        return file.read(132)[128:] == b"DICM"


def patient_of(path: Path) -> str:
    """A DICOM file's PatientID, without decoding it."""
    if path.suffix[1:].lower() in SUFFIXES and path.suffix.lower() not in _DICOM_SUFFIXES:
        return ""
    from twopfl_flwr.data import dicom

    return dicom.patient_of(path)


def decode_all(paths: Sequence[str], size: Size | None, scale: Scale | None) -> list[Decoded | str]:
    """A file that cannot be read gives the reason in place of its image."""
    outcomes: list[Decoded | str] = []
    for path in paths:
        try:
            outcomes.append(decode(path, size, scale))
        except MemoryError:
            raise
        except Exception as error:  # A damaged file can make a decoder raise anything.
            unknown = isinstance(error, UnidentifiedImageError)
            outcomes.append("not an image" if unknown else " ".join(str(error).split())[:300])
    return outcomes


def decode(path: str, size: Size | None, scale: Scale | None) -> Decoded:
    """Upright, opaque and of `size` (None for its own); with one channel if grey, else three."""
    with open(path, "rb") as file:  # noqa: PTH123
        if (length := file.seek(0, io.SEEK_END)) > _MAX_BYTES:
            raise ValueError(f"{length:,} bytes, over the limit of {_MAX_BYTES:,}")
        file.seek(0)
        content = file.read()
    source, orientation, patient = _open(content, path)
    if source is None:
        return Decoded(None)
    extent = np.nan, np.nan
    if isinstance(source, Raster):
        if not np.isfinite(source.values).all():
            raise ValueError("pixels that are not numbers")
        extent = extent if source.scale else source.extent()
        image = Image.fromarray(source.as_bytes(scale))
        if source.opacity is not None:
            image.putalpha(Image.fromarray(source.opacity))
        image.getexif()[ExifTags.Base.Orientation] = orientation
    else:
        image = source
    original = image.height, image.width
    if size:
        image.draft(None, (2 * max(size), 2 * max(size)))
    image = _upright_and_opaque(image)
    pixels = resize(image, size or (image.height, image.width))
    return Decoded(pixels, original, as_number(content), patient, extent)


def resize(image: Image.Image, size: Size) -> NDArray[np.uint8]:
    if image.size != size[::-1]:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR, reducing_gap=3)
    pixels = np.asarray(image).reshape(*size, -1)
    return pixels[..., :1] if is_grey(pixels) else pixels


def is_grey(pixels: NDArray[np.uint8]) -> bool:
    return pixels.shape[2] == 1 or (
        pixels[..., 0].tobytes() == pixels[..., 1].tobytes() == pixels[..., 2].tobytes()
    )


def _open(content: bytes, path: str) -> tuple[Raster | Image.Image | None, int, str]:
    """The image, the EXIF orientation still to apply to a Raster, and the PatientID."""
    # DICOM comes first, as its preamble may be a TIFF header.
    if content[128:132] != b"DICM":
        try:
            return *_picture(content), ""
        except UnidentifiedImageError:
            if not path.lower().endswith(_DICOM_SUFFIXES):
                raise
    from twopfl_flwr.data import dicom

    raster, patient = dicom.read(io.BytesIO(content))
    return raster, 1, patient


def _picture(content: bytes) -> tuple[Raster | Image.Image, int]:
    if content.startswith(_TIFF):
        from twopfl_flwr.data import tiff

        raster, orientation = tiff.read(io.BytesIO(content))
        if raster:
            return raster, orientation
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    # A camera's JPEG may carry a preview as a second frame, and a TIFF's were counted above.
    frames = 1 if image.format in ("MPO", "TIFF") else getattr(image, "n_frames", 1)
    check_image(image.height, image.width, frames)
    if image.format == "PNG" and content[24] == 16:  # Its bit depth.
        return _deep_png(content), image.getexif().get(ExifTags.Base.Orientation, 1)
    return image, 1


def _deep_png(content: bytes) -> Raster:
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(content))
    opacity = (values[..., -1] >> 8).astype(np.uint8) if values.shape[2] in (2, 4) else None
    return Raster(values[..., 0] if values.shape[2] < 3 else values[..., :3], opacity=opacity)


def _upright_and_opaque(image: Image.Image) -> Image.Image:
    """Apply EXIF rotation, put transparent parts on white, and convert to mode L or RGB."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
