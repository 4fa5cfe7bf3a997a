"""The ServerApp, the same for every method and every engine."""

import os
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from twopfl_flwr.config.compose import compose, split_words
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.deploy.folders import FOLDER_VARIABLE, ServerFolder
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import user_path
from twopfl_flwr.run.folder import with_absolute_paths
from twopfl_flwr.run.job import run_job

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """`twopfl run` hands over composed `settings`; `flwr run`, the user's `overrides`."""
    config = context.run_config
    # Set by `twopfl deploy server`, whose SuperLink starts this process.
    home = os.environ.get(FOLDER_VARIABLE)
    if "settings" in config:
        settings = Settings.model_validate_json(str(config["settings"]))
    else:
        settings = _from_overrides(str(config["overrides"]), home)
    if not home:
        run_job(grid, settings)
        return

    from twopfl_flwr.deploy.signing_grid import SigningGrid
    from twopfl_flwr.deploy.watchdog import watchdog

    folder = ServerFolder(Path(home))
    with watchdog(folder, context.run_id):
        run_job(SigningGrid(grid, folder, settings), settings, folder.nodes)


def _from_overrides(overrides: str, home: str | None) -> Settings:
    settings = compose([*split_words(overrides), *(["engine=deployment"] if home else [])])
    dataset = settings.dataset
    # Flower's SuperLink stays in the directory of the first run that it ever served.
    for key, path in (
        ("out", settings.out),
        ("init", settings.init),
        ("dataset.root", dataset.root),
        ("dataset.test", dataset.test),
    ):
        if path and not user_path(path).is_absolute():
            raise TwopflError(
                f"{key}={path} is relative, and `flwr run` does not know your directory. "
                "Give the absolute path."
            )
    if home:
        return with_absolute_paths(settings.but(deployment=home), Path(home, "runs"))
    return with_absolute_paths(settings, Path.home() / "twopfl-runs")
