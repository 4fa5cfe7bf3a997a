"""Folders and label sheets as people really have them."""

import io
import json
import os
import unicodedata

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.folders import CLASSES, class_folders, loose, picture, save, three_sites
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data import batch, catalogue, holdout, sheets
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.check import Check
from twopfl_flwr.data.findings import Findings
from twopfl_flwr.data.images import Dataset, Images, Labelled, split_every
from twopfl_flwr.data.local import Site
from twopfl_flwr.data.partition import deal_alike, partition_groups
from twopfl_flwr.data.sites import read_site, read_sites
from twopfl_flwr.data.sources import forget_data, server_data
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.names import distinct

FILES = {"scans/a 1.png": "Cat", "scans/é.PNG": "NA", "scans/c.png": "1", "d.png": "None"}
CLEAN = "file,label\n" + "".join(f"{file},{label}\n" for file, label in FILES.items())


def read(root):
    return read_site(root, compose(["dataset=sites"]).dataset, Findings())


def labels(root):
    dataset = read(root)
    names = [*dataset.classes, None]
    return {
        (split, file) if split != "train" else file: names[label]
        for split, part in dataset.splits.items()
        for file, label in zip(part.images.names(), part.labels, strict=True)
    }


@pytest.fixture
def root(tmp_path):
    for seed, file in enumerate([*FILES, "dog/unlisted.png"]):
        save(tmp_path / file, picture("mid", seed), format="PNG")
    return tmp_path


def workbook(rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes"])
    tab = book.create_sheet()
    for row in rows:
        tab.append(row)
    book.save(file)
    return file.getvalue()


SHEETS = {
    "clean.csv": CLEAN.encode(),
    "semicolons.csv": CLEAN.replace(",", ";").encode(),
    "tabs.tsv": CLEAN.replace(",", "\t").encode("utf-16"),
    "mark.CSV": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.replace("\n", "\r\n").replace("/", "\\").encode("cp1252"),
    "title.csv": ("Labels, by file; draft\n\n" + CLEAN.replace(",", ";")).encode(),
    "empty rows.csv": CLEAN.replace("\n", "\n,\n\n").encode(),
    "spaces.csv": CLEAN.replace(",", " ,  ").replace("\n", " \n").encode(),
    "case.csv": CLEAN.replace("file,label", "File,LABEL").replace("scans", "SCANS").encode(),
    "decimal.csv": CLEAN.replace(",1", ",1.0").encode(),
    "mac.csv": unicodedata.normalize("NFD", CLEAN).replace("\n", "\r").encode(),
    "comma in a name.csv": CLEAN.replace(",", ";").replace("label", "label;Age, years").encode(),
    "repeats.csv": (CLEAN + "./d.png,none\nd.png,\ndog/unlisted.png,\n").encode(),
    "no extensions.csv": CLEAN.replace(".png", "").replace(".PNG", "").encode(),
    "no folders.csv": CLEAN.replace("scans/", "").encode(),
    "more folders.csv": CLEAN.replace("scans/", "export/v1/scans/").encode(),
    "other header.csv": CLEAN.replace("file,", "Image Index,").replace(",", ";").encode(),
    "metadata.jsonl": "".join(
        json.dumps({"file_name": file, "label": label}) + "\n" for file, label in FILES.items()
    ).encode(),
    "book.xlsx": workbook(
        [["Title"], [], ["Label", "file"], *[[1.0 if b == "1" else b, a] for a, b in FILES.items()]]
    ),
}


@pytest.mark.parametrize("name", SHEETS)
def test_every_way_of_saving_a_sheet_reads_alike(root, name):
    (root / name).write_bytes(SHEETS[name])
    assert labels(root) == FILES | {"dog/unlisted.png": None}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("d.png,cat", "row 6: d.png is 'cat' here, but 'None' in labels.csv row 5"),
        ("gone.png,cat", "row 6: there is no image gone.png"),
        ("../up.png,cat", "row 6: ../up.png is outside the folder"),
        ("C:\\up.png,cat", "row 6: .* is outside the folder"),
        ("/etc/x.png,cat", "row 6: .* is outside the folder"),
        ("dog/unlisted.png,#N/A", "row 6: it holds the error #N/A"),
        ('d.png,"None\nd.png,None', "row 6 has a stray quote"),
        (",cat", "row 6: it has a label but no file"),
        ("dog/unlisted.png,-1", "row 6: -1 may be a class or no label"),
        ("a,b.png,cat", "row 6 has more cells"),
        ("dog/unlisted.png,Cat|Dog", "row 6: 'Cat|Dog' is several labels"),
        ("dog/unlisted.png,Cat;NA", "row 6: 'Cat;NA' is several labels"),
    ],
)
def test_an_ambiguous_row_is_named(root, rows, message):
    (root / "labels.csv").write_text(CLEAN + rows)
    with pytest.raises(TwopflError, match=message):
        labels(root)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("guesses.csv", b"file,label,confidence\nd.png,cat,0.9", "looks like a model's guesses"),
        ("labels.csv", b"filename,label\nd.png,cat", "none called file"),
        ("sample_submission.csv", b"id,label\npatient 0,0", "looks like a model's guesses"),
        ("labels.csv", "file;label\npatient 0.png;норма".encode("cp1251"), "unknown encoding"),
        ("labels.csv", b"file   label\nd.png   cat", "spaces as its separator"),
        ("labels.csv", b"patient 0.png,cat\npatient 1.png,dog", "has no header row"),
        ("labels.ods", b"", "Save it as .xlsx"),
        ("labels.xlsx", b"not a workbook", "labels.xlsx cannot be read"),
        ("labels.csv", b"name,kind\nd.png,cat", "No header row"),
    ],
)
def test_an_unusable_sheet_is_named(tmp_path, name, content, message):
    loose(tmp_path, 3)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TwopflError, match=message):
        labels(tmp_path)


