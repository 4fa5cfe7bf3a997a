"""How large a user's data may be."""

MAX_FILES = 2_000_000
MAX_PIXELS = 80_000_000
MAX_GIB = 32


def check_image(height: int, width: int, frames: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}×{height} pixels, over the limit of {MAX_PIXELS:,}")
    if frames > 1:
        raise ValueError(f"{frames} frames, where one is needed")
