"""The frozen network that all tasks share."""

import copy
from pathlib import Path
from statistics import median
from typing import Literal

import torch
import torchvision
from pydantic import Field
from timm.layers import Attention
from torch import Tensor, nn

from workloads.base import Weights
from workloads.classification import pretrained
from workloads.classification.blocks import cut, is_faithful, uncut
from workloads.classification.features import average, centre, join, overall, standardise
from workloads.classification.frozen import freeze
from workloads.errors import ExpertGateError, first_line
from workloads.hardware import best_device, best_dtype
from workloads.settings import Settings


class BackboneOptions(Settings):
    """What a user chooses when creating a store."""

    backbone: str = "vit_small_patch14_dinov2.lvd142m"
    """A timm name, or torchvision:NAME."""
    image_size: int = Field(224, ge=28, le=1024)
    """Every image is squeezed into a square of this side."""
    weights: Path | None = None
    """A local file to use in place of the published weights."""
    preset: Literal["default", "paper"] = "default"


class BackboneSettings(Settings):
    """What a store keeps, beside the weights, to build the same backbone again."""

    backbone: str
    image_size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    chained: bool
    """Whether the model is cut into blocks, or is one."""
    prefix_tokens: int
    """Class and register tokens ahead of the patches."""
    preset: Literal["default", "paper"]
    registers_only: bool = False
    """Whether there are such tokens, and none is a class token."""


def fetch_backbone(options: BackboneOptions) -> tuple[BackboneSettings, Weights]:
    name, size = options.backbone, options.image_size
    probe = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        model = pretrained.architecture(name, size)
        with torch.no_grad():
            model(probe)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ExpertGateError(
            f"{name} does not work at {size} pixels ({first_line(error)}). "
            "Choose another --image-size."
        ) from None
    _fill(model, options)

    blocks = cut(model)
    chained = is_faithful(blocks, model, probe)
    if not chained:
        blocks = uncut(model)
        if not is_faithful(blocks, model, probe):
            raise ExpertGateError(f"{name} cannot be cut into blocks. Choose another backbone.")
    mean, std = pretrained.normalisation(model)
    has_class_token = isinstance(model, torchvision.models.VisionTransformer)
    settings = BackboneSettings(
        backbone=name,
        image_size=size,
        mean=mean,
        std=std,
        chained=chained,
        preset=options.preset,
        prefix_tokens=getattr(model, "num_prefix_tokens", int(has_class_token)),
        registers_only=_has_registers_only(model),
    )
    return settings, blocks.state_dict()


def _has_registers_only(model: nn.Module) -> bool:
    names = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    return "reg_token" in names and "cls_token" not in names


def _fill(model: nn.Module, options: BackboneOptions) -> None:
    """Load the pretrained weights. Only the classifier, which we drop, may be left random."""
    problem = f"{options.weights or 'The download'} does not fit {options.backbone}"
    remedy = "Give the name of the model that these weights were saved from with --backbone."
    if options.weights is None:
        weights = pretrained.download(options.backbone, model, options.image_size)
    else:
        try:
            weights = pretrained.adapt(pretrained.read_weights(options.weights), model)
        except (KeyError, RuntimeError, ValueError, AssertionError) as error:
            raise ExpertGateError(f"{problem} ({first_line(error)}). {remedy}") from None
    own = model.state_dict(keep_vars=True)
    fitting = {key: weights[key] for key in own if key in weights and _fits(weights[key], own[key])}
    used = {id(tensor) for tensor in cut(model).state_dict(keep_vars=True).values()}
    used |= {id(parameter) for parameter in model.parameters(recurse=False)}
    for key, tensor in own.items():
        if key not in fitting and id(tensor) in used and tensor.is_floating_point():
            raise ExpertGateError(f"{problem}: it has no {key} of the right shape. {remedy}")
    model.load_state_dict(fitting, strict=False)


def _fits(given: object, own: Tensor) -> bool:
    return isinstance(given, Tensor) and given.shape == own.shape


class Backbone:
    """A chain of blocks. An expert of depth d replaces the last d of them with its own."""

    def __init__(self, settings: BackboneSettings, weights: Weights) -> None:
        self.settings = settings
        self.device = best_device()
        self.dtype = best_dtype(self.device)
        model = pretrained.architecture(settings.backbone, settings.image_size)
        self._original = (cut if settings.chained else uncut)(model).eval().requires_grad_(False)
        self._original.load_state_dict(weights)
        if (
            self.device.type == "cpu"
            and self.dtype == torch.bfloat16
            and settings.image_size <= 256
        ):
            # On so few tokens, plain matrix products beat torch's fused attention, in training
            # by up to a third.
            for layer in self._original.modules():
                if isinstance(layer, Attention):
                    vars(layer)["fused_attn"] = False
        self._blocks = freeze(copy.deepcopy(self._original), self.device, self.dtype)
        self._mean = 255 * torch.tensor(settings.mean, device=self.device).view(3, 1, 1)
        self._std = 255 * torch.tensor(settings.std, device=self.device).view(3, 1, 1)

    def __len__(self) -> int:
        return len(self._blocks)

    def top(self, depth: int) -> nn.Sequential:
        """A float32 copy of the last blocks, under the names that they have in the whole chain."""
        return copy.deepcopy(self._original[len(self) - depth :])

    def weight_scale(self) -> float:
        """The standard deviation of a typical matrix or kernel."""
        return median(float(w.std()) for w in self._original.parameters() if w.ndim > 1)

    def normalise(self, pixels: Tensor) -> Tensor:
        """[batch, side, side, 3] bytes to [batch, 3, side, side] floats."""
        if self.device.type == "cuda" and not pixels.is_cuda:
            pixels = pixels.pin_memory().to(self.device, non_blocking=True)
        return (pixels.permute(0, 3, 1, 2) - self._mean) / self._std

    @torch.no_grad()
    def run(self, images: Tensor, depth: int = 0) -> list[Tensor]:
        """The activations at each joint, from the images up to where this depth takes over."""
        activations = [images.to(self.dtype)]
        for block in list(self._blocks)[: len(self) - depth]:
            activations.append(block(activations[-1]))
        return activations

    def gate_features(self, activations: list[Tensor]) -> Tensor:
        if self.settings.preset == "paper":  # the last convolution's output
            return standardise(self._overall(_last_map(activations)))
        return join(self._views(activations))

    def content_width(self) -> int:
        """How many of the gate features tell what an image shows; the rest tell how it looks."""
        side = self.settings.image_size
        *content, _ = self._views(self.run(torch.zeros(1, 3, side, side, device=self.device)))
        return sum(view.shape[1] for view in content)

    def branch_features(self, last: Tensor) -> Tensor:
        """What a branch's head reads, from the output of its last block."""
        return join([self._overall(last), centre(last, self.settings.prefix_tokens)])

    def _overall(self, activation: Tensor) -> Tensor:
        summary = average if self.settings.registers_only else overall
        return summary(activation, self.settings.prefix_tokens)

    def _views(self, activations: list[Tensor]) -> list[Tensor]:
        """Two summaries from the top, then those from three quarters and a quarter of the way."""
        prefix = self.settings.prefix_tokens
        lower = [activations[1 + quarters * len(self) // 4] for quarters in (3, 1)]
        return [
            self._overall(activations[-1]),
            centre(_last_map(activations), prefix),
            *(standardise(average(x, prefix)) for x in lower),
        ]


def _last_map(activations: list[Tensor]) -> Tensor:
    """Some networks end in layers that have no extent in space."""
    return [x for x in activations if x.ndim > 2][-1]
