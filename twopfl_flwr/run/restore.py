"""Writes a run's model again from its checkpoint."""

import logging
from pathlib import Path

import torch

from twopfl_flwr.config import saved
from twopfl_flwr.layout import CHECKPOINT, CONFIG, MODEL, RESULT
from twopfl_flwr.learning import backbone_files, model_file
from twopfl_flwr.learning.models import ModelSpec, frozen_backbone
from twopfl_flwr.learning.network import Network
from twopfl_flwr.run import checkpoint
from twopfl_flwr.storage import write_whole

log = logging.getLogger(__name__)


def restore_model(folder: Path) -> None:
    """If it is damaged, or is gone from a finished run."""
    path = folder / MODEL
    is_lost = not model_file.is_whole(path) if path.exists() else (folder / RESULT).exists()
    if not (is_lost and (folder / CHECKPOINT).exists()):
        return
    state, weights = checkpoint.read(folder / CHECKPOINT)
    if not state.is_trained:
        return
    settings = saved.read(folder / CONFIG)
    model, features = settings.model, None
    if model.frozen:
        features = frozen_backbone(model, state.shape, pretrained=False).width
        model = model.but(sha256=backbone_files.publish(model, state.backbone))
    network = Network(
        ModelSpec(model, state.shape, len(state.classes), features), torch.device("cpu")
    )
    network.load(weights)
    content = model_file.serialise(network, state.classes, state.scales, state.usage, settings)
    write_whole(path, content)
    log.warning("%s was damaged or missing, and is restored from the checkpoint", path)
