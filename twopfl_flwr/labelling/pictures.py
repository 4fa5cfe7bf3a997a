"""A site's images for a browser: the pixels that training reads, before it resizes them."""

import io
import threading
from contextlib import suppress
from pathlib import Path

from PIL import Image
from pydantic import TypeAdapter, ValidationError

from twopfl_flwr.config.schema import Scale
from twopfl_flwr.data import scales
from twopfl_flwr.data.batch import read_batch
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.decode import Decoded, decode_all
from twopfl_flwr.data.files import unreadable
from twopfl_flwr.data.lists import RUN_SCALE
from twopfl_flwr.errors import TwopflError


class Pictures:
    def __init__(self, site: Catalogue, list_folder: Path) -> None:
        self._site, self._scale = site, site.declared.range or _run_scale(list_folder)
        self._one_at_a_time = threading.Lock()  # A scan can take a gigabyte to decode.

    def png(self, file: str) -> bytes:
        with self._one_at_a_time:
            found = self._decode(file)
            if found.is_deep and not self._scale:
                self._scale = self._own_scale()
                found = self._decode(file)
        if (pixels := found.pixels) is None:
            raise TwopflError(f"{file} is a DICOM file without an image, such as a report.")
        content = io.BytesIO()
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.save(content, "PNG", compress_level=0)  # It only crosses loopback.
        return content.getvalue()

    def _decode(self, file: str) -> Decoded:
        (found,) = decode_all([f"{self._site.root}/{file}"], None, self._scale)
        if isinstance(found, str):
            raise TwopflError(unreadable(file, found))
        return found

    def _own_scale(self) -> Scale | None:
        """This reads each of the site's images, but only once, as the result is cached."""
        batch = read_batch(self._site.root, self._site.stamps, (1, 1), None, require_scale=False)
        return scales.fit(batch.metadata["extent"])


def _run_scale(folder: Path) -> Scale | None:
    with suppress(OSError, ValidationError):
        return TypeAdapter(Scale).validate_json((folder / RUN_SCALE).read_bytes())
    return None