@pytest.mark.parametrize("name", ["扛鳞匠钩扛鳞", "норма", "Teë Nöfä", "78 µm ✅"])
def test_utf_8_is_never_taken_for_another_encoding(root, name):
    rows = [{"file": file, "label": label} for file, label in (FILES | {"d.png": name}).items()]
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    (root / "labels.jsonl").write_text("\r".join(lines), "utf-8")
    assert labels(root)["d.png"] == name


def test_an_oversized_workbook_is_refused(root, monkeypatch):
    (root / "book.xlsx").write_bytes(SHEETS["book.xlsx"])
    monkeypatch.setattr(sheets, "MAX_MIB", 0.001)
    with pytest.raises(TwopflError, match="over the limit"):
        labels(root)


def test_folder_names_give_splits_and_classes_and_litter_is_ignored(tmp_path):
    expected = {
        "Train/cat/deep/a.JPG": "cat",
        "Train/cat/b.png": "cat",
        "Train/Unlabeled/c.png": None,
        "Train/d.png": None,
        "unlabelled_images/patient 1/e.png": None,
        "images/cat/h.png": "cat",
        ("test", "cat/test_set/i.png"): "cat",
        ("val", "download/val/cat/j.png"): "cat",
        ("val", "validation/CAT/f.png"): "cat",
        ("test", "test/dög/g.png"): "dög",
    }
    for seed, key in enumerate(expected):
        file = key if isinstance(key, str) else key[1]
        save(tmp_path / file, picture("mid", seed), format="PNG")
    for litter in (
        ".DS_Store",
        "Train/cat/._b.png",
        "Train/Thumbs.db",
        "__MACOSX/x.png",
        "~$l.xlsx",
    ):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_bytes(b"litter")
    (tmp_path / "Train/cat/loop").symlink_to(tmp_path)
    assert labels(tmp_path) == expected
    assert not Catalogue(tmp_path).notes


def test_a_class_called_train_is_not_taken_for_a_split(tmp_path):
    for name in ("bus", "train"):
        save(tmp_path / name / "1.png", picture("mid"))
    with pytest.raises(TwopflError, match="train/ could be a class or a split"):
        labels(tmp_path)


