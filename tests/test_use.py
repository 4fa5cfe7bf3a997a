"""What comes out of a run: scores, lists, predictions and ONNX."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from medmnist.evaluator import getACC, getAUC
from sklearn import metrics

from tests.conftest import BRIEF
from tests.folders import CLASSES, loose, picture, save, three_sites
from tests.test_scores import details
from twopfl_flwr.api import Arrays, Model, Run, TwopflError, train
from twopfl_flwr.data.sheets import as_csv, as_written
from twopfl_flwr.evaluation import scoring
from twopfl_flwr.learning import frozen, label_next

SITES = ["dataset=sites", "recipe.min_steps=15", "recipe.max_steps=15"]


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(("classes", "task"), [(2, "binary-class"), (5, "multi-class")])
def test_scores_agree_with_medmnist_and_scikit_learn(classes, task):
    rng = np.random.default_rng(0)
    labels = rng.choice(classes, 500, p=rng.dirichlet([5] * classes))
    logits = rng.normal(size=(500, classes)).round() + np.eye(classes)[labels]
    probabilities = torch.from_numpy(logits).softmax(1).numpy().round(6)
    found, predicted = (
        scoring.scores(details(probabilities, labels), "abcde"[:classes]),
        probabilities.argmax(1),
    )
    assert found.auc == pytest.approx(getAUC(labels, probabilities, task))
    assert found.accuracy == getACC(labels, probabilities, task)
    assert found.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    assert found.macro_f1 == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert found.recall == pytest.approx(metrics.recall_score(labels, predicted, average=None))


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    probabilities = np.array([[0.9, 0.1, 0]] * 10 + [[0.3, 0.7, 0]] * 30)
    found = scoring.scores(details(probabilities, np.array([0] * 5 + [1] * 35)), "abc")
    assert found.calibration_error == pytest.approx((10 * 0.4 + 30 * 0.3) / 40)
    assert found.recall == [1, pytest.approx(30 / 35), None]


def test_filling_in_the_list_and_running_again_is_the_whole_loop(run, tmp_path):
    data = three_sites(tmp_path / "data")
    truth, words = loose(data / "east", 45, seed=200), [*SITES, f"dataset.root={data}"]
    first = run(*words)
    suggested = rows(first.folder / "sites/east/suggested-labels.csv")
    assert {row["file"]: row["label"] for row in suggested} == truth
    assert len(rows(data / "south/label-next.csv")) == 36
    assert not (data / "north/label-next.csv").exists()

    wanted = rows(path := data / "east/label-next.csv")
    filled = "file;label;suggestion\n" + "".join(
        f"{r['file']};{truth[r['file']]};\n" for r in wanted[:9]
    )
    path.write_text(filled)
    east = run(*words).result.sites[0]
    assert (east.type, sum(east.labels_by_class), east.unlabelled) == ("II", 9, 36)
    assert path.read_text() == filled
    assert len(rows(data / "east/label-next-2.csv")) == 36


def test_the_list_starts_with_doubtful_images_of_different_kinds():
    features = torch.eye(4).repeat_interleave(50, 0)
    probabilities = torch.tensor([[0.5, 0.5]] * 150 + [[0.99, 0.01]] * 50)
    order = label_next.rank(probabilities, features, np.random.default_rng(0))
    assert sorted(order) == list(range(200))
    assert {position // 50 for position in order[:3]} == {0, 1, 2}


def test_names_stay_text_in_a_spreadsheet_and_read_back(tmp_path):
    names = [("=cmd|'x'!A1.png", "=1+1"), ("@é.png", "-ve"), ("+a,b.png", "ok"), ("007", "1-2")]
    (path := tmp_path / "list.csv").write_bytes(as_csv(["file", "label"], names))
    assert not any(cell[0] in "=+-@01" for row in rows(path) for cell in row.values())
    assert [(r["file"].removeprefix("./"), as_written(r["label"])) for r in rows(path)] == names


def test_predict_and_export_agree_with_the_run(run, twopfl, tmp_path):
    job = run(*SITES, f"dataset.root={three_sites(tmp_path / 'data')}")
    truth = loose(tmp_path / "new", 9, seed=700)
    save(tmp_path / "new/big/colour.JPG", picture("light", shape=(50, 31, 3)))
    (tmp_path / "new/broken.png").write_bytes(b"")
    predicted = twopfl("predict", job.folder, "new", "--out", "guesses.csv")
    assert predicted.returncode == 1
    assert "broken.png cannot be read" in predicted.stderr
    found = {row["file"]: row for row in rows(tmp_path / "guesses.csv")}
    assert {file: row["label"] for file, row in found.items()} == truth | {
        "big/colour.JPG": "light"
    }

    assert twopfl("export", job.folder, "--out", "m.onnx").returncode == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(CLASSES)
    pixels = np.stack([picture(name, 700 + n) for n, name in enumerate(truth.values())])[..., None]
    probabilities, _, positions = session.run(None, {"images": pixels})
    assert [CLASSES[position] for position in positions] == list(truth.values())
    assert [float(found[f]["mid"]) for f in truth] == pytest.approx(probabilities[:, 2], abs=1e-4)
    assert session.run(["unfamiliar"], {"images": np.full_like(pixels, 125)})[0].all()
    assert probabilities.max(1) == pytest.approx(
        [float(found[f]["confidence"]) for f in truth], abs=1e-4
    )
    assert b"twopfl_flwr/" not in (tmp_path / "m.onnx").read_bytes()

    labels = tmp_path / "data/south/labels.csv"
    before = labels.read_bytes()
    assert (
        "does not hold predictions" in twopfl("predict", job.folder, "new", "--out", labels).stderr
    )
    assert labels.read_bytes() == before


def test_the_api_trains_on_arrays(tmp_path):
    names = list(CLASSES * 20)
    images = np.stack([picture(name, seed) for seed, name in enumerate(names)])
    torch.set_num_threads(2)
    finished = train(
        *BRIEF,
        *SITES[1:],
        f"out={tmp_path}",
        sites={"a": Arrays(images, names[:30] + [None] * 30), "b": Arrays(images)},
        test=Arrays(images[:6] + 1, names[:6]),
    )
    assert torch.get_num_threads() == 2
    assert [site.type for site in finished.result.sites] == ["II", "III"]
    assert Run(tmp_path).result.accuracy == 1
    assert finished.model.predict(images).labels == names
    with pytest.raises(TwopflError, match="uint8"):
        finished.model.predict(images / 255)


def test_a_users_network_trains_the_same_on_any_number_of_threads(run, npz):
    words = [*npz(), "model=custom", "model.target=tests.networks.Net", "+model.arguments.width=5"]
    job, untrained = run(*words, "workers=1"), run(*words, "rounds=[1,0,0]")
    assert run(*words, "workers=6").model == job.model
    state, early = (safetensors.torch.load(one.model) for one in (job, untrained))
    assert len(state["body.conv.weight"]) == 5
    assert torch.allclose(state["body.fixed.weight"], early["body.fixed.weight"])
    assert not torch.allclose(state["body.conv.weight"], early["body.conv.weight"])
    assert Model.load(job.folder).predict(picture("mid")[None]).probabilities.shape == (1, 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=custom model.target=os.getcwd", "not a subclass"),
        ("model=custom model.target=no.Such", "Cannot import"),
        ("model=custom model.target=torch.nn.Identity", "logits of shape"),
        ("model=timm model.backbone=resnet18.nonsense", "no pretrained model"),
    ],
)
def test_a_bad_model_is_explained(run, words, message):
    with pytest.raises(TwopflError, match=message):
        run(*words.split())


@pytest.fixture
def offline_timm(monkeypatch):
    """Seeded weights stand in for downloaded ones."""
    create = timm.create_model

    def create_model(name, pretrained, **options):
        with torch.random.fork_rng():
            torch.manual_seed(pretrained)
            return create(name, pretrained=False, **options)

    monkeypatch.setattr(timm, "create_model", create_model)
    return create_model("test_resnet", True, num_classes=0).state_dict()["conv1.0.weight"]


@pytest.mark.parametrize("kind", ["timm", "timm-frozen"])
def test_a_backbone_is_fine_tuned_or_left_alone(
    run, npz, offline_timm, monkeypatch, tmp_path, kind
):
    seen, compute = [], frozen._Encoder._compute
    monkeypatch.setattr(
        frozen._Encoder,
        "_compute",
        lambda self, items, *rest: seen.append(len(items)) or compute(self, items, *rest),
    )
    backbone = [f"model={kind}", "model.backbone=timm/test_resnet.r160_in1k", "model.min_size=16"]
    job = run(*npz(), *backbone, "protocol.clients=3", "rounds=[2,1,0]")
    saved = safetensors.torch.load(job.model)["body.network.conv1.0.weight"]
    assert torch.equal(saved, offline_timm) == (kind == "timm-frozen")
    assert torch.allclose(saved, offline_timm, atol=0.1)
    if kind == "timm-frozen":
        assert sum(seen) == 120 + 12 + 30
        assert job.rounds[0]["bytes"] < 20_000

    model, test = Model.load(job.folder), np.load(tmp_path / "data.npz")
    predictions = model.predict(test["test_images"])
    assert (
        np.mean(predictions.probabilities.argmax(1) == test["test_labels"][:, 0])
        == job.result.accuracy
    )
    model.export(tmp_path / "m.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["probabilities"], {"images": test["test_images"][..., None]}
    )
    assert exported == pytest.approx(predictions.probabilities, abs=1e-3)


def test_a_filled_list_in_the_runs_folder_outlives_a_resume(run, tmp_path, monkeypatch):
    words = ["dataset=sites", f"dataset.root={three_sites(tmp_path / 'sites')}"]
    monkeypatch.setattr("os.access", lambda path, mode: "sites/east" not in str(path))
    folder = run(*words).folder
    (filled := folder / "sites/east/label-next.csv").write_text("file,label\na.png,dark\n")
    run(*words, f"out={folder}", "resume=true")
    assert filled.read_text() == "file,label\na.png,dark\n"
    assert filled.with_name("label-next-2.csv").exists()


def test_a_baseline_leaves_the_list_alone(run, tmp_path):
    data = three_sites(tmp_path / "data")
    run(*SITES, f"dataset.root={data}")
    wanted = (data / "east/label-next.csv").read_bytes()
    baseline = run(*SITES, f"dataset.root={data}", "method=labels-only")
    assert [path.read_bytes() for path in data.glob("east/*.csv")] == [wanted]
    assert (baseline.folder / "sites/east/label-next.csv").read_bytes() != wanted
