import struct
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from twopfl_flwr.data import limits, scales
from twopfl_flwr.data.decode import decode_all

GREY = (np.add.outer(np.arange(16) * 12, np.arange(24) * 3)).astype(np.uint8)
COLOUR = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])


def read(path):
    """On the scale that it would get as a site's only image."""
    (outcome,) = decode_all([str(path)], GREY.shape, None)
    if isinstance(outcome, str):
        return outcome
    (outcome,) = decode_all([str(path)], GREY.shape, scales.fit(np.array([outcome.extent])))
    return outcome.pixels.squeeze().astype(int)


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
def test_deep_grey_is_neither_clipped_nor_darkened(tmp_path, bits, suffix):
    Image.fromarray(deep(GREY, bits)).save(tmp_path / f"a.{suffix}")
    assert_close(tmp_path / f"a.{suffix}", GREY)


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
    tifffile.imwrite(tmp_path / "b.tif", values, compression="lzw")
    planes = np.moveaxis(values, 2, 0)
    tifffile.imwrite(tmp_path / "c.tif", planes, photometric="rgb", planarconfig="separate")
    for path in tmp_path.iterdir():
        assert_close(path, COLOUR)


def test_a_burnt_in_mark_does_not_darken_the_rest(tmp_path):
    Image.fromarray(np.where(GREY == 0, 65_535, deep(GREY, 12))).save(tmp_path / "a.png")
    assert_close(tmp_path / "a.png", np.where(GREY == 0, 255, GREY))


def test_floats_and_inverted_tiffs_are_read(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY / np.float32(255))
    tifffile.imwrite(tmp_path / "c.tif", GREY / 255)
    tifffile.imwrite(tmp_path / "b.tif", 65535 - deep(GREY, 16), photometric="miniswhite")
    for path in tmp_path.iterdir():
        assert_close(path, GREY)


def dicom(path, values, meaning="MONOCHROME2", bits=12, **fields):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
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
    monkeypatch.setattr(limits, "MAX_PIXELS", 100)
    assert "over the limit" in read(tmp_path / "a.png")


def test_a_format_goes_by_content_and_not_by_name(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.jpg", "AVIF", quality=100)
    assert_close(tmp_path / "a.jpg", GREY, 3)
    # A DICOM file's preamble may make it a valid TIFF too, without the window.
    path = dicom(tmp_path / "a.dcm", GREY.astype("u2") + 900, WindowCenter=1028, WindowWidth=256)
    path.write_bytes(b"II*\0" + path.read_bytes()[4:])
    assert_close(path, GREY)


def test_deep_transparency_is_white(tmp_path):
    values = np.dstack([deep(GREY, 16), np.where(GREY < 50, 0, 65_535).astype("u2")])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", extrasamples=[2])
    Image.fromarray(deep(GREY.clip(49), 16)).save(tmp_path / "key.png", transparency=49 * 257)
    for path in tmp_path.iterdir():
        assert_close(path, np.where(GREY < 50, 255, GREY))


@pytest.mark.parametrize("kind", ["u1", "u2"])
@pytest.mark.parametrize("channels", [2, 4, 5])
def test_a_stain_is_not_taken_for_transparency(tmp_path, channels, kind):
    values = np.dstack([GREY] * channels).astype(kind)
    meaning = "rgb" if channels == 4 else "minisblack"
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=meaning, planarconfig="contig")
    assert read(tmp_path / "a.tif") == f"{channels} channels, where grey or RGB is needed"


def test_a_thumbnail_is_no_second_frame(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(GREY[::4, ::4], subfiletype=1)
        file.write(GREY)
    assert_close(tmp_path / "a.tif", GREY, 0)


def test_dicom_follows_its_table_its_function_and_its_padding(tmp_path):
    path, values = tmp_path / "a.dcm", GREY.astype(np.uint16) + 1000
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [200, 1020, 16])
    table.add_new("LUTData", "OW", (np.arange(200) * 257).astype("<u2").tobytes())
    assert_close(dicom(path, values, VOILUTSequence=[table]), GREY.clip(20, 219) - 20, 0)

    sigmoid = {"WindowCenter": 1100, "WindowWidth": 80, "VOILUTFunction": "SIGMOID"}
    assert_close(dicom(path, values, **sigmoid), 255 / (1 + np.exp(-(GREY - 100.0) / 20)))

    exact = {"WindowCenter": 0.5, "WindowWidth": 1, "VOILUTFunction": "LINEAR_EXACT"}
    assert_close(
        dicom(path, deep(GREY, 10), RescaleSlope=0.000978, RescaleIntercept=0, **exact), GREY
    )

    window, groups = pydicom.Dataset(), pydicom.Dataset()
    window.WindowCenter, window.WindowWidth = 1128, 256
    groups.FrameVOILUTSequence = [window]
    assert_close(dicom(path, values, SharedFunctionalGroupsSequence=[groups]), GREY)

    padded = np.where(GREY < 30, 60_000, 255 - GREY.astype(np.uint16)).astype(np.uint16)
    dicom(path, padded, "MONOCHROME1", 16, PixelPaddingValue=60_000)
    assert_close(path, np.where(GREY < 30, 0, GREY))


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEGLosslessSV1,
            lambda v: imagecodecs.jpeg8_encode(v, lossless=True, bitspersample=12),
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
    ids=["JPEG Lossless", "JPEG-LS"],
)
def test_lossless_jpeg_in_dicom_is_read(tmp_path, syntax, encode):
    file = pydicom.dcmread(path := dicom(tmp_path / "a.dcm", deep(GREY, 12)))
    file.PixelData = encapsulate([encode(deep(GREY, 12))])
    file.file_meta.TransferSyntaxUID = syntax
    file.save_as(path)
    assert_close(path, GREY, 0)


def test_dicom_needs_no_preamble_but_must_be_whole(tmp_path):
    file = pydicom.dcmread(path := dicom(tmp_path / "a.dcm", deep(GREY, 12)))
    content = path.read_bytes()
    del file.file_meta
    file.preamble = None
    file.save_as(path, implicit_vr=True, little_endian=True)
    assert_close(path, GREY, 0)
    for broken in (content[:400], b"junk" * 50):
        path.write_bytes(broken)
        assert "cut short" in read(path)
