"""A small residual network, for images of any size."""

import torch.nn.functional as F
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    """The norm's own shift makes a bias needless."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class Block(nn.Module):
    """Halves the image's sides where it doubles the channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            convolution(inputs, outputs, stride=stride),
            nn.ReLU(),
            convolution(outputs, outputs),
        )
        self.shortcut = convolution(inputs, outputs, size=1, stride=stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.branch(x))


class ResNet(nn.Module):
    def __init__(self, outputs: int, width: int = 24) -> None:
        super().__init__()
        self.stem = nn.Sequential(convolution(3, width, stride=2), nn.ReLU())
        self.blocks = nn.Sequential(
            Block(width, width),
            Block(width, 2 * width),
            Block(2 * width, 4 * width),
        )
        self.head = nn.Linear(4 * width, outputs)

    def forward(self, images: Tensor) -> Tensor:
        """From [batch, 3, height, width] images to [batch, classes] scores."""
        features = self.blocks(self.stem(images))
        return self.head(features.mean((2, 3)))
