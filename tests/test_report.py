import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest
from matplotlib.colors import to_hex
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.conftest import BRIEF, Finished
from tests.folders import picture, save
from twopfl_flwr.config import saved
from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.schema import MethodSettings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.outcomes import RoundResult
from twopfl_flwr.report import drawing, groups, sweep
from twopfl_flwr.report.price import labels_needed
from twopfl_flwr.report.runs import find_runs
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


TEMPLATE = Finished(Path(__file__).parent / "format_1/finished")
composed = cache(lambda *words: compose(words))


def rival(name, target="rivals.Method", **arguments):
    return MethodSettings(name=name, reveal_labels=False, target=target, arguments=arguments)


def invent(parent, method, curve, *words, seed=0, cpu=1.0, phases=None, ratio=0.5, labels=100):
    """A finished run with these accuracies by round. Every phase but the last takes one round."""
    if isinstance(method, str):
        method = composed(f"method={method}", *words).method
    phases = phases or [phase.name for phase in method.phases] or ["Warm-up", "Main"]
    phases = [phases[min(index, len(phases) - 1)] for index in range(len(curve))]
    folder = parent / f"run-{len(list(parent.glob('run-*')))}"
    folder.mkdir(parents=True)
    settings = composed(*words).but(method=method, seed=seed)
    (folder / "config.yaml").write_bytes(saved.serialise(settings))
    first, result = RoundResult(**TEMPLATE.rounds[0]), TEMPLATE.result
    rounds = [
        first.but(round=number, phase=phase, accuracy=accuracy, cpu_seconds=cpu).but(
            threshold=None, pseudo_label_ratio=ratio if number > 1 else None
        )
        for number, (phase, accuracy) in enumerate(zip(phases, curve, strict=True), 1)
    ]
    (folder / "rounds.jsonl").write_text("".join(f"{r.model_dump_json()}\n" for r in rounds))
    ends = [
        result.phases[0].but(
            name=name, rounds=len(own), accuracy=own[-1].accuracy, pseudo_label_ratio=ratio or 0.0
        )
        for name, own in ((name, list(own)) for name, own in groupby(rounds, lambda r: r.phase))
    ]
    sites = [result.sites[0].but(labels_by_class=[labels] + [0] * (len(result.classes) - 1))]
    result = result.but(accuracy=curve[-1], phases=ends, sites=sites)
    (folder / "result.json").write_text(result.model_dump_json())
    return folder


def shown(folder):
    """A sweep's headline, and its tables and figures by name."""
    page = sweep.page(*find_runs(folder))
    return page.answer, {part.name: part for part in page.parts}


def test_methods_are_compared_seed_by_seed_and_in_cpu_time(tmp_path):
    invent(tmp_path, "2pfl", [0.5, 0.7, 0.8, 0.8], cpu=1.0)
    invent(tmp_path, "2pfl", [0.7, 0.9, 0.9], seed=1, cpu=3.0)  # Stopped early.
    for seed, accuracy in enumerate((0.82, 0.78, 0.8)):
        invent(tmp_path, rival("fixmatch"), [0.1, accuracy], seed=seed, cpu=8.0)
    invent(tmp_path, rival("sage"), [0.1, 0.95], seed=5, cpu=2.0)
    invent(tmp_path, "labels-only", [0.1, 0.55], cpu=None)
    answer, parts = shown(tmp_path)
    assert [row[1:] for row in parts["comparison"].rows] == [
        ["2pfl", "85.00 ± 7.07", "reference", "–", "6.5", "–", "–"],
        ["fixmatch", "80.00 ± 2.00", "-5.00 ± 9.90", "1 of 2", "16.0", "4.0", "25.0%"],
        ["sage", "95.00", "–", "–", "4.0", "never", "–"],
        ["labels-only", "55.00", "-25.00", "0 of 1", "–", "2.0", "–"],
    ]
    assert answer.endswith("2pfl 85.00% (+30.00); fixmatch 80.00% (+25.00); sage 95.00% (+40.00).")
    write_report(tmp_path, export=True)
    exported = {path.name for path in (tmp_path / "figures").iterdir()}
    assert {"comparison.csv", "comparison.tex", "accuracy-by-cpu-time.png"} <= exported


