"""A stored value means one grey: at a site, in a federation, and in predictions."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.folders import CLASSES, class_folders, picture, save, three_sites
from tests.test_decoding import dicom
from tests.test_folders import read, sites
from twopfl_flwr.api import Model
from twopfl_flwr.data import scales
from twopfl_flwr.errors import TwopflError

RAMP = np.tile(np.linspace(0, 1, 16), (16, 1))
STEPS = ["recipe.min_steps=15", "recipe.max_steps=15"]


def deepen(root, factor):
    for path in root.rglob("*.png"):
        save(path, np.asarray(Image.open(path)).astype(np.uint16) * factor)
    return root


def greys(root):
    return read(root).train.images.pixels()[..., 0].astype(int)


def test_a_value_is_one_grey_throughout_a_site(tmp_path):
    for top in (250, 300, 800, 850, 4000):
        save(tmp_path / f"{top:04}.png", np.where(RAMP < 0.2, 200, RAMP * top).astype("u2"))
    assert greys(tmp_path)[:, 0, ::15].tolist() == [[12, g] for g in (16, 19, 50, 53, 249)]
    # A brighter file moves the scale of the cached ones too.
    save(tmp_path / "8000.png", np.where(RAMP < 0.2, 200, RAMP * 8000).astype("u2"))
    assert set(greys(tmp_path)[:, 0, 0]) == {6}
    (tmp_path / "twopfl.toml").write_text("range = [0, 400]")
    assert set(greys(tmp_path)[:, 0, 0]) == {128}


def test_a_hot_pixel_changes_no_other(tmp_path):
    values = (RAMP * 4000).astype("u2")
    values[15, 15] = 60_000
    save(tmp_path / "hot.tif", values)
    assert greys(tmp_path)[0, 0].tolist() == np.rint(values[0] / 4095 * 255).tolist()


def test_hounsfield_units_are_one_grey_however_they_are_stored(tmp_path):
    units = (RAMP * 2000 - 1000).astype(np.int16)
    padded = np.where(RAMP == 0, -3024, units).astype(np.int16)
    dicom(tmp_path / "a.dcm", units + 1024, bits=16, RescaleSlope=1, RescaleIntercept=-1024)
    dicom(tmp_path / "b.dcm", units, bits=16)
    dicom(tmp_path / "c.dcm", padded, bits=16, PixelPaddingValue=-3024)
    expected = np.rint((units + 1024.0) / 2047 * 255)
    assert (greys(tmp_path)[..., 1:] == expected[:, 1:]).all()


def test_one_file_in_other_units_is_named(tmp_path):
    deepen(class_folders(tmp_path, 40), 4)
    save(tmp_path / "mid/odd.png", picture("mid").astype("u2") * 256)
    with pytest.raises(TwopflError, match=r"mid/odd\.png: far outside .* 0 to 1023"):
        read(tmp_path)


def test_a_small_bright_spot_keeps_its_brightness(tmp_path):
    for top in (3000, 30_000):
        save(
            tmp_path / f"{top}.tif",
            np.pad(np.full((3, 3), top), 30, constant_values=99).astype("u2"),
        )
    assert greys(tmp_path).max((1, 2)).tolist() == [23, 233]


def test_sites_share_a_scale_unless_they_state_their_own(tmp_path):
    deepen(class_folders(tmp_path / "a", 2), 16)
    deepen(class_folders(tmp_path / "b", 2, ["dark", "mid"], seed=9), 14)
    deepen(class_folders(tmp_path / "c", 2, seed=19), 1)
    with pytest.raises(
        TwopflError, match=r"\[0, 4095] if they are in the same .* \[0, 255] if not"
    ):
        sites(tmp_path)
    (tmp_path / "c/twopfl.toml").write_text("range = [0, 255]")
    found = {name: site.scale for name, site in sites(tmp_path).members.items()}
    assert found == {"a": (0, 4095), "b": (0, 4095), "c": (0, 255)}


def test_a_stated_range_reaches_the_test_set_and_the_predictions(run, tmp_path):
    site = deepen(class_folders(tmp_path / "data/a", 10), 16)
    (site / "twopfl.toml").write_text("range = [0, 2500]")
    test = deepen(class_folders(tmp_path / "data/test", 1, seed=50), 16)
    job = run(*STEPS, "dataset=sites", f"dataset.root={site.parent}")
    assert (sites(site.parent).server.scale, job.result.accuracy) == ((0, 2500), 1)
    save(test / "light/0.png", picture("light").astype("u2") * 200)
    assert Model.load(job.folder).predict(test).labels == list(CLASSES)


@given(st.lists(st.lists(st.floats(-1e6, 1e6, width=32), min_size=2, max_size=2), min_size=1))
def test_a_fitted_scale_covers_a_small_site_and_wastes_no_more_than_a_bit(ends):
    extents = np.sort(ends)
    black, white = scales.fit(extents)
    low, high = min(extents.min(), 0), max(extents.max(), 0)
    assert 2 * low <= black <= low / 1.02
    assert high / 1.02 <= white <= (2 * high if high or low else 1)


def test_a_prediction_does_not_depend_on_the_files_beside_it(run, tmp_path):
    data = deepen(three_sites(tmp_path / "data"), 16)
    model = Model.load(run(*STEPS, "dataset=sites", f"dataset.root={data}").folder)
    new = deepen(class_folders(tmp_path / "new", 1, seed=700), 16)
    together = model.predict(new)
    assert together.labels == list(CLASSES)
    for file, probabilities in zip(together.files, together.probabilities, strict=True):
        assert model.predict(new / file).probabilities[0] == pytest.approx(probabilities, abs=1e-5)
    with pytest.raises(TwopflError, match=r"light/0\.png.*far outside the model's values"):
        model.predict(deepen(new, 16))


def test_a_model_without_a_scale_for_the_images_asks_for_one(run, tmp_path):
    data = three_sites(tmp_path / "data")
    words = [*STEPS, "dataset=sites", f"dataset.root={data}"]
    model, new = Model.load(run(*words).folder), class_folders(tmp_path / "new", 1, seed=700)
    with pytest.raises(TwopflError, match=r"    range = \[0, 1023]$"):
        model.predict(deepen(new, 4))
    stated = shutil.copytree(new, tmp_path / "stated")
    (stated / "twopfl.toml").write_text("range = [0, 1023]")
    assert model.predict(stated).labels == list(CLASSES)

    deepen(data / "east", 4), deepen(data / "north", 256)
    shutil.copy(stated / "twopfl.toml", data / "east")
    model = Model.load(run(*words).folder)
    with pytest.raises(TwopflError, match="Add --site, with one of east, north"):
        model.predict(new)
    assert model.predict(new, site="east").labels == list(CLASSES)
