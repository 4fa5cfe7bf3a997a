import gzip
import hashlib
import pickle
import shutil
import struct
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from medmnist import INFO
from scipy.io import savemat
from torchvision.datasets import CIFAR10, CIFAR100, MNIST, SVHN, FashionMNIST

from twopfl_flwr.config.compose import compose
from twopfl_flwr.data import npz as npz_reader
from twopfl_flwr.data.sources import forget_data, server_data
from twopfl_flwr.errors import TwopflError

PIXELS = np.random.default_rng(0).integers(256, size=(124, 28, 28), dtype=np.uint8)
COLOUR = np.random.default_rng(0).integers(256, size=(100, 32, 32, 3), dtype=np.uint8)


def load(*words):
    settings = compose(words)
    forget_data()
    return server_data(settings.dataset, settings.search)


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


def write_idx(folder, prefixes, labels):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix in prefixes:
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(
            idx(PIXELS if "train" in prefix else ~PIXELS)
        )
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(idx(labels))


@pytest.fixture
def server(tmp_path):
    """Serves a folder on loopback, and notes what was fetched."""
    folder, fetched = tmp_path / "served", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            if self.command == "GET":
                fetched.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{http.server_port}/", fetched
        http.shutdown()


def test_digits_are_split_without_overlap():
    digits = load("search=true")
    images = [part.images.pixels() for part in (digits.train, digits.val, digits.test)]
    assert sum(map(len, images)) == len(np.unique(np.concatenate(images), axis=0)) == 1797
    assert np.array_equal(images[2], load().test.images.pixels())
    assert load().val is None


@pytest.mark.parametrize(
    ("split", "classes", "first"),
    [
        ("byclass", 62, 0),
        ("bymerge", 47, 0),
        ("balanced", 47, 0),
        ("letters", 26, 1),
        ("digits", 10, 0),
        ("mnist", 10, 0),
    ],
)
def test_emnist_is_upright_and_numbered_from_zero(tmp_path, split, classes, first):
    labels = np.arange(len(PIXELS)) % classes
    write_idx(
        tmp_path / "EMNIST/raw", [f"emnist-{split}-train", f"emnist-{split}-test"], labels + first
    )
    dataset = load("dataset=emnist", f"dataset.name={split}", f"dataset.root='{tmp_path}'")
    assert np.array_equal(dataset.train.images.pixels()[..., 0], PIXELS.swapaxes(1, 2))
    assert np.array_equal(dataset.test.labels, labels)
    assert (len(dataset.classes), dataset.classes[0]) == (classes, "a" if first else "0")


def test_a_job_downloads_once(tmp_path, server, monkeypatch, run):
    folder, url, fetched = server
    resources = []
    for name, _ in MNIST.resources:
        pixels = PIXELS if "train" in name else ~PIXELS
        content = gzip.compress(idx(pixels if "images" in name else np.arange(len(PIXELS)) % 10))
        (folder / name).write_bytes(content)
        resources.append((name, hashlib.md5(content).hexdigest()))
    monkeypatch.setattr(MNIST, "mirrors", [url])
    monkeypatch.setattr(MNIST, "resources", resources)
    run("dataset=mnist", f"dataset.root='{tmp_path}/new/root'", "rounds=[1,0,0]")
    # torchvision opens an address once to follow redirects, and once to download it.
    assert sorted(fetched) == sorted(f"/{name}" for name, _ in 2 * resources)


def test_unpacked_files_are_read_as_torchvision_reads_them(tmp_path, monkeypatch):
    write_idx(tmp_path / "FashionMNIST/raw", ["train", "t10k"], np.arange(len(PIXELS)) % 10)
    expected = FashionMNIST(tmp_path)
    monkeypatch.delattr("torchvision.datasets.FashionMNIST")
    found = load("dataset=fashion-mnist", f"dataset.root='{tmp_path}'")
    assert list(found.classes) == expected.classes
    assert np.array_equal(found.train.images.pixels()[..., 0], expected.data.numpy())
    assert np.array_equal(found.train.labels, expected.targets.numpy())


def test_the_default_data_needs_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TWOPFL_CACHE", str(tmp_path / "file/cache"))
    assert len(load().classes) == 10


def test_a_failed_download_says_which_file_goes_where(tmp_path, server, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [server[1]])
    monkeypatch.setitem(INFO["bloodmnist"], "url_64", f"{server[1]}blood.npz")
    root = f"dataset.root='{tmp_path}'"
    with pytest.raises(TwopflError, match=rf"Put train-images.* in {tmp_path}/MNIST/raw"):
        load("dataset=mnist", root)
    with pytest.raises(TwopflError, match=rf"Put bloodmnist_64.npz from http.* in {tmp_path}"):
        load("dataset=medmnist", "dataset.name=bloodmnist", "dataset.size=64", root)


