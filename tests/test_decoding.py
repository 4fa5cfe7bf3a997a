import struct
import zlib

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

from twopfl_flwr.data import decode
from twopfl_flwr.data.decode import decode_all

GREY = (np.add.outer(np.arange(16) * 12, np.arange(24) * 3)).astype(np.uint8)
COLOUR = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])


def read(path):
    (outcome,) = decode_all([str(path)], GREY.shape)
    return outcome if isinstance(outcome, str) else outcome[0].squeeze().astype(int)


def assert_close(path, expected, tolerance=1):
    found = read(path)
    assert np.shape(found) == expected.shape, found
    assert np.abs(found - expected).max() <= tolerance


@pytest.mark.parametrize("suffix", ["png", "JPG", "tif", "bmp", "webp"])
@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_each_format_is_read(tmp_path, suffix, pixels):
    options = {"JPG": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}", **options.get(suffix, {}))
    assert_close(path, pixels, 4 if suffix == "JPG" else 0)


@pytest.mark.parametrize("mode", ["P", "LA", "RGBA", "RGB", "CMYK"])
def test_grey_stays_grey_in_any_mode(tmp_path, mode):
    Image.fromarray(GREY).convert(mode).save(tmp_path / "a.tif")
    assert_close(tmp_path / "a.tif", GREY)


def test_what_is_transparent_is_white(tmp_path):
    Image.fromarray(np.dstack([0 * GREY, GREY])).save(tmp_path / "a.png")
    assert_close(tmp_path / "a.png", 255 - GREY)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert_close(tmp_path / f"a.{suffix}", GREY, 6)


def deep(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("pixels", [GREY, GREY // 3], ids=["bright", "dim"])
def test_deep_grey_is_neither_clipped_nor_darkened(tmp_path, bits, suffix, pixels):
    Image.fromarray(deep(pixels, bits)).save(tmp_path / f"a.{suffix}")
    assert_close(tmp_path / f"a.{suffix}", pixels)


@pytest.mark.parametrize("bits", [12, 16])
def test_deep_colour_is_not_darkened(tmp_path, bits):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    values = deep(COLOUR, bits)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", 24, 16, 16, 2, 0, 0, 0))
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
    tifffile.imwrite(tmp_path / "a.tif", values)
    tifffile.imwrite(tmp_path / "b.tif", values, compression="zlib")
    for path in tmp_path.iterdir():
        assert_close(path, COLOUR)


def test_a_burnt_in_mark_does_not_darken_the_rest(tmp_path):
    Image.fromarray(np.where(GREY == 0, 65_535, deep(GREY, 12))).save(tmp_path / "a.png")
    assert_close(tmp_path / "a.png", np.where(GREY == 0, 255, GREY))


def test_floats_and_inverted_tiffs_are_read(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY / np.float32(255))
    tifffile.imwrite(tmp_path / "b.tif", 65535 - deep(GREY, 16), photometric="miniswhite")
    for path in tmp_path.iterdir():
        assert_close(path, GREY)


def dicom(path, values, meaning="MONOCHROME2", bits=12, **fields):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    file.set_pixel_data(values, meaning, bits)
    file.update(fields)
    file.save_as(path, enforce_file_format=True)
    return path


def test_dicom_is_read_as_a_viewer_shows_it(tmp_path):
    assert_close(dicom(tmp_path / "IM0001", deep(GREY, 12)), GREY)
    assert_close(dicom(tmp_path / "a.dcm", 4095 - deep(GREY, 12), "MONOCHROME1"), GREY)
    assert_close(dicom(tmp_path / "a.dcm", COLOUR, "RGB", 8), COLOUR)
    window = {
        "WindowCenter": [28, 0],
        "WindowWidth": [256, 9],
        "RescaleSlope": 1,
        "RescaleIntercept": -1100,
    }
    assert_close(dicom(tmp_path / "a.dcm", GREY.astype(np.uint16) + 1000, **window), GREY)


def test_volumes_and_huge_images_are_refused(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GREY] * 5))
    for path in (tmp_path / "a.tif", dicom(tmp_path / "a.dcm", np.stack([deep(GREY, 12)] * 5))):
        assert read(path) == "5 frames, where one is needed"
    Image.fromarray(GREY).save(tmp_path / "a.png")
    monkeypatch.setattr(decode, "MAX_PIXELS", 100)
    assert "over the limit" in read(tmp_path / "a.png")
