"""A score rests on images that the model has not seen, and says what it is."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import BRIEF
from tests.folders import CLASSES, class_folders, picture, save, three_sites
from tests.test_decoding import dicom
from tests.test_folders import read, sites
from twopfl_flwr import statistics
from twopfl_flwr.api import Model
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data import holdout, repeats
from twopfl_flwr.data.images import Dataset, Images, Labelled, split_every
from twopfl_flwr.data.sources import forget_data
from twopfl_flwr.engine.sweep import run_once
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.evaluation import scoring
from twopfl_flwr.report.write import write_report


def test_held_out_images_follow_their_content(tmp_path):
    def held_out():
        data = read(tmp_path)
        return set(holdout.evaluation_split(data, 0.2)[0].keys), set(
            split_every(5, data.train)[1].keys
        )

    class_folders(tmp_path, 22)
    before = held_out()
    assert [len(keys) for keys in before] == [13, 12]
    data = read(tmp_path).train
    files = zip(data.images.names(), data.keys, strict=True)
    for file in [name for name, key in files if key not in before[0] | before[1]][::20]:
        (tmp_path / file).unlink()
    for path in tmp_path.glob("*/*.png"):
        path.rename(path.with_stem(f"x{path.stem[::-1]}"))
    after = held_out()
    assert after[1] == before[1]
    assert len(after[0] & before[0]) >= 12


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 60), st.integers(0, 30)), min_size=30))
def test_no_copy_or_patient_is_on_both_sides_of_a_split(rows):
    labels, pixels, patients = np.array(rows).T
    images = Images.of(pixels.astype(np.uint8).reshape(-1, 1, 1))
    whole = Labelled(images, labels, keys=images.digests(), links=np.c_[0 * labels, patients])
    data = repeats.prepared(Dataset(("a", "b"), whole[5:], None, whole[:5]), False)
    assert len(data.test or ()) + data.repeats == 5
    data = repeats.with_validation(data)
    held_out = holdout.held_out(data.train, 0.3)[0]
    trained = data.train[np.setdiff1d(np.arange(len(data.train)), held_out)]
    for part in filter(None, [data.test, data.val, data.train[held_out]]):
        assert not set(part.links.ravel()) & set(trained.links.ravel()) - {0}


def test_a_patient_is_known_by_a_sheet_or_by_dicom(tmp_path):
    for seed, file in enumerate(["train/a/1", "train/a/2", "train/b/3", "test/a/4", "test/b/5"]):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        dicom(tmp_path / file, picture("mid", seed), bits=8, PatientID="77879"[seed])
    data = read(tmp_path)
    assert (data.train.groups.tolist(), data.test.images.names()) == ([0, 0, 2], ["test/b/5"])
    (tmp_path / "twopfl.toml").write_text("dicom_patient_id = false\nlabel_column = ''")
    (tmp_path / "who.csv").write_text("file,subject_id\n2,Roe\n3,ROE\n5,roe")
    data = read(tmp_path)
    assert (data.train.groups.tolist(), data.test.images.names()) == ([0, 1, 1], ["test/a/4"])


def test_repeats_are_left_out_of_the_score_and_counted(run, tmp_path, capsys):
    data = class_folders(tmp_path / "data/train", 10).parent
    class_folders(data / "test", 6, seed=8)
    job = run("dataset=files", f"dataset.root={data}", "protocol.clients=2")
    assert (np.sum(job.result.confusion), job.result.repeats) == (12, 6)
    caveat = "The scores leave out 6 images that repeat"
    assert caveat in capsys.readouterr().out
    assert caveat in write_report(job.folder).answer


def test_copies_at_another_site_score_nothing(run, tmp_path):
    data = three_sites(tmp_path / "data")
    north = sites(data).members["north"]
    shutil.copy(
        data / "north" / holdout.evaluation_split(north, 0.1)[0].images.names()[0],
        data / "east/x.png",
    )
    class_folders(data / "south/test", 3, seed=19)
    result = run("dataset=sites", f"dataset.root={data}").result
    assert ([site.scored_on for site in result.sites], result.repeats) == ([0, 5, 6], 4)
    class_folders(data / "test", 3, seed=18)
    assert len(sites(data).server.test) == 3


@pytest.mark.parametrize(("prefix", "repeats"), [("MRN88", 3), ("P", 0)])
def test_a_patient_is_the_same_at_another_site_unless_numbered_from_1(tmp_path, prefix, repeats):
    for seed, site in enumerate(["a/train", "a/test", "b/train"]):
        class_folders(tmp_path / site, 1, seed=seed)
        patient = f"{prefix}00{min(seed, 1)}"
        rows = "".join(f"{name}/0.png,{name},{patient}\n" for name in CLASSES)
        (tmp_path / site / "labels.csv").write_text(f"file,label,patient\n{rows}")
    assert sites(tmp_path).members["a"].repeats == repeats


@pytest.mark.parametrize("change", ["pixels", "label", "test set", "site"])
def test_any_change_of_data_is_noticed_by_a_resume_and_a_sweep(run, tmp_path, change):
    data = three_sites(tmp_path / "data")
    class_folders(data / "test", 2, seed=900)
    words = ["dataset=sites", f"dataset.root={data}", "rounds=[1,0,0]"]
    forget_data()
    folder = run_once(tmp_path, "job", compose([*BRIEF, *words]))
    forget_data()
    assert run_once(tmp_path, "job", compose([*BRIEF, *words])) == folder
    if change == "label":
        sheet = data / "south/labels.csv"
        swapped = sheet.read_text().replace(" 0.png", " X").replace(" 1.png", " 0.png")
        sheet.write_text(swapped.replace(" X", " 1.png"))
    elif change == "site":
        (data / "east").rename(data / "west")
    else:
        save(data / ("north" if change == "pixels" else "test") / "mid/0.png", picture("mid", 555))
    forget_data()
    with pytest.raises(TwopflError, match="has changed since the run began"):
        run_once(tmp_path, "job", compose([*BRIEF, *words]))
    (folder / "result.json").unlink()
    with pytest.raises(TwopflError, match="has changed since the run began"):
        run(*words, f"out={folder}", "resume=true")


def test_a_collapsed_run_fails_and_leaves_no_model(run, tmp_path):
    words = ["recipe.learning_rate=10", "protocol.clients=3", "rounds=[3,3,1]"]
    with pytest.raises(TwopflError, match=r"collapsed.*Lower recipe\.learning_rate"):
        run(*words, "recipe.min_steps=10", "recipe.max_steps=10", f"out={tmp_path}/run")
    assert not (tmp_path / "run/result.json").exists()
    with pytest.raises(TwopflError, match="There is no model"):
        Model.load(tmp_path / "run")


def test_chance_is_judged_by_class():
    assert scoring.is_at_chance(np.array([[0, 990], [10, 0]]))
    assert not scoring.is_at_chance(np.array([[0, 990], [7, 3]]))
    assert not scoring.is_at_chance(np.array([[0, 0], [0, 5]]))


def details(probabilities, labels):
    patients = np.arange(len(labels))
    return scoring.Scored(probabilities, probabilities.argmax(1), labels, patients).details()


def test_small_sites_do_not_inflate_the_calibration_error():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.4] * 4, 1000)
    labels = (probabilities.cumsum(1) < rng.random((1000, 1))).sum(1)
    parts = zip(np.split(probabilities, 100), np.split(labels, 100), strict=True)
    by_site = statistics.zeros(scoring.declare_details(4, 10))
    for one in parts:
        statistics.add(by_site, {k: np.rint(v) for k, v in details(*one).items()})
    errors = [
        scoring.scores(totals, "abcd").calibration_error
        for totals in (by_site, details(probabilities, labels))
    ]
    assert errors[0] == pytest.approx(errors[1], abs=5e-4)


def test_a_reply_grows_with_a_clients_images_and_not_with_every_pair_of_classes():
    record = statistics.pack(details(np.eye(1000)[:20], np.arange(20)))
    assert sum(map(len, record.values())) < 40 * 1000
