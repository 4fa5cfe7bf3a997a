"""Deals a folder of class folders to four sites that differ, for `python -m benchmarks.sites`.

Sites a and b hold the labels. Sites c and d have none, and each has a look of its own.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter


def vignette(image: Image.Image) -> Image.Image:
    shade = Image.radial_gradient("L").resize(image.size).point(lambda level: 0.8 * level)
    return Image.composite(Image.new("RGB", image.size), image, shade)


LOOKS = {
    "plain": lambda image: image,
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(max(image.size) / 120)),
    "cast": lambda image: image.convert("RGB", (1.1, 0, 0, 25, 0, 0.85, 0, 10, 0, 0, 0.55, 0)),
    "flat": lambda image: ImageEnhance.Contrast(image).enhance(0.4),
    "sharp": lambda image: ImageEnhance.Sharpness(image).enhance(6),
    "vignette": vignette,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", type=Path, help="a folder of class folders")
parser.add_argument("root", type=Path, metavar="ROOT")
parser.add_argument("task", metavar="TASK")
parser.add_argument("--looks", nargs=2, choices=LOOKS, required=True, help="of sites c and d")
parser.add_argument("--labels", nargs=2, type=int, default=[40, 15], help="at sites a and b")
parser.add_argument("--alpha", type=float, default=1, help="lower gives more skewed class mixes")
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
arguments = parser.parse_args()

for seed in arguments.seeds:
    rng, sites = np.random.default_rng(seed), [[], [], [], []]
    for folder in sorted(arguments.source.iterdir()):
        # Site a has a good share of every class, so that each has labels.
        shares = rng.dirichlet([4 + arguments.alpha, *[arguments.alpha] * 3]) * [0.4, 1, 1, 1]
        for file in sorted(folder.iterdir()):
            sites[rng.choice(4, p=shares / shares.sum())].append(file)
    looks, labels = ["plain", "plain", *arguments.looks], [*arguments.labels, 0, 0]
    for site, files, look, shown in zip("abcd", sites, looks, labels, strict=True):
        tests = len(files) // 3
        for place, file in enumerate(rng.permutation(files)):
            image = LOOKS[look](Image.open(file).convert("RGB"))
            label = file.parent.name if place < tests + shown else "unlabelled"
            split = "test" if place < tests else "train"
            for suffix, name in (("", label), ("-all-labels", file.parent.name)):
                folder = arguments.root / f"{seed}/{arguments.task}{suffix}" / site / split / name
                folder.mkdir(parents=True, exist_ok=True)
                image.save(folder / f"{place}.jpg", quality=92)
