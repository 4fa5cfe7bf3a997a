"""Hands a job to the engine that its settings name."""

from pathlib import Path

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.host import require_posix
from twopfl_flwr.run.folder import RunFolder, with_absolute_paths


def launch(settings: Settings) -> Path:
    """Run a job on the data as it now is on disk, and return the run's folder."""
    from twopfl_flwr.data.sources import forget_data

    forget_data()
    return dispatch(settings)


def dispatch(settings: Settings) -> Path:
    """As `launch`, but reuses any data that this process has loaded, as a sweep's jobs do."""
    if settings.engine != "local":
        require_posix(f"engine={settings.engine}", ", or simulate with engine=local")
    settings = with_absolute_paths(settings)
    if settings.dataset.source == "sites" and settings.engine == "deployment":
        settings.dataset.declared()
    elif settings.dataset.source == "sites":
        from twopfl_flwr.data.sites import site_paths

        clients = len(site_paths(settings.dataset))
        settings = settings.but(protocol=settings.protocol.but(clients=clients))
    folder = RunFolder(settings)  # Refuses before anything slow is imported.

    if settings.engine == "local":
        from twopfl_flwr.engine.local import run_locally

        run_locally(settings)
    else:
        from twopfl_flwr.engine import remote

        (remote.deploy if settings.engine == "deployment" else remote.simulate)(settings)
    return folder.path
