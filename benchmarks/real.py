"""Times a first run, a second run and predictions on real images, beside a plain timm loop."""

import argparse
import csv
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub.constants import HF_HOME

from benchmarks.harness import measure, print_table
from benchmarks.offline import BIN, ROOT
from twopfl_flwr.api import Model
from twopfl_flwr.data.batch import decode_files

PEER = [sys.executable, ROOT / "benchmarks/peers/timm_loop.py"]
MORE_LABELS = 30


def seconds(*words: object) -> float:
    return measure(words, TWOPFL_CACHE=str(scratch / "cache"), HF_HOME=HF_HOME).seconds


def answer(site: Path) -> None:
    """With the model's suggestions, which take as long to learn as true labels."""
    with (scratch / f"first/sites/{site.name}/suggested-labels.csv").open(
        encoding="utf-8-sig"
    ) as file:
        rows = [row for row in csv.DictReader(file) if row["label"]][:MORE_LABELS]
    lines = (f"{row['file']},{row['label']},\n" for row in rows)
    (site / "label-next.csv").write_text("file,label,suggestion\n" + "".join(lines))


def agreement(photos: Path) -> str:
    """With the ONNX file, which is in float32."""
    model = Model.load(scratch / "first")
    found = model.predict(photos)
    model.export(scratch / "model.onnx")
    session, shape = onnxruntime.InferenceSession(scratch / "model.onnx"), model.network.spec.shape
    decoded = decode_files([f"{photos}/{file}" for file in found.files], shape[:2], None)
    pixels = (np.broadcast_to(one.pixels, shape)[None] for one in decoded)
    outputs = zip(*(session.run(None, {"images": one}) for one in pixels), strict=True)
    probabilities, marks, labels = map(np.concatenate, outputs)
    return (
        f"Of {len(labels):,} images, the ONNX file gives {np.sum(labels != found.positions)} "
        f"another label, and {np.sum(marks != found.unfamiliar)} another mark. Probabilities "
        f"differ by at most {np.abs(probabilities - found.probabilities).max():.3f}."
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", type=Path, help="a folder of sites, as SITE/{train,test}/CLASS/FILE")
parser.add_argument("--photos", type=int, default=2500, help="how many to predict")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder)
    sites = Path(shutil.copytree(arguments.task, scratch / "sites"))
    (photos := scratch / "photos").mkdir()
    for number, file in enumerate(sorted(sites.glob("*/*/*/*"))[: arguments.photos]):
        shutil.copy(file, photos / f"{number}{file.suffix}")
    run = [BIN / "twopfl", "run", "dataset=sites", f"dataset.root={sites}"]
    loop, first = seconds(*PEER, sites, "fit"), seconds(*run, f"out={scratch}/first")
    answer(max(sites.iterdir(), key=lambda site: len(list(site.glob("train/unlabelled/*")))))
    second = seconds(*run, f"out={scratch}/second")
    predict = [BIN / "twopfl", "predict", scratch / "first", photos, "--out", scratch / "out.csv"]
    rows = [
        ("A first run", loop, first),
        (f"A second, with {MORE_LABELS} more labels", loop, second),
        (f"Predicting {arguments.photos:,} images", seconds(*PEER, photos), seconds(*predict)),
    ]
    print_table(
        ["", "Plain loop, s", "twopfl, s", "Lead"],
        [[name, f"{peer:.0f}", f"{ours:.1f}", f"{peer / ours:.1f}×"] for name, peer, ours in rows],
    )
    print(agreement(photos))