def test_the_reference_is_the_configured_default_or_else_the_first_method(tmp_path, monkeypatch):
    for method in ("labels-only", rival("sage"), rival("cbafed")):
        invent(tmp_path, method, [0.5, 0.6], cpu=None)
    parts = shown(tmp_path)[1]
    assert parts["comparison"].rows[0][1:4] == ["cbafed", "60.00", "reference"]
    assert "accuracy-by-cpu-time" not in parts
    (tmp_path / "config.yaml").write_text("defaults: [_self_, method: sage]")
    monkeypatch.setattr(groups, "CONF_DIR", tmp_path)
    assert shown(tmp_path)[1]["comparison"].rows[0][1:4] == ["sage", "60.00", "reference"]


def test_a_dozen_methods_stay_apart_and_keep_their_colours(tmp_path):
    methods = {f"_own.{name}": rival("custom", f"_own.{name}") for name in "AB"}
    methods |= {f"sage x={x}": rival("sage", x=x, same=1) for x in (*range(2, 11), HOSTILE)}
    for labels, accuracy in ((10, 0.8), (1000, 0.98)):
        for method in methods.values():
            invent(tmp_path, method, [0.5, accuracy], f"protocol.labels={labels}", labels=labels)
    invent(tmp_path, "ideal", [0.5, 0.9])
    with drawing.style():
        answer, parts = shown(tmp_path)
    assert "_own.A needs about 100 labels, _own.B about 100" in answer
    for table in ("comparison", "labels-needed"):
        assert {row[1] for row in parts[table].rows} == set(methods)
    assert len({row[0] for row in parts["results"].rows}) == 25
    assert {f"{name}: Warm-up" for name in methods} <= set(parts["poster"].header)

    bars = parts["pseudo-labels"].figure.axes
    colours = [to_hex(axes.patches[0].get_facecolor()) for axes in bars]
    assert len(set(colours)) == 12
    for name in ("accuracy", "accuracy-by-cpu-time", "price-of-labelling"):
        lines, labels = parts[name].figure.axes[-1].get_legend_handles_labels()
        drawn = [
            to_hex((line[0] if isinstance(line, tuple) else line).get_color())
            for line, label in zip(lines, labels, strict=True)
            if label.strip() in methods
        ]
        assert drawn == colours


def test_the_posters_table_keeps_its_order_and_variants_get_their_own_columns(tmp_path):
    for method in ("2pfl", "lpl-fl", "pl-fl", "fedavg", "labels-only", "ideal"):
        invent(tmp_path, method, [0.5, 0.6, 0.7])
    assert shown(tmp_path)[1]["poster"].header[2:] == [
        *("Ideal", "Labels only", "FedAvg", "PL-FL", "L&PL-FL", "Phase 1", "Phase 2", "Phase 2+")
    ]
    invent(tmp_path, composed("method=pl-fl", "method.phases.0.types=[III]").method, [0.5])
    assert {"pl-fl", "pl-fl (2)", "2pfl: Phase 1"} <= set(shown(tmp_path)[1]["poster"].header)


def test_a_method_may_repeat_a_phase_and_make_no_pseudo_labels(tmp_path):
    invent(tmp_path, "labels-only", [0.5], ratio=None)
    method = rival("custom", "own.Consistency")
    folder = invent(tmp_path, method, [0.1, 0.2, 0.6], phases=["A", "B", "A"], ratio=None)
    answer = write_report(folder).answer
    assert answer.startswith("own.Consistency reached 60.00%")
    assert "Unlabelled images added 10.00 points" in answer
    assert "Pseudo-labelling" not in (folder / "report.html").read_text()
    answer, parts = shown(tmp_path)
    assert answer.endswith("Unlabelled images added +10.00 points to labels alone.")
    assert parts["poster"].rows[0][2:] == ["50.00", "10.00", "20.00", "60.00"]
    assert "pseudo-labels" not in parts


def test_reports_import_no_pytorch():
    code = "import sys, twopfl_flwr.report.write; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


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
    dom = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=100
    ).stdout
    assert "<title>true,true,true,true,true</title>" in dom
    assert "&lt;img src=x onerror" in dom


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