@pytest.mark.parametrize(
    "content", [b"", b"not an idx file", idx(PIXELS)[:-9], idx(PIXELS[:5])], ids=range(4)
)
def test_a_damaged_idx_file_is_explained(tmp_path, content):
    write_idx(tmp_path / "FashionMNIST/raw", ["train", "t10k"], np.arange(len(PIXELS)) % 10)
    (tmp_path / "FashionMNIST/raw/t10k-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(TwopflError, match=r"FashionMNIST/raw is damaged"):
        load("dataset=fashion-mnist", f"dataset.root='{tmp_path}'")


def test_medmnist_is_downloaded_named_and_checked(tmp_path, server, monkeypatch, npz):
    folder, url, _ = server
    npz(shape=(64, 64, 3), classes=8)
    served = shutil.copy(tmp_path / "data.npz", folder / "blood.npz")
    monkeypatch.setitem(INFO["bloodmnist"], "url_64", f"{url}blood.npz")
    monkeypatch.setitem(INFO["bloodmnist"], "MD5_64", md5(served))
    words = [
        "dataset=medmnist",
        "dataset.name=BloodMNIST",
        "dataset.size=64",
        f"dataset.root='{tmp_path}'",
    ]
    dataset = load(*words)
    assert (dataset.classes[0], dataset.train.images.shape, len(dataset.val)) == (
        "basophil",
        (64, 64, 3),
        12,
    )

    (tmp_path / "bloodmnist_64.npz").write_bytes(b"mine")
    with pytest.raises(TwopflError, match="damaged"):
        load(*words)
    assert (tmp_path / "bloodmnist_64.npz").read_bytes() == b"mine"


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture(params=[CIFAR10, CIFAR100])
def cifar(request, server, monkeypatch):
    """Serves a small archive in the published layout, and has torchvision expect its MD5s."""
    reader, (served, url, _) = request.param, server
    classes, key = (10, "labels") if reader is CIFAR10 else (100, "fine_labels")
    folder, archive = served / reader.base_folder, served / reader.filename
    folder.mkdir()

    def write(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return md5(folder / name)

    for split, pixels in (("train_list", COLOUR), ("test_list", ~COLOUR)):
        names = [name for name, _ in getattr(reader, split)]
        planes = pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1)
        batches = zip(names, np.split(np.arange(len(pixels)), len(names)), strict=True)
        files = [
            (name, write(name, {"data": planes[rows], key: (rows % classes).tolist()}))
            for name, rows in batches
        ]
        monkeypatch.setattr(reader, split, files)
    meta = {reader.meta["key"]: [f"class {number}" for number in range(classes)]}
    monkeypatch.setitem(reader.meta, "md5", write(reader.meta["filename"], meta))
    with tarfile.open(archive, "w:gz") as file:
        file.add(folder, folder.name)
    monkeypatch.setattr(reader, "url", url + archive.name)
    monkeypatch.setattr(reader, "tgz_md5", md5(archive))
    return reader, f"dataset=cifar{classes}", classes


def test_cifar_is_downloaded_once_and_named(tmp_path, server, cifar):
    reader, word, classes = cifar
    words = [word, f"dataset.root='{tmp_path}/new'"]
    dataset = load(*words)
    assert np.array_equal(dataset.train.images.pixels(), COLOUR)
    assert np.array_equal(dataset.test.images.pixels(), ~COLOUR)
    assert np.array_equal(dataset.train.labels, np.arange(100) % classes)
    assert dataset.classes == tuple(f"class {number}" for number in range(classes))
    assert (compose(words).dataset.mirrored, compose(words).dataset.shift) == (True, 0.125)

    server[2].clear()
    (tmp_path / "new" / reader.filename).unlink()
    assert load(*words).fingerprint == dataset.fingerprint
    assert not server[2]


def test_cifar_can_be_put_in_place_by_hand(tmp_path, server, cifar):
    reader, word, classes = cifar
    words, archive = [word, f"dataset.root='{tmp_path}'"], tmp_path / reader.filename
    kept = (server[0] / archive.name).rename(tmp_path / "kept")
    with pytest.raises(TwopflError, match=rf"Put {archive.name} from http.* in {tmp_path}\."):
        load(*words)
    archive.write_bytes(b"mine")
    with pytest.raises(TwopflError, match="is damaged"):
        load(*words)
    assert archive.read_bytes() == b"mine"
    kept.replace(archive)
    assert len(load(*words).classes) == classes


def test_an_altered_cifar_file_is_never_unpickled(tmp_path, server, cifar):
    class MakesAFile:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    reader, word, _ = cifar
    for path in (server[0] / reader.base_folder).iterdir():
        original = path.read_bytes()
        path.write_bytes(pickle.dumps(MakesAFile()))
        with pytest.raises(TwopflError, match="not the published one"):
            load(word, f"dataset.root='{server[0]}'")
        path.write_bytes(original)
    assert not (tmp_path / "unpickled").exists()


def test_svhn_is_fetched_and_its_label_ten_is_the_digit_zero(tmp_path, server, monkeypatch, run):
    served, url, _ = server
    digits = np.arange(100) % 10
    for split, pixels in (("train", COLOUR), ("test", ~COLOUR)):
        path = served / SVHN.split_list[split][1]
        savemat(path, {"X": np.moveaxis(pixels, 0, -1), "y": np.where(digits, digits, 10)[:, None]})
        monkeypatch.setitem(SVHN.split_list, split, [url + path.name, path.name, md5(path)])
    words = ["dataset=svhn", f"dataset.root='{tmp_path}'"]
    path.rename(tmp_path / "kept")
    with pytest.raises(TwopflError, match=rf"Put test_32x32.mat from http.* in {tmp_path}\."):
        load(*words)

    (tmp_path / "kept").rename(tmp_path / path.name)
    dataset = load(*words)
    assert np.array_equal(dataset.train.images.pixels(), COLOUR)
    assert [dataset.classes[label] for label in dataset.test.labels] == list(map(str, digits))
    assert (compose(words).dataset.mirrored, compose(words).dataset.shift) == (False, 0.125)
    assert len(run(*words, "protocol=all-partial", "rounds=[1,1,0]").rounds) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dataset=medmnist dataset.name=chestmnist", "is multi-label"),
        ("dataset=medmnist dataset.name=organmnist3d", "is 3D"),
        ("dataset=medmnist dataset.name=mednist", "is unknown"),
        ("dataset=medmnist dataset.size=32", "28, 64, 128 or 224"),
        ("dataset=emnist dataset.name=words", "byclass"),
        ("dataset=files dataset.root=/no/such.npz", "no file /no/such.npz"),
    ],
)
def test_an_unusable_data_set_is_explained(words, message):
    with pytest.raises(TwopflError, match=message):
        load(*words.split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_labels": None}, "test_labels is missing"),
        ({"val_labels": None}, "val_labels is missing"),
        ({"train_labels": np.arange(7)}, "120 images but 7 labels"),
        ({"train_labels": np.zeros((120, 14), int)}, "multi-label"),
        ({"train_labels": np.full(120, 0.5)}, "whole numbers"),
        ({"train_labels": np.full(120, np.nan)}, "whole numbers"),
        ({"train_labels": np.array([{}] * 120)}, "plain numeric arrays"),
        ({"train_images": np.zeros((120, 8, 8, 8), "u1")}, "3D volumes"),
        ({"train_images": np.zeros((120, 8, 8))}, "save it as uint8"),
        ({"test_images": np.zeros((30, 9, 9), "u1")}, "shapes differ"),
        ({"classes": 1}, "1 distinct labels"),
    ],
)
def test_a_bad_npz_is_explained(npz, changes, message):
    with pytest.raises(TwopflError, match=message):
        load(*npz(**changes))


