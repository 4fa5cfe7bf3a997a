"""Writes folders of images whose brightness is their class."""

import numpy as np
from PIL import Image

LEVELS = {"dark": 30, "light": 220, "mid": 125}
CLASSES = tuple(LEVELS)


def picture(name, seed=0, shape=(8, 8)):
    noise = np.random.default_rng([seed, LEVELS[name]]).integers(-15, 16, shape)
    return (LEVELS[name] + noise).astype(np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def class_folders(root, count=20, classes=CLASSES, seed=0):
    for name in classes:
        for number in range(count):
            save(root / name / f"{number}.png", picture(name, seed + number))
    return root


def loose(root, count, seed=100):
    """Returns each file's true class."""
    truth = {f"patient {number}.png": CLASSES[number % 3] for number in range(count)}
    for number, (file, name) in enumerate(truth.items()):
        save(root / file, picture(name, seed + number))
    return truth


def three_sites(root):
    """Types III, I and II, in order of name."""
    loose(root / "east", 45, seed=200)
    class_folders(root / "north")
    rows = list(loose(root / "south", 60).items())[:24]
    (root / "south/labels.csv").write_text("file,label\n" + "".join(f"{a},{b}\n" for a, b in rows))
    return root
