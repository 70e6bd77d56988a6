"""Generated image folders, and a job for them that fails at one site."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import peer

_ANGLES = {"down": 90, "rising": 45}


def write_bars(folder, counts, seed=0, size=28):
    """Noisy pictures of a bar, whose direction is the class."""
    random = np.random.default_rng(seed)
    for name, count in counts.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = random.integers(0, 40, (28, 28), np.uint8)
            pixels[12:16, 4:24] = 255
            image = Image.fromarray(pixels).rotate(_ANGLES.get(name.lower(), 0))
            image.resize((size, size)).save(Path(folder, name, f"{number}.png"))


def _broken(image):
    raise KeyError("lens")


class Bars:
    """A job need not be a `peer.Job`."""

    @property
    def scores(self):
        return {"wrong": lambda probabilities, classes: (probabilities.argmax(1) != classes).sum()}

    def module(self, shape, outputs):
        return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 8), nn.Linear(8, outputs))

    def dataset(self, folder, training):
        fails = training and Path(folder).name == "west"
        return peer.ImageFolder(folder, _broken if fails else None, (1, 28, 28))
