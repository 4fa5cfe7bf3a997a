import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.colors import to_hex
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.conftest import BRIEF, Finished
from tests.folders import class_folders, save
from twopfl_flwr.config import saved
from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.schema import MethodSettings, OperatingPoint
from twopfl_flwr.engine.launch import launch
from twopfl_flwr.engine.sweep import sweep as run_sweep
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.evaluation import intervals
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.outcomes import FORMAT, Calibration, PrivacyResult, RoundResult
from twopfl_flwr.report import counts, drawing, groups, model_card, one_run, sweep
from twopfl_flwr.report.price import labels_needed
from twopfl_flwr.report.runs import find_runs, read_run
from twopfl_flwr.report.tables import Table, as_markdown
from twopfl_flwr.report.write import write_report

HOSTILE = "<img src=x onerror=document.write(6*7)> $\\frac{a$ & 50%"


TEMPLATE = Finished(Path(__file__).parent / "format_1/finished")
composed = cache(lambda *words: compose(words))


def rival(name, target="rivals.Method", **arguments):
    return MethodSettings(name=name, reveal_labels=False, target=target, arguments=arguments)


def scored(accuracy, images):
    right = accuracy * images
    found = intervals.proportion(np.array([images, images, right, images, right, right]))
    return {"accuracy": accuracy, "accuracy_interval": found.interval}


