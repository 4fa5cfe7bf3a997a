"""A folder is read rightly, or stops with the lines that make it so."""

import json
import re
import shutil

import numpy as np
import pydicom
import pytest
from PIL import Image

from tests.folders import class_folders, loose, picture, save, three_sites
from tests.test_decoding import dicom
from twopfl_flwr.data.check import Check
from twopfl_flwr.errors import TwopflError

AB = ("a", "b")


def write(root, files, **sheets):
    for seed, file in enumerate(files):
        pixels = picture("mid", seed)
        if file.endswith(".dcm"):
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            dicom(root / file, pixels, bits=8, PatientID=re.search(r"id\d", file)[0])
        else:
            save(root / file, pixels)
    for name, lines in sheets.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("\n".join(lines))
    return root


def check(root, as_sites=False):
    return json.loads(Check(root, None, None, as_sites).as_json())


def each(*patterns):
    return [p.format(c=c, n=n) for p in patterns for c in AB for n in range(3)]


def rows(pattern):
    return [
        pattern.format(c=c, n=n, a=int(c == "a"), b=int(c == "b")) for c in AB for n in range(3)
    ]


# The files, the sheets, the settings that it asks for, and then its unlabelled images.
LAYOUTS = {
    "no_label": (each("{c}/{n}.png", "no_label/{c}{n}.png"), {}, [], 6),
    "prefixed splits": (each("seg_train/seg_train/{c}/{n}.png", "seg_test/{c}/{n}.png"), {}, [], 0),
    "beside splits": (each("train/{c}/{n}.png", "pred/{c}{n}.png"), {}, ["unlabelled"], 6),
    "flat test": (each("{c}/{n}.png", "test/{c}{n}.png"), {}, ["unlabelled"], 0),
    "batches": (each("batch {n}/{c}/1.png"), {}, ["class_folder"], 0),
    "a batch too": (each("{c}/{n}.png", "batch_1/{c}{n}.png"), {}, ["unlabelled"], 6),
    "patients": (each("{c}/patient-{n}/1.png"), {}, ["class_folder", "patient_folder"], 0),
    "DICOM patients": (each("{c}/id{n}/study/{c}.dcm"), {}, [], 0),
    "wrapped": (each("download/{c}/{n}.png"), {}, ["class_folder"], 0),
    "mask folders": (each("{c}/images/{n}.png", "{c}/masks/{n}.png"), {}, ["ignore"], 0),
    "mask files": (each("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask_1.png"), {}, ["ignore"], 0),
    "masks at the top": (each("{c}/{c}{n}.png", "masks/{c}{n}.png"), {}, ["ignore"], 0),
    "masks beside": (each("{c}/img_{n}.png", "{c}/mask_{n}.png"), {}, ["ignore"], 0),
    "numbered splits": (each("train2017/{c}/{n}.png", "val2017/{c}/{n}.png"), {}, [], 0),
    "split and class": (each("train_{c}/{n}.png", "test_{c}/{n}.png"), {}, [], 0),
    "odd split": (each("train/{c}/{n}.png", "eval/{c}/{n}.png"), {}, ["class_folder", "test"], 0),
    "a sheet a split": (
        each("images/{c}{n}.png", "images/{c}{n}t.png"),
        {
            "trainLabels.csv": ["id,label", *rows("{c}{n},{c}")],
            "test.csv": ["id,label", *rows("{c}{n}t,{c}")],
        },
        [],
        0,
    ),
    "splits under another name": (
        each("images/{c}{n}.png", "images/{c}{n}t.png"),
        {"all.csv": ["id,label,data set", *rows("{c}{n},{c},train"), *rows("{c}{n}t,{c},Test")]},
        [],
        0,
    ),
    "paths from elsewhere": (
        each("{n}x/{c}.png"),
        {"all.csv": ["path,diagnosis", *rows("/input/scans/{n}x/{c}.dcm,{c}")]},
        ["label_column"],
        0,
    ),
    "no label among the columns": (
        each("{c}/{c}{n}.png"),
        {"meta.csv": ["file,patient_id,sex,age", *rows("{c}{n}.png,{n},{a},4{n}")]},
        ["label_column"],
        0,
    ),
    "names": (
        each("IMAGES/{c}_{n}.png"),
        {"README.txt": ["Nothing"]},
        ["class_pattern"],
        0,
    ),
    "other column": (
        each("part_{n}/{c}{n}.png"),
        {"meta.csv": ["lesion_id,image_id,age,dx", *rows("{n}{c},{c}{n},4{n},{c}")]},
        ["label_column"],
        0,
    ),
    "one-hot": (
        each("train/{c}{n}.png"),
        {"train/_classes.csv": ["filename, a, b", *rows("{c}{n}.png, {a}, {b}")]},
        ["label_column"],
        0,
    ),
    "only patients": (
        each("{c}/{c}{n}.png"),
        {"who.csv": ["image,Subject ID", *rows("{c}{n},{n}")]},
        ["label_column"],
        0,
    ),
    "same names in two splits": (
        each("train/{c}{n}.png", "test/{c}{n}.png"),
        {"train.csv": ["id,label", *rows("{c}{n},{c}")], "test.csv": ["id", *rows("{c}{n}")]},
        ["ignore"],
        0,
    ),
    "a sheet in its own folder": (
        each("scans/{c}{n}.png"),
        {"meta/labels.csv": ["file,label", *rows("{c}{n}.png,{c}")]},
        [],
        0,
    ),
    "a list in a text file": (
        each("{c}/{n}.png"),
        {"all.txt": rows("{c}/{n}.png {a}")},
        ["ignore"],
        0,
    ),
    "class numbers": (
        [f"{c}/{n + 3 * (c == 'b')}.png" for c in AB for n in range(3)],
        {"classes.csv": ["id,label", "0,a", "1,b"]},
        ["ignore"],
        0,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_needs_no_more_than_the_lines_offered(tmp_path, name):
    files, sheets, asked, unlabelled = LAYOUTS[name]
    found = check(write(tmp_path, files, **sheets))
    lines = re.findall(r"(?m)^    (\w+ = .*)$", "\n".join(found["problems"] + found["notes"]))
    assert [line.split()[0] for line in lines] == asked
    assert bool(found["problems"]) == (bool(asked) and name != "names")
    (tmp_path / "twopfl.toml").write_text("\n".join(lines))
    found = check(tmp_path)
    assert (found["classes"], found["unlabelled"], found["problems"]) == (
        {"a": 3, "b": 3},
        unlabelled,
        [],
    )


@pytest.mark.parametrize(
    "classes",
    [
        ("class_0", "class_1"),
        ("0", "1"),
        ("T1", "T2"),
        ("pT1", "pT2"),
        ("mask", "no_mask"),
        ("bullet_train", "test_tube"),
    ],
)
def test_names_that_only_resemble_others_are_classes(tmp_path, classes):
    found = check(write(tmp_path, [f"{name}/{n}.png" for name in classes for n in range(2)]))
    assert (found["classes"], found["problems"]) == (dict.fromkeys(classes, 2), [])


def test_a_copy_of_the_tree_is_left_out(tmp_path):
    class_folders(tmp_path / "train", 2)
    shutil.copytree(tmp_path / "train", tmp_path / "xrays/train")
    assert check(tmp_path)["problems"][0].endswith('    ignore = ["/xrays"]')
    (tmp_path / "twopfl.toml").write_text("ignore = '!/xrays'")
    assert check(tmp_path)["classes"] == {"dark": 4, "light": 4, "mid": 4}


def test_an_empty_sheet_governs_its_folder(tmp_path):
    found = check(write(tmp_path, each("scans/{c}{n}.png"), **{"labels.csv": ["file,label"]}))
    assert (found["classes"], found["unlabelled"], found["problems"]) == ({}, 6, [])


def test_a_name_that_fits_two_images_is_refused(tmp_path):
    write(tmp_path, ["x/1.png", "y/1.png"], **{"labels.csv": ["file,label", "1,a"]})
    assert "1 could be any of x/1.png, y/1.png" in check(tmp_path)["problems"][0]


def test_a_sheet_of_patients_is_not_ignored(tmp_path):
    write(
        tmp_path, each("TCGA-{c}/{n}.png"), **{"dx.csv": ["patient_id,dx", "TCGA-a,1", "TCGA-b,2"]}
    )
    assert "dx.csv has a row for each patient's folder" in check(tmp_path)["problems"][0]


def test_a_dicom_report_is_left_out(tmp_path):
    file = pydicom.dcmread(write(tmp_path, ["a/id1.dcm"]) / "a/id1.dcm")
    del file.PixelData, file.Rows
    file.SOPClassUID = "1.2.840.10008.5.1.4.1.1.88.11"
    file.save_as(tmp_path / "a/SR0001")
    found = check(tmp_path)
    assert (found["classes"], found["problems"]) == ({"a": 1}, [])
    assert "without an image, so left out: a/SR0001" in found["notes"][0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ingore = 'x'", "Did you mean ignore?"),
        ("class_pattern = 'x'", "one pair of brackets"),
        ("class_pattern = '('", "class_pattern is not valid"),
        ("class_pattern = '(zebra)'", "gives no image a class"),
        ("patient_folder = 7", "gives no image a patient"),
        ("patient_column = 'who'", "No sheet has the column 'who'"),
        ("range = [9, 1]", "the lower first"),
        ("ignore: x", "cannot be read"),
    ],
)
def test_a_slip_in_the_file_is_named(tmp_path, line, message):
    (class_folders(tmp_path, 1) / "twopfl.toml").write_text(line)
    assert message in check(tmp_path)["problems"][0]


def test_a_list_takes_only_the_classes_of_its_run(tmp_path, run):
    data = three_sites(tmp_path / "data")
    run("dataset=sites", f"dataset.root={data}")
    answers = "file,label,suggestion\npatient 0.png,{},\npatient 1.png,LIGHT,dark"
    (data / "east/label-next.csv").write_text(answers.format("mid"))
    assert check(data / "east")["classes"] == {"LIGHT": 1, "mid": 1}
    (data / "east/label-next.csv").write_text(answers.format("mdi"))
    message = "label-next.csv row 2: 'mdi' is not one of the classes"
    assert check(data / "east")["problems"][0].startswith(message)
    with pytest.raises(TwopflError, match=message):
        run("dataset=sites", f"dataset.root={data}")


def spoil(data, fault):
    if fault == "no images":
        (data / "west").mkdir()
    elif fault == "no training images":
        class_folders(data / "west/test", 1, seed=900)
    elif fault == "nothing to score":
        shutil.rmtree(data / "south")
        for path in data.glob("north/*/[1-9]*"):
            path.unlink()
    elif fault == "other classes":
        loose(data / "west/cats", 2, seed=900)
    elif fault == "only repeats":
        shutil.copytree(data / "north", data / "test")
    elif fault == "broken":
        (data / "east/1.png").touch()


@pytest.mark.parametrize(
    "fault",
    [
        "no images",
        "no training images",
        "nothing to score",
        "other classes",
        "only repeats",
        "broken",
    ],
)
def test_check_and_run_refuse_a_federation_alike(tmp_path, run, fault):
    spoil(data := three_sites(tmp_path / "data"), fault)
    problem = check(data, as_sites=None)["problems"][0]
    with pytest.raises(TwopflError, match=re.escape(problem.partition(": ")[2][:40] or problem)):
        run("dataset=sites", f"dataset.root={data}")


def test_check_reads_each_site_and_previews_what_a_model_sees(tmp_path, twopfl):
    class_folders(three_sites(tmp_path / "data") / "north", 60)
    checked = twopfl("check", "data", "--json", "found.json", "--preview", "seen", "--size", "8")
    assert checked.returncode == 0
    assert "south: Type II: 24 of 60" in checked.stdout
    found = json.loads((tmp_path / "found.json").read_text())
    assert (found["classes"], found["unlabelled"]) == (dict.fromkeys(found["classes"], 68), 81)
    assert found["sites"]["east"]["unlabelled"] == 45
    previews = list((tmp_path / "seen").rglob("*.png"))
    assert len(previews) == 200
    for path in previews:
        original = tmp_path / "data" / path.relative_to(tmp_path / "seen").with_suffix("")
        assert np.array_equal(Image.open(path), Image.open(original))
    assert "would pass for data" in twopfl("check", "data", "--preview", "data/seen").stderr


def test_check_lists_every_problem(tmp_path, twopfl):
    data = class_folders(tmp_path / "data/train", 2).parent
    shutil.copytree(data / "train/mid", class_folders(data / "test", 1, ["dark"], 9) / "mid")
    (data / "train/dark/cut.png").write_bytes((data / "train/dark/0.png").read_bytes()[:60])
    (data / "train/dark/empty.jpg").touch()
    checked = twopfl("check", data, "--classes", "dark", "mid")
    for text in (
        "Type I: 6 of 6",
        "8×8 (9)",
        "2 validation or test images repeat",
        "cut.png cannot be read",
        "empty.jpg cannot be read",
        "lacks: 'light'",
    ):
        assert text in checked.stdout
    assert (checked.returncode, checked.stderr) == (1, "Error: 3 problems would stop a run.\n")
