"""Runs the ServerApp and the ClientApp in this process, without Ray."""

from contextlib import closing

from flwr.app import Context, RecordDict

from twopfl_flwr import client_app, server_app
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.learning.devices import default_workers, select_devices


def run_locally(settings: Settings) -> None:
    devices = select_devices(settings.device)
    workers = settings.workers or default_workers(devices, settings.threads)
    # A sweep's next job reuses the trainers, and new threads would each add a cuBLAS workspace.
    on_gpu = devices[0].type == "cuda"
    grid = LocalGrid(client_app.app, settings.protocol.clients, workers, keep_threads=on_gpu)
    with closing(grid):
        context = Context(
            grid.run.run_id, 0, {}, RecordDict(), {"settings": settings.model_dump_json()}
        )
        server_app.app(grid, context)
