"""What a run leaves with a site: the model, its guesses, and a list of images to label next."""

import hashlib
import itertools
import logging
import os
from pathlib import Path

from filelock import FileLock

from twopfl_flwr.adaptation.stored import Adaptation
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.catalogue import OFFERED
from twopfl_flwr.data.columns import LIST_NAME
from twopfl_flwr.data.local import Site
from twopfl_flwr.data.predictions import Predictions
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.data.sheets import LIST_COLUMNS, as_csv
from twopfl_flwr.layout import MODEL, SUGGESTIONS
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.label_next import rank
from twopfl_flwr.learning.network import Network
from twopfl_flwr.methods.parts.pseudo_labels import refine
from twopfl_flwr.seeding import generator
from twopfl_flwr.storage import explained, write_whole

log = logging.getLogger(__name__)


def keep_model(
    folder: Path, network: Network, site: Site, settings: Settings, adaptation: Adaptation | None
) -> None:
    """This copy carries the site's own scale and adaptation."""
    own = {site.name: site.data.own_scale} if site.data.own_scale else {}
    scales = ModelScales.of(own, settings.dataset.common_scale, per_image=settings.dataset.format_1)
    adaptations = {site.name: adaptation} if adaptation else {}
    write_whole(
        folder / MODEL, model_file.serialise(network, site.data.classes, scales, adaptations)
    )


def keep_advice(folder: Path, network: Network, site: Site, settings: Settings) -> None:
    images, classes = site.unlabelled, site.data.classes
    if not len(images):
        return
    logits, features = network.infer(images)
    probabilities = refine(logits, features, settings.recipe.labelling).cpu().numpy()
    ranking = rank(logits.softmax(1).cpu(), features.cpu(), generator(settings.seed, "label-next"))
    suggestions = Predictions(images.names(), classes, probabilities)
    write_whole(folder / SUGGESTIONS, suggestions.as_csv())
    files, guesses = suggestions.files, suggestions.labels

    # Beside the images, the next run finds it by itself.
    home = site.data.folder or folder
    # A baseline is run to compare with, and must not replace the list of the method in use.
    yields = not _uses_all_images(settings) and any(home.glob(f"{LIST_NAME}*.csv"))
    place = home if os.access(home, os.W_OK) and not yields else folder
    wanted = as_csv(LIST_COLUMNS, ((files[row], "", guesses[row]) for row in ranking))
    # The jobs of a sweep may end together.
    with explained(place), FileLock(place / f".{LIST_NAME}.lock"):
        path = place / _free_name({home, place})
        write_whole(path, wanted)
        write_whole(_receipt(path), hashlib.sha256(wanted).digest())
        write_whole(place / OFFERED, "\n".join(classes).encode(errors="replace"))
    log.info("Suggested labels: %s\nImages to label next: %s", folder / SUGGESTIONS, path)


def _uses_all_images(settings: Settings) -> bool:
    return settings.method.uses_unlabelled and "III" in settings.method.types


def _free_name(folders: set[Path]) -> str:
    """Only a list that is just as we wrote it is ever overwritten."""
    later = (f"{LIST_NAME}-{number}.csv" for number in itertools.count(2))
    names = itertools.chain([f"{LIST_NAME}.csv"], later)
    return next(name for name in names if all(_is_free(folder / name) for folder in folders))


def _is_free(path: Path) -> bool:
    if not path.exists():
        return True
    receipt = _receipt(path)
    return receipt.exists() and receipt.read_bytes() == hashlib.sha256(path.read_bytes()).digest()


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")