def test_a_filled_in_list_adds_to_class_folders(tmp_path):
    class_folders(tmp_path, 1)
    loose(tmp_path, 2)
    (tmp_path / "label-next.csv").write_text(
        "file,label,suggestion\npatient 0.png,MID,dark\npatient 1.png,,dark"
    )
    found = labels(tmp_path)
    assert (found["dark/0.png"], found["patient 0.png"], found["patient 1.png"]) == (
        "dark",
        "mid",
        None,
    )


def test_a_sheet_leaves_other_splits_alone_and_may_name_splits_itself(tmp_path):
    for seed, file in enumerate(
        ["train/a.png", "train/cat/b.png", "train/c.png", "test/dog/d.png"]
    ):
        save(tmp_path / file, picture("mid", seed))
    (tmp_path / "train.csv").write_text("file,label,split\ntrain/a.png,cat,\ntrain/c.png,cat,Val")
    assert labels(tmp_path) == {
        "train/a.png": "cat",
        "train/cat/b.png": None,
        ("val", "train/c.png"): "cat",
        ("test", "test/dog/d.png"): "dog",
    }
    assert "1 images in class folders are unlabelled" in Catalogue(tmp_path).notes[0]


def test_merged_cells_hold_for_each_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (["file", "label", "Patient"], ["a.png", "cat", "Roe"], ["b.png", "dog"]):
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save(tmp_path / "l.xlsx")
    for seed, file in enumerate(["a.png", "b.png"]):
        save(tmp_path / file, picture("mid", seed))
    assert read(tmp_path).train.groups.tolist() == [0, 0]


def test_labels_from_a_list_change_neither_test_set_nor_held_out_labels(tmp_path):
    truth = loose(class_folders(tmp_path, 10) / "Unlabelled", 9)

    def scored_on():
        forget_data()
        data = server_data(compose(["dataset=files", f"dataset.root={tmp_path}"]).dataset, False)
        site = Site.of("site", data)
        return data.test.images.names(), site.held_out(0.2).images.names(), len(site.labels)

    before = scored_on()
    rows = "".join(f"Unlabelled/{file},{name},\n" for file, name in truth.items())
    (tmp_path / "Copy of list.csv").write_text(f"file,label,suggestion\n{rows}")
    assert scored_on() == (*before[:2], before[2] + 9)


