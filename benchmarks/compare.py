"""The same supervised FedAvg on twopfl and on each peer, in interleaved repeats."""

import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.harness import flwr_run, measure, print_table, spread, twopfl
from benchmarks.offline import ROOT

PEERS = ROOT / "benchmarks" / "peers"
LIBRARIES = ROOT / "benchmarks" / ".peers"
# Installed without dependencies, so that every system runs on the same PyTorch and NumPy.
PACKAGES = [
    "pfl==0.6.0",
    "blazefl==2.0.3",
    "multiprocess",
    "dill",
    "dp-accounting<0.6",
    "prv-accountant",
    "dm-tree",
    "wrapt",
]
TWEAKED, GRAPHED = "BlazeFL with our model tweaks", "plain loop with those and a CUDA graph"
SCRIPTS = {
    "plain loop": "plain_loop.py",
    "pfl": "with_pfl.py",
    "BlazeFL": "with_blazefl.py",
    TWEAKED: "with_blazefl.py",
    GRAPHED: "graphed_loop.py",
}
SYSTEMS = ["twopfl", "Flower", *SCRIPTS]
TEST_IMAGES = 1000
# By whether it is on a GPU: all the rounds, and the last few, which are timed.
ROUNDS, TIMED = {False: 3, True: 5}, {False: 2, True: 3}
GPU_THREADS = 2  # More only compete for the GIL.
STEPS = {"small": 30, "wide": 5}  # For each client and round, on a CPU.


def compare(dataset, scratch: Path, arguments) -> None:
    gpu = arguments.gpu
    if not LIBRARIES.exists():
        install = ["install", "--quiet", "--no-deps", "--ignore-requires-python", "--target"]
        subprocess.run([sys.executable, "-m", "pip", *install, LIBRARIES, *PACKAGES], check=True)
    left_out = [*arguments.without, *[GRAPHED] * (not gpu)]
    systems = [system for system in SYSTEMS if system not in left_out]
    for model in arguments.models:
        steps = 93 if gpu else STEPS[model]
        images, data = 10 * 64 * steps, scratch / f"{model}.npz"
        train, test = dataset.train[:images], dataset.test[:TEST_IMAGES]
        np.savez(
            data,
            train_images=train.images.pixels()[..., 0],
            train_labels=train.labels,
            test_images=test.images.pixels()[..., 0],
            test_labels=test.labels,
        )
        runs = defaultdict(list)
        for _ in range(arguments.repeats):
            for system in systems:
                run = _ours if system == "twopfl" else _peer
                seconds, round_seconds, accuracy = run(system, model, steps, data, gpu)
                runs[system].append((images / round_seconds, seconds, 100 * accuracy))
        print(f"{model}: {ROUNDS[gpu]} rounds of {images:,} images\n")
        _report(runs)


def _ours(system, model, steps, data, gpu):
    words = (
        "dataset=files method=ideal protocol.alpha=1e6 recipe=poster recipe.mixup=0 report=false "
        f"recipe.min_steps={steps} recipe.max_steps={steps} model={model} "
        f"rounds=[{ROUNDS[gpu]},0,0]"
    )
    job = twopfl([*words.split(), f"dataset.root={data}"], gpu=gpu)
    # Each of these rounds includes scoring the round before it.
    round_seconds = statistics.mean(record["seconds"] for record in job.rounds[-TIMED[gpu] :])
    return job.process.seconds, round_seconds, job.result["accuracy"]


def _peer(system, model, steps, data, gpu):
    job = {
        "model": model,
        "data": str(data),
        "rounds": ROUNDS[gpu],
        "device": "cuda" if gpu else "cpu",
        "tweaked": system in (TWEAKED, GRAPHED),
        "threads": GPU_THREADS if gpu else None,
    }
    if system == "Flower":
        command = flwr_run(PEERS, 10, gpu)
    else:
        command = [sys.executable, PEERS / SCRIPTS[system]]
    process = measure(
        command,
        BENCHMARK_JOB=json.dumps(job),
        PYTHONPATH="" if system == "Flower" else str(LIBRARIES),
        PFL_PYTORCH_DEVICE=job["device"],
    )
    marks = np.array(re.findall(r"ROUND (\d+\.\d+) ([\d.]+)", process.output), float)
    if len(marks) != ROUNDS[gpu]:
        raise SystemExit(f"{system} did not finish:\n{process.output}")
    return process.seconds, np.diff(marks[:, 0])[-TIMED[gpu] :].mean(), marks[-1, 1]


def _report(runs) -> None:
    our_rate, our_seconds, _ = np.median(runs["twopfl"], axis=0)
    rows = []
    for system, values in runs.items():
        rates, seconds, accuracies = zip(*values, strict=True)
        rows.append(
            [
                system,
                spread(rates),
                f"{our_rate / np.median(rates):.2f}×",
                spread(seconds, ".1f"),
                f"{np.median(seconds) / our_seconds:.2f}×",
                f"{np.median(accuracies):.1f}",
            ]
        )
    print_table(
        ["System", "Images/s", "twopfl's lead", "Whole process, s", "twopfl's lead", "Accuracy %"],
        rows,
    )
