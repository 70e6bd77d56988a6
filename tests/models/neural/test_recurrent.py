"""Modules that move their parameters, and recurrent layers with cuDNN's limits."""

import numpy as np
import pytest
import torch
from torch import nn

from peer.data.rows import Rows
from peer.models.neural.flat import FlatModule
from peer.sim.simulator import Simulation
from tests.networks import neural_plan

ALGORITHMS = ["baygo", "baygo-paper", "diffusion", "dif-maml"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, inputs):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(inputs)[0][:, -1])


class Moving(Recurrent):
    """Moves the layer's parameters into one new buffer, as `flatten_parameters` does on a GPU."""

    @torch.no_grad()
    def move(self):
        parameters = [getattr(self.lstm, name) for name, _ in self.lstm.named_parameters()]
        buffer = torch.cat([each.reshape(-1) for each in parameters])
        parts = buffer.split([each.numel() for each in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.data = part.view(parameter.shape)

    def train(self, mode=True):
        self.move()
        return super().train(mode)

    def forward(self, inputs):
        self.move()
        return super().forward(inputs)


class LikeCudnn(Recurrent):
    """While cuDNN is enabled it has no backward pass in evaluation mode, and no double backward."""

    def forward(self, inputs):
        outputs, training = super().forward(inputs), self.training

        def refuse(gradient):
            if not training or torch.is_grad_enabled():
                raise RuntimeError("cuDNN's RNNs cannot give this gradient")

        if torch.backends.cudnn.enabled and outputs.requires_grad:
            outputs.register_hook(refuse)
        return outputs


def sequences(rows, seed):
    """The class is the sign of the sum of the first channel."""
    x = np.random.default_rng(seed).normal(size=(rows, 3, 2))
    return {"x": x, "y": np.where(x[:, :, 0].sum(1) > 0, "up", "down")}


def probabilities(factory, algorithm, **options):
    options = {"model": "given:here", "rounds": 2, "local_steps": 3, "batch": 32} | options
    if algorithm == "dif-maml":
        options |= {"tasks": 1, "batch": None}
    plan = neural_plan({"s": sequences(200, 0)}, None, factory, algorithm=algorithm, **options)
    posterior = Simulation(plan).run().agents["s"].posterior
    if algorithm == "dif-maml":
        posterior = posterior.adapted(plan.sites["s"].rows[:20])
    prediction = posterior.predict(Rows({"x": sequences(200, 1)["x"]}))
    return prediction.probabilities[:, prediction.classes.index("up")]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("factory", [Moving, LikeCudnn])
def test_such_a_module_learns_exactly_what_a_plain_one_does(factory, algorithm):
    assert np.array_equal(probabilities(factory, algorithm), probabilities(Recurrent, algorithm))
    assert torch.backends.cudnn.enabled


def test_values_that_a_module_gives_its_parameters_are_kept():
    class MaxNorm(nn.Linear):
        def forward(self, inputs):
            self.weight.data = self.weight.data.renorm(2, 0, 1.0)
            return super().forward(inputs)

    model = FlatModule(MaxNorm(2, 1, bias=False), (2,))
    for weights in ([3.0, 4.0], [-8.0, 6.0]):
        model.weights.copy_(torch.tensor(weights))
        outputs = model.outputs(np.eye(2, dtype=np.float32)).detach().ravel()
        expected = pytest.approx(weights / np.linalg.norm(weights), abs=1e-6)
        assert outputs.numpy() == expected and model.weights.numpy() == expected


GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_recurrent_layer_learns(device, algorithm):
    def factory():
        module = Recurrent()
        # With a fixed head, all that is learned is the recurrent layer's.
        module.head.requires_grad_(False).bias.zero_()
        module.head.weight.copy_(torch.tensor([[-2.0], [2.0]]))
        return module

    found = probabilities(factory, algorithm, device=device, rounds=12, local_steps=10)
    assert np.mean((found > 0.5) == (sequences(200, 1)["y"] == "up")) > 0.85
