"""The networks that train from scratch. Each takes images of any size, grey or colour."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

Shape = tuple[int, int, int]
Body = tuple[nn.Module, int]  # A network and the number of features that it yields.
_HIDDEN = 128
_MAX_GRID = 4


class _Centred(nn.Sequential):
    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = super().forward(images * 4 - 1.5)  # type: ignore[no-untyped-call]
        return features


def _plain_cnn(shape: Shape, blocks: Sequence[tuple[int, bool]]) -> Body:
    """Conv-BatchNorm blocks, given as (width, pooled), then one hidden layer."""
    height, width, channels = shape
    layers: list[nn.Module] = []
    for outputs, pooled in blocks:
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
        if pooled and min(height, width) > 1:
            layers.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
        # After pooling, ReLU gives the same result from a quarter of the values.
        layers.append(nn.ReLU(inplace=True))
        channels = outputs
    return _Centred(*layers, *_hidden_layer((height, width, channels))), _HIDDEN


def _hidden_layer(shape: Shape) -> list[nn.Module]:
    height, width, channels = shape
    layers: list[nn.Module] = []
    if max(height, width) > _MAX_GRID:
        height, width = min(height, _MAX_GRID), min(width, _MAX_GRID)
        layers.append(nn.AdaptiveAvgPool2d((height, width)))
    return [*layers, nn.Flatten(), nn.Linear(height * width * channels, _HIDDEN), nn.ReLU()]


def _resnet18(shape: Shape) -> Body:
    from torchvision.models import resnet18

    height, width, channels = shape
    network = resnet18()
    if max(height, width) <= 64:
        # ImageNet's stem would shrink a small image fourfold before learning anything.
        network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    else:
        network.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    features, network.fc = network.fc.in_features, nn.Identity()
    return _Centred(network), features


def _compact(shape: Shape) -> Body:
    """Downsamples early, so that most layers run on small feature maps.

    To save more time, BatchNorm follows pooling, and the last two convolutions are unpadded.
    """
    height, width, channels = shape
    layers: list[nn.Module] = []

    def block(outputs: int, stride: int = 1, padding: int = 1, pooled: bool = False) -> None:
        nonlocal height, width, channels
        layers.append(nn.Conv2d(channels, outputs, 3, stride, padding, bias=False))
        height, width = ((side + 2 * padding - 3) // stride + 1 for side in (height, width))
        if pooled and min(height, width) > 1:
            layers.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
        layers.extend([nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        channels = outputs

    block(24, stride=2 if min(height, width) > 64 else 1, pooled=True)
    while min(height, width) > 8:
        block(min(channels + 24, 96), pooled=True)
    for outputs in (max(channels, 64), 96):
        block(outputs, padding=int(min(height, width) < 4))
    return _Centred(*layers, *_hidden_layer((height, width, channels))), _HIDDEN


BODIES: dict[str, Callable[[Shape], Body]] = {
    "small": lambda shape: _plain_cnn(shape, [(16, True), (32, True), (64, True)]),
    "wide": lambda shape: _plain_cnn(
        shape, [(32, False), (32, True), (64, False), (64, True), (128, True)]
    ),
    "compact": _compact,
    "resnet18": _resnet18,
}
