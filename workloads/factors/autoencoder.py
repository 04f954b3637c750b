"""From a state to its latent code, and back."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from workloads.base import Weights


class Autoencoder(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Tensor, scale: Tensor, latents: int) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)
        self.latents = latents
        self.encoder = perceptron(mean.numel(), 128, 64, latents)
        self.encoder.append(nn.BatchNorm1d(latents, affine=False))
        self.decoder = perceptron(latents, 128, 128, mean.numel())

    @classmethod
    def load(cls, weights: Weights) -> Self:
        model = cls(weights["mean"], weights["scale"], weights["decoder.0.weight"].shape[1])
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
        return model.eval()

    def encode(self, states: Tensor) -> Tensor:
        code: Tensor = self.encoder(((states - self.mean) / self.scale).flatten(1))
        return code

    def decode(self, codes: Tensor) -> Tensor:
        standard: Tensor = self.decoder(codes).unflatten(1, self.mean.shape)
        return self.mean + self.scale * standard

    def error(self, codes: Tensor, states: Tensor) -> Tensor:
        """As a share of the states' variance."""
        return torch.mean(((self.decode(codes) - states) / self.scale) ** 2)


def perceptron(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
