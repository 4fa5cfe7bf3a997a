"""Networks as users write them."""

from torch import nn


class Net(nn.Module):
    def __init__(self, channels, num_classes, width=4):
        super().__init__()
        self.fixed = nn.Conv2d(channels, 2, 1).requires_grad_(False)
        self.conv = nn.Conv2d(2, width, 3)
        self.drop = nn.Dropout(0.3)
        self.out = nn.Linear(width * 36, num_classes)

    def forward(self, images):
        maps = self.conv(self.fixed(images)).relu()
        return self.out(self.drop(maps.view(len(maps), -1)))


class Masking(nn.Linear):
    """Fails under autocast, where its logits and its blank are of different types."""

    def __init__(self, channels, classes):
        super().__init__(channels, classes)

    def forward(self, images):
        logits = super().forward(images.mean((2, 3)))
        kept, positive = images.new_zeros(logits.shape), logits > 0
        kept[positive] = logits[positive]
        return kept
