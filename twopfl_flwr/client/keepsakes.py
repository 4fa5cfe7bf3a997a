"""What a run leaves with a site: the model, its guesses, and a list of images to label next."""

import itertools
import logging
import os
from pathlib import Path

from twopfl_flwr.client.site import Site
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.catalogue import LIST_NAME
from twopfl_flwr.data.sheets import GUESS_COLUMNS, as_csv, read_sheet
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import MODEL, SUGGESTIONS
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.advice import advise
from twopfl_flwr.learning.network import Network
from twopfl_flwr.storage import write_whole

log = logging.getLogger(__name__)


def keep_model(folder: Path, network: Network, site: Site) -> None:
    write_whole(folder / MODEL, model_file.serialise(network, site.data.classes))


def keep_advice(folder: Path, network: Network, site: Site, settings: Settings) -> None:
    images, classes = site.unlabelled, site.data.classes
    if not len(images):
        return
    advice, files = (
        advise(network, images, settings.recipe.labelling, settings.seed),
        images.names(),
    )
    guesses = [classes[guess] for guess in advice.guesses]
    rows = zip(files, guesses, (f"{share:.4f}" for share in advice.confidences), strict=True)
    write_whole(folder / SUGGESTIONS, as_csv(GUESS_COLUMNS, rows))

    # Beside the images, the next run finds it by itself.
    home = site.data.folder
    path = _free_list(home if home and os.access(home, os.W_OK) else folder)
    wanted = ((files[row], "", guesses[row]) for row in advice.label_next)
    write_whole(path, as_csv(["file", "label", "suggestion"], wanted))
    log.info("Suggested labels: %s\nImages to label next: %s", folder / SUGGESTIONS, path)


def _free_list(folder: Path) -> Path:
    """A list in which anything has been filled in is never overwritten."""
    names = (f"{LIST_NAME}-{number}.csv" for number in itertools.count(2))
    paths = (folder / name for name in itertools.chain([f"{LIST_NAME}.csv"], names))
    return next(path for path in paths if not path.exists() or _is_blank(path))


def _is_blank(path: Path) -> bool:
    try:
        rows = read_sheet(path)
    except TwopflError:
        return False
    return rows is not None and not any(row.label or row.group for row in rows)