def invent(
    parent,
    method,
    curve,
    *words,
    seed=0,
    cpu=1.0,
    phases=None,
    ratio=0.5,
    labels=100,
    images=10_000,
    **changes,
):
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
        first.but(round=number, phase=phase, cpu_seconds=cpu, **scored(accuracy, images)).but(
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
    result = result.but(format=FORMAT, scored_on="test set", phases=ends, sites=sites)
    result = result.but(images=images, **scored(curve[-1], images)).but(**changes)
    (folder / "result.json").write_text(result.model_dump_json())
    return folder


def shown(folder):
    """A sweep's opening, and its tables and figures by name."""
    page = sweep.page(*find_runs(folder))
    return page.text, page.named()


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    """The one real run. Its last site has other pictures, and no labels."""
    folder = tmp_path_factory.mktemp("hospitals")
    data, rng = folder / "data", np.random.default_rng(0)
    for seed, site in enumerate(("north", "south")):
        class_folders(data / site, 40, ("dark", "light"), seed=100 * seed)
        (data / site / "dark").rename(data / site / HOSTILE)
    for number in range(40):
        save(data / f"west {HOSTILE}/{number}.png", 255 * rng.integers(2, size=(8, 8), dtype="u1"))
    words = [*BRIEF, "dataset=sites", f"dataset.root={data}", "recipe.hold_out=0.3", "report=true"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWOPFL_CACHE", str(folder / "cache"))
        extras = ["rounds=[2,1,0]", "compare=true", "tensorboard=true"]
        trained = launch(compose([*words, *extras, f"out={folder}/trained"]))
        again = launch(
            compose([*words, "rounds=[0,0,0]", f"init={trained}", f"out={folder}/again"])
        )
    return SimpleNamespace(run=read_run(trained), score_only=read_run(again))


def with_result(run, **changes):
    return replace(run, result=run.result.but(**changes))


def card_of(run, **options):
    return model_card.write(run.settings, run.result, (8, 8, 1), **options)


def test_a_run_says_how_good_where_and_where_not(hospitals):
    page, result = one_run.page(hospitals.run), hospitals.run.result
    low, high = result.accuracy_interval
    assert page.answer == (
        f"Accuracy {result.accuracy:.2%} (95% interval {low:.1%} to {high:.1%}) on 48 images at "
        f"north, south. Not measured at west {HOSTILE}."
    )
    (warning,) = page.warnings
    assert warning.startswith(f"At west {HOSTILE}, ")
    assert "Do not use the model there" in warning

    parts = page.named()
    west, north, _ = parts["sites"].rows
    assert west == [f"west {HOSTILE}", "III", "0", "40", "0", "not measured", "–"]
    assert north[:5] == ["north", "I", "80", "0", "24"]
    west, north, _ = parts["joining"].rows
    assert west[1] == "not measured"
    assert [cell.partition(":")[0] for cell in north[3::2]] == ["cannot tell"] * 2
    by_site = parts["classes-by-site"].rows
    assert [row[:3] for row in by_site] == [
        [site, name, "12"] for site in ("north", "south") for name in result.classes
    ]
    cells = [
        *parts["scores"].rows[0][1:],
        *(c for row in by_site for c in row[3:]),
        north[2],
        north[4],
    ]
    assert all(re.fullmatch(r"[\d.]+ \([\d.]+–[\d.]+\)", cell) for cell in cells)


def test_phi_is_a_fraction_and_tensorboard_has_the_curve(hospitals):
    run = hospitals.run
    parts = one_run.page(run).named()
    assert ["φ", *(f"{p.threshold:.2f}" for p in run.result.phases)] in parts["phases"].rows
    (phi,) = [axes for axes in parts["pseudo-labels"].figure.axes if axes.get_ylabel() == "φ"]
    assert list(phi.lines[0].get_ydata()) == [run.rounds[-1].threshold]
    curve = EventAccumulator(str(run.folder)).Reload().Scalars("accuracy")
    assert [point.value for point in curve] == pytest.approx([r.accuracy for r in run.rounds])


def test_calibration_leaves_out_points_of_few_images(hospitals):
    bins = Calibration(images=[2, 0, 40], correct=[0, 0, 30], promised=[0.6, 0, 36])
    (plot,) = counts.calibration(hospitals.run.result.but(calibration=bins))
    assert plot.figure.axes[0].lines[-1].get_xydata().tolist() == [[90, 75]]


def test_the_operating_point_comes_with_its_aim_and_its_scores(hospitals):
    run = with_result(hospitals.run, decision=Decision(positive="light", threshold=0.25))
    aim = OperatingPoint(positive="light", sensitivity=0.95)
    (remark,) = one_run.page(replace(run, settings=run.settings.but(operating_point=aim))).remarks
    assert "for 95% sensitivity. An image is called light from a probability of 0.25" in remark
    assert f"gives sensitivity {run.result.by_class[1].sensitivity:.2%} (95% interval" in remark


def test_many_warned_sites_are_named_in_the_first_warning(hospitals):
    west = hospitals.run.result.sites[-1]
    sites = [west.but(name=name, warnings=[f"At {name}."]) for name in "abcde"]
    run = with_result(hospitals.run, sites=sites, warnings=["At a.", "Of all."])
    first, *rest = one_run.page(run).warnings
    assert first.startswith("Do not use the model at a, b, c, d, e ")
    assert rest == ["Of all.", *(f"At {name}." for name in "abcde")]


def test_a_run_that_only_scores_has_no_training(hospitals):
    page = one_run.page(hospitals.score_only)
    assert page.answer == hospitals.run.result.headline
    assert "Do not use the model there" in page.warnings[0]
    assert not {"accuracy", "phases", "cost"} & set(page.named())


def test_format_1_says_where_it_was_measured_and_supports_no_comparison(tmp_path):
    page = one_run.page(read_run(TEMPLATE.folder))
    assert page.answer == "Accuracy 100.00% on 8 images at north, south. Not measured at east."
    assert "recorded no intervals" in page.text
    for method, accuracy in (("2pfl", 0.9), ("labels-only", 0.5)):
        invent(tmp_path, method, [accuracy], format=1, accuracy_interval=None)
    assert "Cannot tell whether unlabelled images helped" in shown(tmp_path)[0]


def test_an_unfinished_run_gives_no_score(tmp_path):
    folder = invent(tmp_path, "2pfl", [0.5])
    (folder / "result.json").unlink()
    with (folder / "rounds.jsonl").open("a") as file:
        file.write('{"round": 2, "ro')
    assert write_report(folder).answer.endswith("after 1 of 6 rounds. It has no final score.")


def hidden(site):
    scores = ("accuracy", "accuracy_interval", "balanced_accuracy", "balanced_accuracy_interval")
    unknown = dict.fromkeys(["labels_by_class", "unlabelled", "scored_on", "comparison", *scores])
    return site.but(**unknown, by_class=[])


def test_a_private_run_shows_only_what_the_server_knows(hospitals):
    privacy = PrivacyResult(
        secure_aggregation=True,
        epsilon=2.987,
        delta=1e-5,
        rounds_with_few_contributors=[1, 3],
        notes=["Calibration is <off>."],
    )
    run = with_result(
        hospitals.run,
        **dict.fromkeys(["macro_f1", "auc", "calibration_error", "calibration"]),
        confusion=[],
        by_class=[],
        sites=list(map(hidden, hospitals.run.result.sites)),
        measured_at=["north"],
        privacy=privacy,
    )
    page = one_run.page(run)
    parts = page.named()
    assert parts["scores"].header == ["Images", "Accuracy", "Balanced accuracy"]
    assert parts["scores"].rows[0][0] == "48"
    assert [row[2:6] for row in parts["sites"].rows] == [
        ["masked", "masked", "0", "not measured"],
        ["masked", "masked", "masked", "only in the total"],
        ["masked", "masked", "masked", "not shared"],
    ]
    assert not {"classes", "roc", "confusion", "calibration", "joining"} & set(parts)
    html, card = page.html().decode(), card_of(run)
    for said in ("Privacy", "secure aggregation", "in rounds 1, 3,", "ε = 2.987, at δ = 1e-05"):
        assert said in html
        assert said in card
    assert "Calibration is &lt;off&gt;." in html
    assert "| north | masked | masked | masked |" in card
    assert "Privacy" not in (hospitals.run.folder / "report.html").read_text()


def test_a_run_without_a_score_says_so_and_keeps_its_warnings(hospitals):
    sites = list(map(hidden, hospitals.run.result.sites))
    run = with_result(hospitals.run, accuracy=None, confusion=[], by_class=[], sites=sites)
    page = one_run.page(run)
    assert "not measured at any site" in page.answer
    assert "not measured at any site" in card_of(run)
    assert page.warnings == run.result.warnings
    assert "scores" not in page.named()
    assert "has no score, and is left out" in sweep.page([run], []).notes[0]


def test_the_model_card_has_the_run_and_a_sites_copy_no_other_sites_figures(hospitals):
    run = hospitals.run
    card = (run.folder / "model-card.md").read_text()
    model = hashlib.sha256((run.folder / "model.safetensors").read_bytes()).hexdigest()
    for said in (run.result.headline, *run.result.warnings, "resized to 8×8", "torch: ", model):
        assert as_markdown(said) in card
    assert "| south | 40 | 40 | 0 |" in card
    own = card_of(run, for_site="north")
    assert "| north | 40 | 40 | 0 |\n| All sites | 80 | 80 | 40 |" in own
    assert "| south" not in own
    assert "Warning" not in own


@pytest.mark.needs("chromium")
def test_the_first_screen_tells_where_not_to_use_the_model_and_no_name_runs(hospitals, tmp_path):
    # The page allows no script, so a copy without that rule is asked what the browser made of it.
    page = re.sub("<meta http-equiv[^>]*>", "", (hospitals.run.folder / "report.html").read_text())
    probe = """onload = () => document.title = JSON.stringify({
        width: innerWidth,
        bottoms: ["#answer", "#warnings", "table"].map(
            name => document.querySelector(name).getBoundingClientRect().bottom),
        flagged: document.querySelector(".flagged td").textContent.length,
        figures: [...document.images].map(image => image.naturalWidth > 0),
        curves: document.querySelectorAll("td svg").length,
        settings: document.body.innerText.includes("recipe.hold_out"),
    })"""
    (tmp_path / "page.html").write_text(f"{page}<script>{probe}</script>")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=1280,720"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    dom = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=100
    ).stdout
    seen = json.loads(re.search("<title>(.*?)</title>", dom)[1])
    assert seen["width"] == 1280
    assert max(seen["bottoms"]) < 720
    assert seen["flagged"] == len(f"west {HOSTILE}")
    assert seen["figures"] == [True] * 6
    assert seen["curves"] == 6  # Two classes, over all sites and at each of two.
    assert not seen["settings"]
    assert "recipe.hold_out</td>" in page


@pytest.mark.parametrize(
    ("images", "own", "alone", "finding"),
    [
        (19, [18 / 19], [16 / 19], "Cannot tell whether unlabelled images helped"),
        (10_000, [0.9], [0.8], "Unlabelled images added 10.0 points (95% interval 9.0 to 11.0)"),
        (10_000, [0.8], [0.9], "Unlabelled images cost 10.0 points"),
        (10_000, [0.9, 0.7, 0.8], [0.85, 0.65, 0.75], "Unlabelled images added 5.0 points"),
        (10_000, [0.9, 0.7, 0.8], [0.75, 0.75, 0.75], "Cannot tell"),
        (19, [18 / 19] * 10, [16 / 19] * 10, "Cannot tell"),  # Seeds share their test images.
    ],
)
def test_a_gain_is_claimed_only_if_its_interval_excludes_zero(
    tmp_path, images, own, alone, finding
):
    for method, accuracies in (("labels-only", alone), ("2pfl", own)):
        for seed, accuracy in enumerate(accuracies):
            folder = invent(tmp_path, method, [accuracy], seed=seed, images=images)
    assert finding in shown(tmp_path)[0]
    if len(own) == 1:
        assert finding in one_run.page(read_run(folder)).text


def test_scores_at_different_sites_are_not_compared_and_a_sweep_tells_of_warnings(tmp_path):
    invent(tmp_path, "labels-only", [0.5], measured_at=["north", "south"])
    invent(
        tmp_path, "2pfl", [0.9], measured_at=["north"], not_measured=["south"], warnings=["Bad."]
    )
    opening, parts = shown(tmp_path)
    assert parts["gains"].rows[0][-1] == "cannot tell: +40.0 (no interval)"
    assert "Not measured at south, in some runs." in opening
    assert "There are warnings in 1 of 2 runs" in opening
    assert parts["warnings"].rows == [["method=2pfl", "0", "Bad."]]


def test_methods_are_compared_seed_by_seed_and_in_cpu_time(tmp_path):
    for seed in range(3):
        invent(tmp_path, "2pfl", [0.5, 0.7, 0.85, 0.85][: 4 - seed // 2], seed=seed)
        invent(tmp_path, rival("fixmatch"), [0.1, 0.8], seed=seed, cpu=8.0)
    invent(tmp_path, rival("sage"), [0.1, 0.95], seed=5, cpu=2.0)
    invent(tmp_path, "labels-only", [0.1, 0.848], cpu=None)
    assert [row[1:] for row in shown(tmp_path)[1]["comparison"].rows] == [
        ["2pfl", "85.0 (84.3–85.7)", "reference", "–", "3.7", "–", "–"],
        [
            *("fixmatch", "80.0 (79.2–80.8)", "worse: -5.0 (-6.1 to -3.9)"),
            *("3", "16.0", "3.0", "less: 19%"),
        ],
        ["sage", "95.0 (94.6–95.4)", "better: +10.0 (+9.2 to +10.8)", "0", "4.0", "never", "–"],
        [
            *("labels-only", "84.8 (84.1–85.5)", "cannot tell: -0.2 (-1.2 to +0.8)"),
            *("1", "–", "3.0 (3.0 or more)", "–"),
        ],
    ]


def test_the_reference_is_the_configured_default_or_else_the_first_method(tmp_path, monkeypatch):
    for method in ("labels-only", rival("sage"), rival("cbafed")):
        invent(tmp_path, method, [0.5, 0.6], cpu=None)
    parts = shown(tmp_path)[1]
    assert parts["comparison"].rows[0][1:4] == ["cbafed", "60.0 (59.0–61.0)", "reference"]
    assert "accuracy-by-cpu-time" not in parts
    (tmp_path / "config.yaml").write_text("defaults: [_self_, method: sage]")
    monkeypatch.setattr(groups, "CONF_DIR", tmp_path)
    assert shown(tmp_path)[1]["comparison"].rows[0][1:4] == [
        "sage",
        "60.0 (59.0–61.0)",
        "reference",
    ]


def test_a_dozen_methods_stay_apart_and_keep_their_colours(tmp_path):
    methods = {f"_own.{name}": rival("custom", f"_own.{name}") for name in "AB"}
    methods |= {f"sage x={x}": rival("sage", x=x, same=1) for x in (*range(2, 11), HOSTILE)}
    for labels, accuracy in ((10, 0.8), (1000, 0.98)):
        for method in methods.values():
            invent(tmp_path, method, [0.5, accuracy], f"protocol.labels={labels}", labels=labels)
    invent(tmp_path, "ideal", [0.5, 0.9])
    with drawing.style():
        answer, parts = shown(tmp_path)
    assert "_own.A, about 100 (" in answer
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
    assert "pseudo-labels" not in one_run.page(read_run(folder)).named()
    answer, parts = shown(tmp_path)
    assert answer.startswith("own.Consistency reached 60.00%")
    assert parts["poster"].rows[0][2:] == ["50.0", "10.0", "20.0", "60.0"]
    assert "pseudo-labels" not in parts


def test_reports_import_no_pytorch():
    code = "import sys, twopfl_flwr.report.write; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_price_of_labelling_averages_seeds_and_nothing_else(tmp_path, twopfl):
    folder = tmp_path / "sweep"
    scores = {"2pfl": (0.96, 0.98, 0.99), "labels-only": (0.8, 0.9, 0.97)}
    for seed, shift in enumerate((-0.001, 0, 0.001)):
        for method, accuracies in scores.items():
            for labels, accuracy in zip((10, 100, 1000), accuracies, strict=True):
                budget = f"protocol.labels={labels}"
                invent(folder, method, [accuracy + shift], budget, seed=seed, labels=labels)
        invent(folder, "ideal", [0.99 + shift], seed=seed, labels=5000)
    invent(folder, "2pfl", [0.5], "protocol.labels=10", "recipe.mixup=0", labels=10)
    damaged = invent(folder, "2pfl", [0.5]) / "result.json"
    damaged.write_text("{")

    reported = twopfl("report", folder, "--export")
    assert reported.returncode == 1
    assert f"{damaged} is damaged" in reported.stderr
    assert re.search(r"2pfl, about 100 \(\d+ to \d+\); labels-only, over 1,000", reported.stdout)
    table = (folder / "figures/results.md").read_text()
    covered = "10 | 10,000 images in the test set"
    assert f"labels=10 recipe.mixup=0.4 | 0, 1, 2 | {covered} | 96.0 (95.5–96.5) | 0.10" in table
    assert f"recipe.mixup=0 | 0 | {covered} | 50.0 (49.0–51.0) | – |" in table
    assert (folder / "figures/comparison.tex").read_text().startswith("\\begin{tabular}")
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


def test_an_experiment_ends_with_its_report_and_a_run_repeats_from_its_folder(
    twopfl, tmp_path, capsys
):
    words = ["experiment=label-budget", "protocol.labels=30,90", "protocol.clients=3", "seed=0"]
    words += [word for word in BRIEF if not word.startswith(("report", "rounds"))]
    run_sweep([*words, "rounds=[1,1,0]", f"out={tmp_path}/s"])
    assert "Labels needed to come within one point of that: 2pfl, " in capsys.readouterr().out
    assert "The price of labelling" in (tmp_path / "s/report.html").read_text()

    first = Finished(next(tmp_path.glob("s/*method=2pfl*")))
    assert twopfl("run", "--from", first.folder, "out=again", "report=false").returncode == 0
    assert Finished(tmp_path / "again").model == first.model
    assert {"torch", "flwr", "cores", "device"} <= set(first.result.environment)