def test_a_file_that_failed_is_tried_again(tmp_path, monkeypatch):
    class_folders(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(batch, "decode_all", lambda paths, *_: ["no plug-in"] * len(paths))
        with pytest.raises(TwopflError, match="no plug-in"):
            labels(tmp_path)
    assert len(labels(tmp_path)) == 3


def test_the_cache_decodes_only_what_changed(tmp_path, monkeypatch):
    decoded, decode_files = [], batch.decode_files
    monkeypatch.setattr(
        batch,
        "decode_files",
        lambda paths, *rest: decoded.append(len(paths)) or decode_files(paths, *rest),
    )

    def pixels():
        return read(tmp_path).train.images.pixels()

    class_folders(tmp_path, 4)
    grey = pixels()
    assert np.array_equal(pixels(), grey)
    path, before = tmp_path / "light/1.png", (tmp_path / "light/1.png").stat()
    save(path, picture("dark", shape=(8, 8, 3)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    colour = pixels()
    assert np.array_equal(colour[5], picture("dark", shape=(8, 8, 3)))
    assert np.array_equal(np.delete(colour, 5, 0), np.delete(grey, 5, 0).repeat(3, 3))
    path.unlink()
    assert np.array_equal(pixels(), np.delete(grey, 5, 0))
    assert decoded == [12, 1, 0]


def test_processes_decode_as_threads_do(tmp_path, monkeypatch):
    paths = [str(path) for path in sorted(class_folders(tmp_path, 9).glob("*/*"))]
    by_threads = [one.pixels for one in batch.decode_files(paths, (5, 5), None)]
    monkeypatch.setattr(batch, "_PROCESSES_FROM", 1)
    assert np.array_equal(
        [one.pixels for one in batch.decode_files(paths, (5, 5), None)], by_threads
    )


def sites(root, *words):
    return read_sites(
        compose(["dataset=sites", f"dataset.root={root}", *words]).dataset, Findings()
    )


def test_a_site_that_lacks_a_class_shifts_no_other(tmp_path):
    class_folders(tmp_path / "a", 1)
    class_folders(tmp_path / "b", 1, classes=["mid"])
    (tmp_path / "b/mid").rename(tmp_path / "b/MID ")
    class_folders(tmp_path / "test", 1, classes=["light", "mid"], seed=5)
    found = sites(tmp_path)
    assert (found.server.classes, list(found.members)) == (CLASSES, ["a", "b"])
    assert found.members["b"].train.labels.tolist() == [2]
    assert found.server.test.labels.tolist() == [1, 2]
    assert sites(tmp_path, "dataset.classes=[Mid, dark,light]").members["b"].train.labels == [0]


def test_folders_of_patients_are_not_taken_for_classes(tmp_path):
    loose(three_sites(tmp_path) / "east/Jane Roe", 2)
    with pytest.raises(TwopflError, match=r"east cannot be used.*\s+It shares no class") as caught:
        sites(tmp_path)
    (tmp_path / "east/twopfl.toml").write_text(str(caught.value).splitlines()[-1])
    assert set(sites(tmp_path).members["east"].train.labels) == {-1}


def test_check_scans_each_site_once(tmp_path, monkeypatch):
    scanned, walk = [], catalogue.walk
    monkeypatch.setattr(catalogue, "walk", lambda root: scanned.append(root.name) or walk(root))
    assert not Check(three_sites(tmp_path), None, None, None).all_problems
    assert sorted(scanned) == ["east", "north", "south"]


@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 25)), min_size=40, max_size=120))
def test_a_group_stays_on_one_side_of_every_split(rows):
    classes, groups = np.array(rows + [(0, 100 + extra) for extra in range(12)]).T
    data = Labelled(Images.of(np.zeros((len(groups), 1, 1), np.uint8)), classes, groups)
    train, test = split_every(5, data)
    assert len(test)
    assert not set(train.groups) & set(test.groups)

    shares = partition_groups(data, compose(["protocol.clients=3"]).protocol, 0)
    hands = [np.concatenate([share.labelled, share.unlabelled]) for share in shares]
    assert sorted(np.concatenate(hands)) == list(range(len(data)))
    assert sum(len(set(groups[hand])) for hand in hands) == len(set(groups))

    site = Site.of("site", Dataset(("a", "b", "c"), data, None, None))
    own = site.data.train.groups
    withheld = np.delete(np.arange(len(own)), site.usable(0.3))
    scored, held_out, _ = holdout.reserve(site.data, 0.3)
    assert set(own[scored]) | set(own[held_out]) == set(own[withheld])
    assert not set(own[scored]) & set(own[held_out])
    assert not set(own[withheld]) & set(np.delete(own, withheld))


def test_test_images_are_dealt_like_the_training_images():
    hands = deal_alike(np.array([0] * 8 + [1] * 4 + [2]), np.array([[3, 0, 0], [1, 5, 0]]))
    assert [hand.tolist() for hand in hands] == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]


def test_given_labels_are_all_used_and_a_fifth_tests(tmp_path, run):
    loose(class_folders(tmp_path / "data", 10), 50)
    words = ["dataset=files", f"dataset.root={tmp_path}/data"]
    assert len(server_data(compose(words).dataset, False).test) == 6
    job = run(*words, "rounds=[1,1,0]")
    assert sum(sum(site.labels_by_class) for site in job.result.sites) == 24
    assert job.result.phases[-1].pseudo_label_accuracy is None
    assert len((job.folder / "suggested-labels.csv").read_text().splitlines()) == 51
    with pytest.raises(TwopflError, match="needs a label for every image"):
        run(*words, "method=ideal")


def test_a_class_is_one_however_it_is_typed():
    typed = ["normal", "normal", "Normal.", "\uff4eormal", "1", "\uff11.", "B+", "B-", "."]
    assert distinct(typed) == ("1", ".", "B+", "B-", "normal")
