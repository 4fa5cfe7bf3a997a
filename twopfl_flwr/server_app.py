"""The ServerApp, the same for every method and every engine."""

from pathlib import Path

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from twopfl_flwr.config.compose import compose, split_words
from twopfl_flwr.config.schema import Settings, user_path
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.run.folder import new_name
from twopfl_flwr.run.job import run_job

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """`twopfl run` hands over composed `settings`; `flwr run`, the user's `overrides`."""
    config = context.run_config
    if "settings" in config:
        settings = Settings.model_validate_json(str(config["settings"]))
    else:
        settings = _from_overrides(str(config["overrides"]))
    context.state["result"] = ConfigRecord({"json": run_job(grid, settings).model_dump_json()})


def _from_overrides(overrides: str) -> Settings:
    settings = compose(split_words(overrides))
    # Flower's SuperLink stays in the directory of the first run that it ever served.
    for key, path in (("out", settings.out), ("dataset.root", settings.dataset.root)):
        if path and not user_path(path).is_absolute():
            raise TwopflError(
                f"{key}={path} is relative, and `flwr run` does not know your directory. "
                "Give the absolute path."
            )
    return settings.but(out=settings.out or str(Path.home() / "twopfl-runs" / new_name(settings)))
