"""Runs the checks one after another, and prints a line for each."""

import gc
import io
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch

from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.gpu_check import jobs, steps
from twopfl_flwr.gpu_check.bench import Bench
from twopfl_flwr.learning.devices import describe, prepare_thread, select_devices

Check = Callable[[], str]  # Returns what it measured, or raises.


def run_checks(device: str) -> None:
    started, bench = time.perf_counter(), Bench(select_devices(device))
    prepare_thread(1)
    print(f"PyTorch {torch.__version__} on {describe(bench.devices)}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        checks = _checks(bench, device, Path(folder))
        failed = [name for name, check in checks.items() if not _passes(name, check)]
    if failed:
        raise TwopflError(
            f"These checks failed: {listing(failed)}. Train with device=cpu, and report the "
            "lines above."
        )
    print(f"All {len(checks)} checks passed in {time.perf_counter() - started:.0f} s.")


def _checks(bench: Bench, device: str, folder: Path) -> dict[str, Check]:
    checks: dict[str, Check] = {
        name: partial(steps.replay, bench, spec) for name, spec in bench.models().items()
    }
    if bench.on_gpu:
        checks["dropout"] = partial(steps.dropout, bench)
        checks["fallback"] = partial(steps.fallback, bench)
    return checks | {
        "bfloat16": partial(steps.bfloat16, bench),
        "custom model": partial(steps.custom_model, bench),
        "enlarged inference": partial(steps.enlarged_inference, bench),
        "workers": partial(steps.workers, bench),
        # Last, because a job keeps its trainers, and streams are few enough to be used twice.
        "job": partial(jobs.job, bench, device, folder),
        "predict": partial(jobs.predict, device, folder),
    }


def _passes(name: str, check: Check) -> bool:
    gc.collect()  # Freeing a graph frees its stream's workspaces, so it must not happen midway.
    started, output, passed = time.perf_counter(), io.StringIO(), False
    try:
        with redirect_stdout(output):
            detail, passed = check(), True
    except TwopflError as error:
        detail = f"{error}\n{output.getvalue()}"
    except Exception:  # The later checks still say how much else works.
        detail = f"\n{output.getvalue()}{traceback.format_exc()}"
    verdict, seconds = "ok" if passed else "FAILED", time.perf_counter() - started
    print(f"{verdict:6} {name:18} {seconds:5.1f} s  {detail}".rstrip(), flush=True)
    return passed
