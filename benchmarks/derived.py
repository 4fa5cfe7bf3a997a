"""Data sets that the accuracy tables make for themselves, as .npz files under --root."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.npz import read_npz
from twopfl_flwr.data.sources import server_data

SIDE, SIZES = 28, {"train": 6000, "test": 2000}


def ensure(root: Path, file: str) -> None:
    name, path = Path(file).stem, root / file
    if name in MAKERS and not path.exists():
        arrays = {}
        for split, (images, labels) in MAKERS[name](root, np.random.default_rng(0)).items():
            arrays |= {f"{split}_images": np.uint8(images), f"{split}_labels": labels}
        root.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)


def public(name, root):
    return server_data(compose([f"dataset={name}", f"dataset.root='{root}'"]).dataset, False)


def subset(name):
    """For choosing settings: none of it comes from the test set."""

    def make(root, rng):
        if name.endswith(".npz"):
            train = read_npz(root / name).train
            train = train[rng.permutation(len(train))]  # It may be sorted by class.
        else:
            train = public(name, root).train
        parts = {"train": train[:6000], "val": train[-5000:], "test": train[-5000:][:600]}
        return {split: (part.images.pixels(), part.labels) for split, part in parts.items()}

    return make


def with_test_set(name):
    """The subset's training images, and 3,000 from the test set."""

    def make(root, rng):
        train = subset(name)(root, rng)["train"]
        test = (read_npz(root / name) if name.endswith(".npz") else public(name, root)).test
        test = test[rng.permutation(len(test))[:3000]]
        return {"train": train, "test": (test.images.pixels(), test.labels)}

    return make


def photos(root, rng):
    """Which of five photographs is a patch from? Its colours are shifted, so they only hint."""
    from skimage import data
    from sklearn.datasets import load_sample_images

    pictures = [data.immunohistochemistry(), data.coffee(), data.chelsea()]
    pictures += load_sample_images().images

    def patch(label, split):
        picture = pictures[label]
        # Every third band of 64 rows is for testing, so that no test pixel is trained on.
        bands = [n for n in range(len(picture) // 64) if (n % 3 == 1) == (split == "test")]
        side = rng.integers(32, 57)
        top = 64 * rng.choice(bands) + rng.integers(64 - side)
        left = rng.integers(picture.shape[1] - side)
        cut = Image.fromarray(picture[top : top + side, left : left + side]).resize((SIDE, SIDE))
        return np.asarray(cut) * rng.uniform(0.7, 1, 3)

    return draw(patch, [5, 4, 3, 2, 1], rng)


def letters(root, rng, validation=0):
    """Eight letters, the commonest eight times the rarest, in many fonts and colours."""
    from matplotlib import get_data_path

    folder = Path(get_data_path(), "fonts/ttf")
    patterns = ("DejaVuSans-*", "DejaVuSansMono*", "DejaVuSerif-*", "STIXGeneral*")
    fonts = sorted(path for pattern in patterns for path in folder.glob(pattern))

    def letter(label, split):
        paper, ink = (tuple(rng.integers(*span, size=3)) for span in ((0, 130), (130, 256)))
        image = Image.new("RGB", (2 * SIDE, 2 * SIDE), paper)
        pen, font = (
            ImageDraw.Draw(image),
            ImageFont.truetype(rng.choice(fonts), rng.integers(30, 48)),
        )
        pen.text(tuple(SIDE + rng.integers(-5, 6, 2)), "EFBRPDOQ"[label], ink, font, anchor="mm")
        pen.line(rng.integers(2 * SIDE, size=4).tolist(), ink, 1)
        image = image.rotate(rng.uniform(-20, 20), fillcolor=paper)
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5))).resize((SIDE, SIDE))
        return (np.asarray(image) + rng.normal(0, 12, (SIDE, SIDE, 3))).clip(0, 255)

    splits = draw(letter, [8, 7, 6, 5, 4, 3, 2, 1], rng)
    if labels := list(range(8)) * validation:
        splits["val"] = [letter(label, "val") for label in labels], np.array(labels)
    return splits


def letters_subset(root, rng):
    """For choosing settings: another draw, whose validation split has as many of each letter."""
    return letters(root, rng.spawn(1)[0], validation=400)


def shoes(root, rng):
    """Fashion-MNIST's sneakers, boots and sandals at 6:3:1, dyed, on coloured grounds."""
    fashion, splits = public("fashion-mnist", root), {}
    for split, part in (("train", fashion.train), ("test", fashion.test)):
        kinds = [(7, 0.6), (9, 0.3), (5, 0.1)]
        total = {"train": 6000, "test": 1600}[split]
        picks = [np.flatnonzero(part.labels == kind)[: int(share * total)] for kind, share in kinds]
        chosen = part[rng.permutation(np.concatenate(picks))]
        cover = chosen.images.pixels() / 255
        ground, dye = (rng.uniform(*span, (total, 1, 1, 3)) for span in ((0, 110), (110, 255)))
        splits[split] = ground + cover * (dye - ground), chosen.labels
    return splits


def draw(make, weights, rng):
    splits = {}
    for split, count in SIZES.items():
        labels = rng.choice(len(weights), count, p=np.divide(weights, sum(weights)))
        splits[split] = [make(label, split) for label in labels], labels
    return splits


MAKERS = {
    "fashion-subset": subset("fashion-mnist"),
    "mnist-subset": subset("mnist"),
    "cifar-subset": subset("cifar10.npz"),
    "fashion-6000": with_test_set("fashion-mnist"),
    "cifar-6000": with_test_set("cifar10.npz"),
    "letters-subset": letters_subset,
    "photos": photos,
    "letters": letters,
    "shoes": shoes,
}