@pytest.mark.parametrize("keep", [0, 100, -30])
def test_a_truncated_npz_is_explained(npz, tmp_path, keep):
    words, path = npz(), tmp_path / "data.npz"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(TwopflError, match="Cannot read"):
        load(*words)


def test_an_oversized_npz_is_refused(npz, monkeypatch):
    monkeypatch.setattr(npz_reader, "MAX_GIB", 1e-6)
    with pytest.raises(TwopflError, match="over the limit"):
        load(*npz())


def test_labels_may_be_flat_floats_that_skip_numbers(npz):
    train, test = np.resize([1.0, 5.0], 120), np.resize([5, 1], 30)
    dataset = load(*npz(train_labels=train, test_labels=test, val_labels=None, val_images=None))
    assert (dataset.classes, dataset.val) == (("1", "5"), None)
    assert dataset.train.labels[:2].tolist() == dataset.test.labels[1:3].tolist() == [0, 1]


def test_a_large_array_is_unpacked_once_and_mapped(npz, tmp_path, monkeypatch):
    npz()
    path, copy, copies = tmp_path / "data.npz", npz_reader.shutil.copyfileobj, []
    expected = npz_reader.read_npz(path).train.images.pixels()
    monkeypatch.setattr(npz_reader, "_MAPPED_FROM", 5000)
    monkeypatch.setattr("shutil.copyfileobj", lambda *files: copies.append(copy(*files)))
    for _ in range(2):
        images = npz_reader.read_npz(path).train.images
        assert np.array_equal(images.pixels(), expected)
        assert isinstance(images._pixels.base.base, np.memmap)
    assert len(copies) == 1
    npz(train_images=255 - expected)
    assert np.array_equal(npz_reader.read_npz(path).train.images.pixels(), 255 - expected)
