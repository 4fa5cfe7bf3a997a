"""A site's look is taken out, and its class mix is left in."""

import shutil

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.folders import striped_sites
from twopfl_flwr.adaptation import feature_shift, levels
from twopfl_flwr.adaptation.class_mix import ClassMix, class_sums
from twopfl_flwr.api import Model, TwopflError
from twopfl_flwr.data.images import Images

LABELS = np.arange(90) % 3
SHARES = st.lists(st.floats(0, 1), min_size=3, max_size=3).filter(lambda s: sum(s) > 0.1)


def scans(labels, seed):
    """A class is a brightness, which is the easiest to mistake for a look."""
    rng = np.random.default_rng(seed)
    means = 70 + 45 * labels + rng.normal(0, 4, len(labels))
    return rng.normal(means[:, None, None], 25, (len(labels), 16, 16)).clip(0, 255).astype("u1")


def drawn(shares, seed):
    return np.random.default_rng(seed).choice(3, 200, p=np.divide(shares, sum(shares)))


def features(labels, seed):
    return 3 * np.eye(3, 40)[labels] + np.random.default_rng(seed).normal(size=(len(labels), 40))


HISTOGRAMS = ClassMix(class_sums(levels.distributions(Images.of(scans(LABELS, 0))), LABELS, 3, 256))
FEATURES = ClassMix(class_sums([features(LABELS, 0)], LABELS, 3, 40))


@given(SHARES)
def test_the_nearest_mix_of_a_mix_is_itself(shares):
    shares = np.divide(shares, sum(shares))
    assert FEATURES.nearest(shares @ FEATURES.means) == pytest.approx(shares, abs=1e-6)


def test_sums_do_not_depend_on_the_chunks_and_give_the_variance_within_classes():
    rows = features(LABELS, 0)
    chunked = class_sums(np.array_split(rows, 7), LABELS, 3, 40)
    within = np.mean([rows[label == LABELS].var(0, ddof=1).sum() for label in range(3)])
    assert ClassMix(chunked).variance == pytest.approx(within)
    assert ClassMix(chunked).means == pytest.approx(FEATURES.means)


def test_the_variance_is_right_when_sites_have_few_labels_of_each_class():
    sites = [class_sums([features(LABELS[:4], seed)], LABELS[:4], 3, 40) for seed in range(30)]
    totals = {name: sum(site[name] for site in sites) for name in sites[0]}
    assert ClassMix(totals).variance == pytest.approx(40, rel=0.1)


@given(SHARES, st.integers(1, 1000))
def test_no_class_mix_is_taken_for_a_look(shares, seed):
    labels = drawn(shares, seed)
    assert levels.fit(Images.of(scans(labels, seed)), HISTOGRAMS) is None
    assert feature_shift.fit(features(labels, seed).mean(0), len(labels), FEATURES) is None


@pytest.mark.parametrize(
    "look", [lambda x: x**0.4, lambda x: 0.3 + 0.3 * x, lambda x: 0.5 * x**1.5]
)
def test_a_scanners_curve_is_undone(look):
    true = scans(LABELS, 1)
    shown = Images.of(np.rint(255 * look(true / 255)).astype("u1"))
    corrected = shown.with_levels(levels.table(levels.fit(shown, HISTOGRAMS))).pixels()
    assert np.abs(shown.pixels()[..., 0] - true.astype(float)).mean() > 18
    assert np.abs(corrected[..., 0] - true.astype(float)).mean() < 4


def test_a_shift_of_the_features_is_found():
    shift = np.r_[np.zeros(3), np.ones(37)]
    found = feature_shift.fit(features(LABELS, 1).mean(0) + shift, len(LABELS), FEATURES)
    assert np.linalg.norm(found - shift) < 0.2 * np.linalg.norm(shift)


def test_with_one_label_a_class_nothing_is_adapted():
    scarce = ClassMix(class_sums([features(LABELS[:3], 0)], LABELS[:3], 3, 40))
    assert feature_shift.fit(np.full(40, 9.0), 100, scarce) is None


def test_a_sites_adaptation_is_in_its_copy_alone_and_serves_predict_and_export(run, tmp_path):
    root = striped_sites(tmp_path / "sites", side=16)
    job = ["dataset=sites", f"dataset.root={root}"]
    adapted, plain = run(*job), run(*job, "dataset.adapt=false")
    assert [path.parent.name for path in adapted.folder.glob("sites/*/model.*")] == ["west"]
    assert not list(plain.folder.glob("sites/*/model.*"))

    model, folder = Model.load(adapted.folder), root / "west/test"
    own, unseen = (model.predict(folder, site) for site in ("west", None))
    truth = [file.partition("/")[0] for file in own.files]
    assert np.mean(np.equal(own.labels, truth)) == adapted.result.sites[2].accuracy > 0.9
    assert own.probabilities.max(1).mean() > unseen.probabilities.max(1).mean() + 0.1

    for name, source, expected in (("own", "sites/west", own), ("shared", ".", unseen)):
        copy = shutil.copy(adapted.folder / source / "model.safetensors", tmp_path / name)
        found = Model.load(copy).predict(folder, "west")
        assert np.array_equal(found.probabilities, expected.probabilities)

    with pytest.raises(TwopflError, match="no site 'wets', only north, south, west"):
        model.predict(folder, "wets")

    model.export(tmp_path / "west.onnx", "west")
    pixels = np.stack([Image.open(folder / file) for file in own.files])[..., None]
    (exported,) = onnxruntime.InferenceSession(tmp_path / "west.onnx").run(
        ["probabilities"], {"images": pixels}
    )
    assert exported == pytest.approx(own.probabilities, abs=1e-4)
