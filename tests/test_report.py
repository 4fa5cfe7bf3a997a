import json
import os
import re
import shutil
import subprocess

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.conftest import BRIEF, Finished
from tests.folders import picture, save
from twopfl_flwr.config import saved
from twopfl_flwr.config.compose import compose
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.report.groups import labels_needed
from twopfl_flwr.report.tables import Table
from twopfl_flwr.report.write import write_report

SMALL = ["protocol.clients=3", "rounds=[1,1,1]"]
HOSTILE = "<img src=x onerror=document.write(6*7)> $\\frac{a$ & 50%"


def copy_as(job, folder, accuracy, labels, *words):
    """A finished run with other settings and scores."""
    shutil.copytree(job.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.yaml").write_bytes(saved.serialise(compose(words)))
    sites = [job.result.sites[0].but(labels_by_class=[labels])]
    (folder / "result.json").write_text(
        job.result.but(accuracy=accuracy, sites=sites).model_dump_json()
    )


def test_a_run_opens_with_what_unlabelled_images_added(run):
    baseline = run(*SMALL, "method=labels-only")
    run(*SMALL, "method=labels-only", "seed=1")
    job = run(*SMALL, "report=true", "tensorboard=true")
    answer = re.search('id="answer">(.*)</p>', (job.folder / "report.html").read_text())[1]
    assert answer.startswith(f"2pfl reached {job.result.accuracy:.2%} accuracy")
    assert answer.endswith(f"labels alone gave {baseline.result.accuracy:.2%}.")
    curve = EventAccumulator(str(job.folder)).Reload().Scalars("accuracy")
    assert [point.value for point in curve] == pytest.approx([r["accuracy"] for r in job.rounds])

    (job.folder / "result.json").unlink()
    (job.folder / "rounds.jsonl").write_text(json.dumps(job.rounds[0]) + '\n{"round": 2, "ro')
    assert "unfinished, after 1 of 3 rounds" in write_report(job.folder).answer


def test_the_price_of_labelling_averages_seeds_and_nothing_else(run, tmp_path, twopfl):
    job, folder = run(*SMALL), tmp_path / "sweep"
    scores = {"2pfl": (0.96, 0.98, 0.99), "labels-only": (0.8, 0.9, 0.975)}
    for seed, shift in enumerate((-0.01, 0.01)):
        for method, accuracies in scores.items():
            for labels, accuracy in zip((10, 100, 1000), accuracies, strict=True):
                words = [f"method={method}", f"protocol.labels={labels}", f"seed={seed}"]
                copy_as(job, folder / " ".join(words), accuracy + shift, labels, *words)
    copy_as(job, folder / "ideal", 0.99, 5000, "method=ideal")
    copy_as(job, folder / "other", 0.5, 10, "protocol.labels=10", "recipe.mixup=0")
    copy_as(job, folder / "damaged", 0.5, 10)
    (folder / "damaged/result.json").write_text("{")

    reported = twopfl("report", folder, "--export")
    assert reported.returncode == 1
    assert "damaged/result.json is damaged" in reported.stderr
    assert "2pfl needs about 100 labels, and labels-only over 1,000" in reported.stdout
    table = (folder / "figures/results.md").read_text()
    assert "method=2pfl protocol.labels=10 recipe.mixup=0.4 | 0, 1 | 10 | 96.00 ± 1.41" in table
    assert "recipe.mixup=0 | 0 | 10 | 50.00 |" in table
    assert (folder / "figures/price-of-labelling.pdf").read_bytes().startswith(b"%PDF")
    assert (folder / "figures/price-of-labelling.png").read_bytes().startswith(b"\x89PNG")


def test_labels_needed_is_where_accuracy_stays_above_the_target():
    points = [(10, 0.95), (100, 0.8), (10_000, 1.0)]
    assert [labels_needed(points, target) for target in (0.7, 0.9, 1.1)] == [
        "10 or fewer",
        "about 1,000",
        "over 10,000",
    ]


def test_a_folder_without_runs_is_named(tmp_path):
    with pytest.raises(TwopflError, match=f"{tmp_path} holds no run"):
        write_report(tmp_path)


def test_names_stay_text_in_every_kind_of_table():
    files = Table("t", "", ["a"], [["=\\input{x}_1|50%"]]).files()
    assert b"'=\\input" in files["t.csv"]
    assert rb"=\\input{x}\_1\|50%" in files["t.md"]
    assert rb"=\textbackslash{}input\{x\}\_1\textbar{}50\%" in files["t.tex"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_every_figure_and_runs_no_name(run, tmp_path):
    for number in range(10):
        for name, level in ((HOSTILE, "dark"), ("plain", "light")):
            save(tmp_path / HOSTILE / "site" / name / f"{number}.png", picture(level, number))
    (tmp_path / HOSTILE / "site/plain/0.png").rename(tmp_path / HOSTILE / "site/0.png")
    job = run(
        "dataset=sites", f"dataset.root={tmp_path / HOSTILE}", "rounds=[1,1,0]", "report=true"
    )
    # The page allows no script, so a copy without that rule is asked what the browser made of it.
    page = re.sub("<meta http-equiv[^>]*>", "", (job.folder / "report.html").read_text())
    probe = "document.title=[...document.images].map(image=>image.naturalWidth>0)"
    (tmp_path / "page.html").write_text(f"{page}<script>onload=()=>{probe}</script>")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    shown = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=100
    ).stdout
    assert "<title>true,true,true,true,true</title>" in shown
    assert "&lt;img src=x onerror" in shown


def test_an_experiment_ends_with_its_report_and_a_run_repeats_from_its_folder(twopfl, tmp_path):
    words = [*(word for word in BRIEF if not word.startswith(("report", "rounds"))), *SMALL]
    swept = twopfl(
        "run", "-m", "experiment=label-budget", *words, "protocol.labels=30,90", "seed=0", "out=s"
    )
    assert swept.returncode == 0, swept.stderr
    assert "To come within one point of that, 2pfl needs" in swept.stdout
    assert "The price of labelling" in (tmp_path / "s/report.html").read_text()

    first = Finished(next(tmp_path.glob("s/*method=2pfl*")))
    assert twopfl("run", "--from", first.folder, "out=again", "report=false").returncode == 0
    assert Finished(tmp_path / "again").model == first.model
    assert {"torch", "flwr", "cores", "device"} <= set(first.result.environment)
