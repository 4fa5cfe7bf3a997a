"""Runs the ServerApp and the ClientApp in this process, without Ray."""

from contextlib import closing

from flwr.app import Context, RecordDict

from twopfl_flwr import client_app, server_app
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.sources import forget_data
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.errors import explained_memory_errors
from twopfl_flwr.learning.devices import default_workers, select_devices


def run_locally(settings: Settings, reread: bool) -> None:
    if reread:
        forget_data()
    nodes = settings.protocol.clients
    workers = settings.workers or default_workers(select_devices(settings.device), settings.threads)
    with explained_memory_errors(), closing(LocalGrid(client_app.app, nodes, workers)) as grid:
        context = Context(
            grid.run.run_id, 0, {}, RecordDict(), {"settings": settings.model_dump_json()}
        )
        server_app.app(grid, context)
