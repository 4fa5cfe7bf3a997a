"""Writes folders of images whose brightness is their class."""

import itertools

import numpy as np
import safetensors.torch
import timm
import torch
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


def four_sites(root):
    class_folders(three_sites(root) / "west", 14, seed=300)
    class_folders(root / "east", 5, seed=400)
    return root


def striped_sites(root, side=32, look=lambda values: 0.35 + 0.5 * values**0.5, count=36):
    """A class is a direction of stripes. West has no labels, and has this `look`."""
    rng, (rows, columns) = np.random.default_rng(0), np.indices((side, side)) / side
    directions = {"across": rows, "down": columns, "slanted": rows + columns}
    for site, labels in (("north", count), ("south", 9), ("west", 0)):
        for split, number in itertools.product(("train", "test"), range(count)):
            name = list(directions)[number % 3]
            wave = np.sin(2 * np.pi * (4 * directions[name] + rng.uniform(0, 0.15)))
            values = (0.35 + 0.25 * wave + rng.normal(0, 0.03, wave.shape)).clip(0, 1)
            folder = name if split == "test" or number < labels else "unlabelled"
            pixels = np.rint(255 * (look(values) if site == "west" else values)).astype(np.uint8)
            save(root / site / split / folder / f"{number}.png", pixels)
    return root


def tiny_backbone(cache):
    """Saves seeded weights where an offline coordinator is told to, and returns the settings."""
    name = "test_vit.r160_in1k"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        weights = timm.create_model(name).state_dict()
    (cache / "backbones").mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, cache / f"backbones/{name}.safetensors")
    return ["model=pretrained", f"model.backbone={name}", "model.min_size=32"]
