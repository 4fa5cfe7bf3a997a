"""Keeps Flower and Ray on this machine, for the benchmarks and the tests."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from twopfl_flwr.host import free_port

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent


@contextmanager
def flower_environment() -> Iterator[dict[str, str]]:
    """A private Flower that talks to 127.0.0.1 only. Its SuperLink is stopped afterwards."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks cloud metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            yield os.environ | {
                "HOME": home,
                "FLWR_HOME": f"{home}/.flwr",
                "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
                "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
                "FLWR_TELEMETRY_ENABLED": "0",
                "FLWR_DISABLE_UPDATE_CHECK": "1",
                "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            }
        finally:
            started = processes_of(home)
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=2)


def processes_of(home: str) -> list[psutil.Process]:
    """Flower detaches its SuperLink, so our processes are known by their private HOME."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("HOME") == home
    ]
