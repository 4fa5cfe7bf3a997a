"""Runs a job on a SuperLink: a deployment's, or a temporary one for a simulation."""

import logging
import re
import tempfile
from pathlib import Path

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.deploy.code import Code, installed
from twopfl_flwr.deploy.control import Control, connect
from twopfl_flwr.deploy.folders import ServerFolder
from twopfl_flwr.deploy.processes import running
from twopfl_flwr.deploy.server import reach
from twopfl_flwr.deploy.superlink import superlink_command
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.flower_internals import (
    Simulation,
    exception_message,
    is_flower_log,
    starts_traceback,
)
from twopfl_flwr.host import free_port
from twopfl_flwr.run.folder import resume_hint

log = logging.getLogger(__name__)
_OUR_ERROR = re.compile(r"\btwopfl_flwr[\w.]*\.[A-Z]\w+: ")


def deploy(settings: Settings) -> None:
    code = Code.of(settings.model_dump(mode="json"))
    with reach(ServerFolder(Path(settings.deployment))) as control:
        _follow(control, control.start(settings, code), settings)


def simulate(settings: Settings) -> None:
    from twopfl_flwr.learning.devices import process_share, select_devices

    nodes = Simulation(
        nodes=settings.protocol.clients,
        cpus_per_node=settings.threads,
        gpus_per_node=process_share(select_devices(settings.device), settings.workers),
    )
    with tempfile.TemporaryDirectory() as home:
        port, path = free_port(), Path(home, "superlink.log")
        secret = ServerFolder(Path(home)).secret()
        command = superlink_command(
            Path(home),
            secret,
            *("--simulation", "--insecure", "--host", "127.0.0.1", "--port", port),
            "--disable-runtime-dependency-installation",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Binds Ray to loopback.
        )
        with (
            path.open("w") as output,
            running(command, output) as superlink,
            connect(port, None, secret) as control,
        ):
            control.await_start(superlink, path)
            _follow(control, control.start(settings, installed(), nodes), settings)


def _follow(control: Control, run: int, settings: Settings) -> None:
    """Print the job's log until it ends. A TwopflError is shown without its traceback."""
    trace: list[str] = []
    finished = False
    try:
        for chunk in control.log(run):
            for line in chunk.splitlines(keepends=True):
                if trace or starts_traceback(line):
                    trace.append(line)
                elif not is_flower_log(line):
                    print(line, end="", flush=True)
        failure, finished = control.failure(run), True
    except KeyboardInterrupt:
        control.stop(run)
        raise
    finally:
        if not finished:
            log.info("%s", resume_hint(settings))
    if failure is None:
        return
    if any(map(_OUR_ERROR.search, trace)):
        raise TwopflError(exception_message(failure))
    raise TwopflError(f"The job ended early: {failure}\n{''.join(trace)}{resume_hint(settings)}")
