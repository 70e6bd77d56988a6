"""A small convolutional network for few-shot tasks on images."""

from __future__ import annotations

from torch import nn

_FILTERS = 32


def convnet(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Four strided 3 x 3 convolutions, each with BatchNorm and ReLU, and a linear layer."""
    channels, (height, width) = shape[0] if len(shape) == 3 else 1, shape[-2:]
    layers: list[nn.Module] = []
    for _ in range(4):
        convolution = nn.Conv2d(channels, _FILTERS, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(_FILTERS), nn.ReLU()]
        channels, height, width = _FILTERS, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, outputs))
