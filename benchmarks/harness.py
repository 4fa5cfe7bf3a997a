"""Runs a command as a user would, and measures it from outside."""

import json
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.offline import BIN, ROOT, flower_environment, processes_of


@dataclass
class Measurement:
    seconds: float
    peak_mb: float
    output: str


def measure(command: Sequence[object], **variables: str) -> Measurement:
    """Peak memory is the processes' summed proportional set size, sampled every second."""
    words = [str(word) for word in command]
    with flower_environment() as environment, tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(words, env=environment | variables, stdout=log, stderr=log)
        watched = psutil.Process(process.pid)
        while True:
            with suppress(psutil.TimeoutExpired):
                status = watched.wait(1)
                break
            with suppress(psutil.NoSuchProcess):
                members = processes_of(environment["HOME"])
                peak = max(peak, sum(member.memory_full_info().pss for member in members))
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{shlex.join(words)} failed:\n{output}")
    return Measurement(seconds, peak / 2**20, output)


def flwr_run(app: Path, nodes: int, gpu: bool, *options: str) -> list[object]:
    federation = f"num-supernodes={nodes} client-resources-num-cpus=1"
    federation += " client-resources-num-gpus=0.1" if gpu else ""
    return [BIN / "flwr", "run", app, "--stream", "--federation-config", federation, *options]


@dataclass
class Job:
    process: Measurement
    result: dict
    rounds: list[dict]


def twopfl(words: Sequence[str], engine: str = "twopfl run", gpu: bool = False) -> Job:
    with tempfile.TemporaryDirectory() as out:
        words = [*words, f"out={out}", f"device={'auto' if gpu else 'cpu'}"]
        if engine == "twopfl run":
            process = measure([BIN / "twopfl", "run", *words])
        else:
            process = measure(flwr_run(ROOT, 10, gpu, "-c", f"overrides='{' '.join(words)}'"))
        if not Path(out, "result.json").exists():
            raise SystemExit(process.output)
        result = json.loads(Path(out, "result.json").read_text())
        rounds = list(map(json.loads, Path(out, "rounds.jsonl").read_text().splitlines()))
    return Job(process, result, rounds)


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    """The median and, if there are several, the range."""
    middle = format(statistics.median(values), form)
    return f"{middle} ({min(values):{form}}–{max(values):{form}})" if len(values) > 1 else middle


def percent(shares: Sequence[float]) -> str:
    mean = f"{100 * statistics.mean(shares):.2f}"
    return f"{mean} ± {100 * statistics.stdev(shares):.2f}" if len(shares) > 1 else mean


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
