"""Pretrained backbones, by name through timm."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twopfl_flwr.config.schema import Model
from twopfl_flwr.errors import TwopflError


class Backbone(nn.Module):
    """With the size, colours and normalisation that it was trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: Model, shape: tuple[int, int, int], pretrained: bool) -> None:
        import timm

        super().__init__()
        name = str(settings.backbone).removeprefix("timm/")
        if name not in timm.list_pretrained() and not timm.is_model_pretrained(name):
            raise TwopflError(
                f"timm has no pretrained model {name!r}. Set model.backbone to a name from "
                "timm.list_pretrained(), such as resnet18.a1_in1k."
            )
        try:
            self.network = timm.create_model(name, pretrained=pretrained, num_classes=0)
        except Exception as error:  # The hub's client has many kinds.
            raise TwopflError(
                f"Cannot get the weights of {name} ({type(error).__name__}). On a machine that is "
                f"online, run `hf download timm/{name}`, and copy ~/.cache/huggingface here."
            ) from error
        about = timm.get_pretrained_cfg(name)
        assert about is not None
        height, width, _ = shape
        zoom = max(1, (settings.min_size or 1) / min(height, width))
        self._size = round(zoom * height), round(zoom * width)
        if about.fixed_input_size:
            self._size = about.input_size[1:]
        for key, values in (("mean", about.mean), ("std", about.std)):
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)
        with torch.no_grad():
            self.features: int = self.eval()(torch.zeros(1, 1, height, width)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self._size:
            images = F.interpolate(images, self._size, mode="bilinear")
        # Broadcasting gives a grey image its three channels.
        features: Tensor = self.network((images - self.mean) / self.std)
        return features
