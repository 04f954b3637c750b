"""The autoencoder whose latent code holds an environment's factors."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from workloads.base import Weights


class Autoencoder(nn.Module):
    """An MLP autoencoder on standardised states, with a batch-normalised code.

    `mean` and `scale` have the shape of one state.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Tensor, scale: Tensor, latents: int) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)
        self.latents = latents
        self.encoder = mlp(mean.numel(), 128, 64, latents)
        self.encoder.append(nn.BatchNorm1d(latents, affine=False))
        self.decoder = mlp(latents, 128, 128, mean.numel())

    @classmethod
    def load(cls, weights: Weights) -> Self:
        """Build the model in eval mode from an expert's weights, ignoring the other tensors."""
        model = cls(weights["mean"], weights["scale"], weights["decoder.0.weight"].shape[1])
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
        return model.eval()

    def encode(self, states: Tensor) -> Tensor:
        """Map [batch, ...] states to [batch, latents] codes."""
        code: Tensor = self.encoder(((states - self.mean) / self.scale).flatten(1))
        return code

    def decode(self, codes: Tensor) -> Tensor:
        """Map [batch, latents] codes to [batch, ...] states, in their original units."""
        standardised: Tensor = self.decoder(codes).unflatten(1, self.mean.shape)
        return self.mean + self.scale * standardised

    def error(self, codes: Tensor, states: Tensor) -> Tensor:
        """Return the mean squared reconstruction error, as a fraction of the states' variance."""
        return torch.mean(((self.decode(codes) - states) / self.scale) ** 2)


def mlp(*widths: int) -> nn.Sequential:
    """Build an MLP with these layer widths, and a ReLU between layers."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
