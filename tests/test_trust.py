"""Calibration, operating points, warnings, unfamiliar images, and scoring a finished model."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from tests.folders import class_folders, save, striped_sites, three_sites
from tests.test_use import SITES, rows
from twopfl_flwr.api import Model, TwopflError
from twopfl_flwr.config.schema import OperatingPoint
from twopfl_flwr.data import holdout
from twopfl_flwr.data.images import Dataset, Images, Labelled
from twopfl_flwr.evaluation import decision, likeness
from twopfl_flwr.learning import label_next


def noise(count, side=16):
    return np.random.default_rng(0).integers(256, size=(count, side, side), dtype=np.uint8)


def stripes(tmp_path):
    root = striped_sites(tmp_path / "sites", 16, look=lambda values: values, count=90)
    return root, [*SITES, f"dataset.root={root}"]


def two_classes(rng, count, sharpness=1):
    """Logits that are calibrated at a `sharpness` of 1, and their labels."""
    labels = rng.integers(2, size=count)
    margins = 2 * rng.normal(2 * labels - 1)
    return np.stack([0 * margins, sharpness * margins], 1), labels


def fitted(logits, labels, **wanted):
    temperature = decision.temperature(decision.losses(logits, labels))
    margins = decision.margins(logits, labels)
    return decision.fit(temperature, margins, OperatingPoint(**wanted), ["well", "ill"])


def test_a_self_trained_model_is_doubted_until_labels_show_otherwise():
    few, many = (decision.losses(*two_classes(np.random.default_rng(0), n)) for n in (10, 5000))
    assert decision.temperature(few, is_self_trained=True) > 1.2 * decision.temperature(few)
    assert decision.temperature(many, is_self_trained=True) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("sharpness", [0.5, 1, 2])
def test_the_temperature_undoes_too_much_or_too_little_confidence(sharpness):
    found, _ = fitted(*two_classes(np.random.default_rng(0), 5000, sharpness))
    assert found.temperature == pytest.approx(sharpness, rel=0.15)


@pytest.mark.parametrize(("goal", "label"), [("sensitivity", 1), ("specificity", 0)])
def test_an_operating_point_holds_on_new_images(goal, label):
    rng, reached = np.random.default_rng(0), []
    logits, labels = two_classes(rng, 20_000)
    for _ in range(100):
        found, warnings = fitted(*two_classes(rng, 200), positive="ILL", **{goal: 0.95})
        called = found.choose(found.probabilities(logits), ["well", "ill"])
        reached.append(np.mean(called[labels == label] == label))
        assert not warnings
    assert 0.945 < np.mean(reached) < 0.965
    assert "too few" in fitted(*two_classes(rng, 20), positive="ill", **{goal: 0.95})[1][0]


def test_the_model_and_its_onnx_file_carry_the_operating_point(run, npz, tmp_path):
    point = ["operating_point.positive='0'", "operating_point.sensitivity=0.8"]
    job = run(*npz(classes=2), *point, "protocol.clients=3")
    model, levels = Model.load(job.folder), np.arange(120, dtype="u1")[:, None, None]
    pixels = levels + noise(120, 8) // 13
    found, carried = model.predict(pixels), job.result.decision
    assert (carried.positive, model.usage.decision) == ("0", carried)
    assert found.positions.tolist() == (found.probabilities[:, 0] < carried.threshold).tolist()
    assert found.positions.tolist() != found.probabilities.argmax(1).tolist()
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert (session.run(["label"], {"images": pixels[..., None]})[0] == found.positions).all()
    with pytest.raises(TwopflError, match="for two classes"):
        run(*npz(), *point)


def patients(count=400, labelled=200):
    rng = np.random.default_rng(0)
    groups, links = np.arange(count) // 2, rng.integers(1, 2**62, (count, 2))
    links[:, 1] = links[2 * groups, 1]
    labels = np.where(np.arange(count) < labelled, groups % 2, -1)
    return Labelled(Images.of(noise(count, 2)), labels, groups, keys=links[:, 0], links=links)


def test_scored_and_held_out_labels_share_no_patient():
    train = patients()
    scored, held_out, _ = holdout.reserve(Dataset(("a", "b"), train, None, None), 0.1)
    assert (len(scored), len(held_out)) == (20, 18)
    assert not set(train.groups[scored]) & set(train.groups[held_out])


def test_the_random_sample_owes_nothing_to_the_model():
    train, samples = patients(labelled=0), []
    for seed in range(2):
        probabilities = torch.rand(400, 2, generator=torch.Generator().manual_seed(seed))
        listed = label_next.choose(train, probabilities, probabilities, 0, np.random.default_rng(0))
        samples.append([row for row, is_sample in listed if is_sample])
        first = [row for row, is_sample in listed[:30] if is_sample]
        assert len(set(train.groups[first])) == 20
        others = [row for row, is_sample in listed if not is_sample]
        assert not set(train.groups[samples[-1]]) & set(train.groups[others])
    assert samples[0] == samples[1]


@pytest.mark.parametrize(
    ("counts", "own_labels", "percent"),
    [([580, 10, 10], [], 97), ([400, 100, 100], [], 0), ([580, 10, 10], [0] * 19 + [1], 0)],
)
def test_a_collapse_is_told_from_a_lopsided_case_mix(counts, own_labels, percent):
    predicted = np.repeat(range(3), counts)
    found = likeness.collapse(predicted, np.array(own_labels), [50, 50, 50])
    assert found.tolist() == [percent, 0, 0]


def test_a_foreign_site_is_named_and_a_lopsided_one_is_not(run, tmp_path, capsys):
    root, words = stripes(tmp_path)
    for number in range(2, 90, 3):
        (root / f"west/train/unlabelled/{number}.png").unlink()
    squares = noise(60) // 8
    squares[:, 4:12, 4:12] += 200
    for number, pixels in enumerate(squares):
        save(root / f"stranger/{number}.png", pixels)
    job = run(*words)
    warned = {site.name: site.warnings for site in job.result.sites if site.warnings}
    assert list(warned) == job.result.not_measured == ["stranger"]
    assert "they were not trained on" in warned["stranger"][0]
    assert "At stranger" in capsys.readouterr().out

    model = job.folder / "model.safetensors"
    own = np.stack([Image.open(file) for file in root.glob("*/test/*/*")])
    assert Model.load(model).predict(own).unfamiliar.mean() < 0.1
    assert Model.load(model).predict(squares).unfamiliar.mean() > 0.95
    assert {row["label"] for row in rows(job.folder / "sites/stranger/suggested-labels.csv")} == {
        ""
    }


def test_a_finished_model_is_scored_by_evaluate_and_by_its_sites(run, twopfl, tmp_path):
    root, words = stripes(tmp_path)
    job = run(*words, "rounds=[1,0,0]", "recipe.min_steps=3", "recipe.max_steps=3")
    done = twopfl("evaluate", job.folder, root / "west", "--site", "west", "--out", "west.json")
    scores, west = json.loads((tmp_path / "west.json").read_text()), job.result.sites[2]
    assert (done.returncode, "on 90 images" in done.stdout) == (0, True)
    assert (scores["accuracy"], *scores["accuracy_interval"]) == pytest.approx(
        (west.accuracy, *west.accuracy_interval)
    )

    again = run(*words, f"init={job.folder}", "rounds=[0,0,0]")
    assert [s.by_class for s in again.result.sites] == [s.by_class for s in job.result.sites]
    assert again.result.images_trained == 0

    model = Model.load(job.folder)
    shutil.rmtree(root / "north/test")
    assert "trained on these labels" in model.evaluate(root / "north").warnings[0]
    with pytest.raises(TwopflError, match="has no labels"):
        model.evaluate(root / "west/train/unlabelled")
    with pytest.raises(TwopflError, match="dark"):
        model.evaluate(class_folders(tmp_path / "other"))


def test_compare_gives_each_site_its_score_from_labels_only_and_alone(run, tmp_path):
    _, words = stripes(tmp_path)
    words += ["rounds=[1,1,0]", "recipe.min_steps=3", "recipe.max_steps=3"]
    job, baseline = run(*words, "compare=true"), run(*words, "method=labels-only")
    assert job.model == run(*words).model
    for site, other in zip(job.result.sites, baseline.result.sites, strict=True):
        found = site.comparison
        assert found.labels_only == other.accuracy
        assert found.gain_over_labels_only == pytest.approx(site.accuracy - other.accuracy)
        assert (found.alone is None) == (site.name == "west")


def test_thirty_answers_give_a_site_its_first_score(run, tmp_path):
    data = three_sites(tmp_path / "data")
    words = [*SITES, f"dataset.root={data}"]
    first, listed = run(*words), rows(path := data / "east/label-next.csv")
    assert "Not measured at east" in first.result.headline
    classes = first.result.classes
    answers = [row | {"label": classes[int(row["file"][8:-4]) % 3]} for row in listed[:30]]
    path.write_text("\n".join(map(",".join, [listed[0], *(row.values() for row in answers)])))
    second = run(*words, f"init={first.folder}").result
    east = second.sites[0]
    assert (east.scored_on, sum(east.labels_by_class), second.not_measured) == (20, 10, [])
    assert second.decision == first.result.decision  # Its held-out labels have been trained on.
    with pytest.raises(TwopflError, match=r"Set recipe\.hold_out=0\.1"):
        run(*words, f"init={first.folder}/model.safetensors", "recipe.hold_out=0.2")


def test_an_earlier_models_training_labels_set_no_operating_point(run, tmp_path):
    class_folders(tmp_path / "sites/north", classes=["dark", "light"])
    words = [*SITES, f"dataset.root={tmp_path}/sites", "rounds=[1,0,0]"]
    point = ["operating_point.positive=dark", "operating_point.sensitivity=0.9"]
    with pytest.raises(TwopflError, match="Add a val folder, or leave out init"):
        run(*words, *point, f"init={run(*words).folder}")
