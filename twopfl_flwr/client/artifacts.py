"""What a run leaves with a site: the model, its guesses, and a list of images to label next."""

import hashlib
import itertools
import json
import logging
import os
from pathlib import Path

import numpy as np

from twopfl_flwr.adaptation.site import Look
from twopfl_flwr.adaptation.stored import Adaptation
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data import lists
from twopfl_flwr.data.holdout import evaluation_split
from twopfl_flwr.data.lists import LIST_NAME, OFFERED
from twopfl_flwr.data.local import Site
from twopfl_flwr.data.predictions import Predictions
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.data.sheets import LIST_COLUMNS, SCORING, TRAINING, as_csv
from twopfl_flwr.evaluation.familiarity import Familiarity
from twopfl_flwr.layout import CARD, MODEL, SUGGESTIONS, TRAINED_ON
from twopfl_flwr.learning import label_next, model_file
from twopfl_flwr.learning.model_file import Usage
from twopfl_flwr.learning.network import Network
from twopfl_flwr.methods.parts.pseudo_labels import refine
from twopfl_flwr.report import model_card
from twopfl_flwr.seeding import generator
from twopfl_flwr.storage import explained, write_whole

log = logging.getLogger(__name__)


def keep_model(
    folder: Path,
    network: Network,
    site: Site,
    settings: Settings,
    adaptation: Adaptation | None,
    usage: Usage,
    card: str,
) -> None:
    """This copy carries the site's own scale and adaptation."""
    own = {site.name: site.data.own_scale} if site.data.own_scale else {}
    scales = ModelScales.of(own, settings.dataset.common_scale, per_image=settings.dataset.format_1)
    adaptations = {site.name: adaptation} if adaptation else {}
    content = model_file.serialise(network, site.data.classes, scales, usage, settings, adaptations)
    write_whole(folder / MODEL, content)
    if site.data.folder:
        write_whole(folder / TRAINED_ON, os.fsencode(site.data.folder.resolve()))
    write_whole(folder / CARD, model_card.with_hash(card, content))


def keep_advice(
    folder: Path, network: Network, site: Site, settings: Settings, usage: Usage, look: Look
) -> None:
    images, classes = site.unlabelled, site.data.classes
    if not len(images):
        return
    logits, features = network.infer(images)
    calibrated = logits / usage.decision.temperature
    probabilities = refine(calibrated, features, settings.recipe.labelling).cpu().numpy()
    unfamiliar = np.zeros(len(images), bool)
    if familiarity := Familiarity.of(network.spec, usage.familiarity):
        unfamiliar = familiarity(look.unshifted(features, network.model).cpu()).numpy()
    suggestions = Predictions(images.names(), classes, probabilities, unfamiliar, usage.decision)
    write_whole(folder / SUGGESTIONS, suggestions.as_suggestions())
    scored = sum(map(len, evaluation_split(site.data, settings.recipe.hold_out)))
    listed = label_next.choose(
        site.data.train,
        logits.softmax(1).cpu(),
        features.cpu(),
        scored,
        generator(settings.seed, "label-next"),
    )
    files, guesses = suggestions.files, suggestions.suggested
    # A suggestion would sway the answers that are to judge the model.
    rows = [
        (files[row], "", "", SCORING) if is_sample else (files[row], "", guesses[row], TRAINING)
        for row, is_sample in listed
    ]

    # Beside the images, the next run finds it by itself.
    home = site.data.folder or folder
    # A baseline is run to compare with, and must not replace the list of the method in use.
    yields = not _uses_all_images(settings) and any(home.glob(f"{LIST_NAME}*.csv"))
    place = home if os.access(home, os.W_OK) and not yields else folder
    wanted = as_csv(LIST_COLUMNS, rows)
    # The jobs of a sweep may end together.
    with explained(place), lists.lock(place):
        path = place / _free_name({home, place})
        write_whole(path, wanted)
        write_whole(lists.receipt(path), hashlib.sha256(wanted).digest())
        write_whole(place / OFFERED, "\n".join(classes).encode(errors="replace"))
        if site.data.scale:
            write_whole(place / lists.RUN_SCALE, json.dumps(site.data.scale).encode())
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
    receipt = lists.receipt(path)
    return receipt.exists() and receipt.read_bytes() == hashlib.sha256(path.read_bytes()).digest()
