"""Exports a model as ONNX."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.models import Classifier
from twopfl_flwr.learning.network import Network
from twopfl_flwr.storage import write_whole
from twopfl_flwr.use.predictor import Predictor

_PREPARATION = (
    "images: uint8, (n, height, width, channels), RGB if 3 channels. Resize others to this size "
    "with an antialiased bilinear filter, without cropping. All scaling of uint8 is in the graph. "
    "Deep images without a window of their own go linearly from `scales` to 0–255 first."
)


class _FromPixels(nn.Module):
    def __init__(self, model: Classifier, predictor: Predictor) -> None:
        super().__init__()
        self.model, self.predictor = model, predictor

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        scaled = self.predictor.adapt(images).permute(0, 3, 1, 2).float() / 255
        return self.predictor.forward(images, *self.model.logits_and_features(scaled))


def export(
    predictor: Predictor, network: Network, classes: Sequence[str], scales: ModelScales, path: Path
) -> None:
    if path.suffix.lower() != ".onnx":
        raise TwopflError(f"{path} does not end in .onnx. Choose a name that does.")
    # A copy, as the exporter mistakes views of one flat vector for a single weight.
    model = network.spec.build()
    model.load_state_dict(network.model.state_dict())
    example = torch.zeros(2, *network.spec.shape, dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _FromPixels(model, predictor).eval(),
                (example,),
                input_names=["images"],
                output_names=["probabilities", "unfamiliar", "label"],
                dynamic_shapes=({0: "n"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TwopflError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    about = {
        "classes": json.dumps(list(classes)),
        "shape": json.dumps(network.spec.shape),
        "scales": scales.model_dump_json(),
        "preprocessing": _PREPARATION,
    }
    for key, value in about.items():
        graph.metadata_props.add(key=key, value=value)
    write_whole(path, graph.SerializeToString())
