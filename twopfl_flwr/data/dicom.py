"""DICOM, by the standard's pipeline: modality LUT or rescale, VOI LUT or window, then padding."""

import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels import processing
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

from twopfl_flwr.data.limits import check_image
from twopfl_flwr.data.scales import Raster

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)


def read(stream: BinaryIO) -> tuple[Raster | None, str]:
    """The image and its PatientID. A report or another kind of document has no image."""
    with warnings.catch_warnings(action="ignore"):  # About header fields that are not used here.
        file = pydicom.dcmread(stream, force=True)  # Old files lack the preamble.
        kind = file.get("SOPClassUID") or file.file_meta.get("MediaStorageSOPClassUID")
        if "Rows" not in file:
            if not kind or "Image" in kind.name:
                raise ValueError("a DICOM file that is cut short, or is not DICOM")
            return None, ""
        if "TransferSyntaxUID" not in file.file_meta:
            implicit, _ = file.original_encoding
            file.file_meta.TransferSyntaxUID = (
                uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
            )
        check_image(file.Rows, file.Columns, int(file.get("NumberOfFrames") or 1))
        return _raster(file), str(file.get("PatientID") or "")


def patient_of(path: Path) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, None, True, force=True, specific_tags=["PatientID"])
            return str(header.get("PatientID") or "")
    except Exception:  # A damaged file is named when it is decoded.
        return ""


def _raster(file: pydicom.Dataset) -> Raster:
    stored, meaning = file.pixel_array, file.PhotometricInterpretation
    if meaning == "PALETTE COLOR":
        colours = processing.apply_color_lut(stored, file)[..., :3]
        return Raster(colours, (0, 255 if colours.max() < 256 else 65_535))
    # Float images lack these two fields, which pydicom's windowing needs.
    bits = file.setdefault("BitsStored", 32).value
    file.setdefault("PixelRepresentation", 0)
    if stored.ndim == 3:
        return Raster(stored, (0, 2**bits - 1) if bits <= 8 else None, stored=(stored, bits))

    _lift_functional_groups(file)
    values = processing.apply_modality_lut(stored, file)
    scale: tuple[float, float] | None = None
    if file.get("VOILUTSequence"):
        entries, first, depth = file.VOILUTSequence[0].LUTDescriptor
        # pydicom would wrap values that lie beyond the table.
        inside = np.rint(values.astype(float)).clip(first, first + (entries or 2**16) - 1)
        values, scale = processing.apply_voi(inside.astype(int), file), (0, 2**depth - 1)
    elif "WindowCenter" in file and np.ravel(file.get("WindowWidth") or 0)[0] > 0:
        black, white = sorted(processing.apply_windowing(np.array([-np.inf, np.inf]), file))
        values, scale = processing.apply_windowing(values, file), (black, white)
    elif stored.dtype == np.uint8 and np.array_equal(values, stored):
        scale = 0, 2**bits - 1
    return Raster(
        values, scale, meaning == "MONOCHROME1", _padding(file, stored), stored=(stored, bits)
    )


def _lift_functional_groups(file: pydicom.Dataset) -> None:
    """Enhanced images keep their rescale and window where pydicom's pipeline does not look."""
    for place in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for groups in file.get(place) or ():
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in groups.get(name) or ():
                    file.update(item)
    # Blank fields mean what absent ones do.
    for name in ("RescaleSlope", "RescaleIntercept", "WindowCenter", "VOILUTFunction"):
        if name in file and file[name].is_empty:
            del file[name]


def _padding(file: pydicom.Dataset, stored: NDArray[Any]) -> NDArray[np.bool_] | None:
    if (value := file.get("PixelPaddingValue")) is None:
        return None
    limit = file.get("PixelPaddingRangeLimit")
    # Writers often store a negative one as unsigned.
    ends = np.array([value, value if limit is None else limit]).astype(stored.dtype)
    return np.asarray((ends.min() <= stored) & (stored <= ends.max()))


# The rest is a pydicom decoder plug-in. Those it has for lossless JPEG are GPL or can crash.


def is_available(syntax: str) -> bool:
    return syntax in _JPEG + _JPEG_LS


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytearray:
    import imagecodecs

    if runner.transfer_syntax in _JPEG_LS:
        pixels = imagecodecs.jpegls_decode(frame)
    else:
        # pydicom converts colours itself, so the codec must not.
        space = "GRAYSCALE" if runner.samples_per_pixel == 1 else "RGB"
        pixels = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    runner.set_option("planar_configuration", 0)
    return bytearray(pixels.tobytes())


for _decoder in map(get_decoder, _JPEG + _JPEG_LS):
    if "imagecodecs" not in _decoder.available_plugins:
        _decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
