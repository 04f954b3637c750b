"""The frozen, pretrained image network that all tasks share."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Literal

import torch
import torchvision
from pydantic import Field
from timm.layers import Attention
from torch import Tensor, nn

from workloads.base import Encoding, SavedExpert, Weights
from workloads.classification import pretrained
from workloads.classification.augmentations import GATE_TRANSFORMS, random_crops
from workloads.classification.blocks import matches_model, single_block, split_blocks
from workloads.classification.features import (
    average_pool,
    centre_contrasts,
    centre_pool,
    concatenate,
    global_pool,
    normalised,
    standardise,
)
from workloads.classification.frozen import freeze, skip_unread_tokens
from workloads.classifier.adapters import (
    Adapter,
    Segment,
    applying,
    approximate,
    new_adapter,
)
from workloads.classifier.backbone import Backbone, Trainable
from workloads.classifier.depths import depth_of
from workloads.errors import ExpertGateError, first_line
from workloads.parallel import map_passes
from workloads.reading.images import Source, to_image, to_pixels
from workloads.settings import GateSettings, Settings
from workloads.spelling import option


class BackboneOptions(Settings):
    """What a user chooses when creating a store."""

    backbone: str = "vit_small_patch14_dinov2.lvd142m"
    """A timm name, or torchvision:NAME."""
    image_size: int = Field(224, ge=28, le=1024)
    """Every image is resized to a square of this side, without cropping."""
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
    """Whether the model is split into blocks. If not, it is a single block."""
    prefix_tokens: int
    """Class and register tokens ahead of the patches."""
    preset: Literal["default", "paper"]
    registers_only: bool = False
    """Whether there are prefix tokens, and none of them is a class token."""
    contrasts: bool = False
    """Whether the features have spatial contrasts. Those of stores made in format 1 do not."""


def fetch_backbone(options: BackboneOptions) -> tuple[BackboneSettings, Weights]:
    """Load the pretrained model, split it into blocks, and return what the store keeps of it."""
    name, size = options.backbone, options.image_size
    example = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        model = pretrained.architecture(name, size)
        with torch.no_grad():
            model(example)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ExpertGateError(
            f"{name} does not work at {size} pixels ({first_line(error)}). "
            f"Choose another {option('image_size')}.",
            "invalid_option",
        ) from None
    _load_pretrained(model, options)

    blocks = split_blocks(model)
    chained = matches_model(blocks, model, example)
    if not chained:
        blocks = single_block(model)
        if not matches_model(blocks, model, example):
            raise ExpertGateError(
                f"{name} cannot be cut into blocks. Choose another backbone.", "invalid_option"
            )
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
        contrasts=options.preset != "paper",
    )
    return settings, blocks.state_dict()


def _has_registers_only(model: nn.Module) -> bool:
    names = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    return "reg_token" in names and "cls_token" not in names


def _load_pretrained(model: nn.Module, options: BackboneOptions) -> None:
    """Load the pretrained weights. Only the classifier, which we drop, may be left random."""
    problem = f"{options.weights or 'The download'} does not fit {options.backbone}"
    remedy = f"Name the model that these weights were saved from with {option('backbone')}."
    if options.weights is None:
        weights = pretrained.download(options.backbone, model, options.image_size)
    else:
        try:
            weights = pretrained.adapt(pretrained.read_weights(options.weights), model)
        except (KeyError, RuntimeError, ValueError, AssertionError) as error:
            raise ExpertGateError(
                f"{problem} ({first_line(error)}). {remedy}", "invalid_option"
            ) from None
    expected = model.state_dict(keep_vars=True)
    matching = {
        key: weights[key]
        for key in expected
        if key in weights and _same_shape(weights[key], expected[key])
    }
    used = {id(tensor) for tensor in split_blocks(model).state_dict(keep_vars=True).values()}
    used |= {id(parameter) for parameter in model.parameters(recurse=False)}
    for key, tensor in expected.items():
        if key not in matching and id(tensor) in used and tensor.is_floating_point():
            raise ExpertGateError(
                f"{problem}: it has no {key} of the right shape. {remedy}", "invalid_option"
            )
    model.load_state_dict(matching, strict=False)


def _same_shape(given: object, expected: Tensor) -> bool:
    return isinstance(given, Tensor) and given.shape == expected.shape


class ImageBackbone(Backbone):
    """A timm or torchvision model. An input is [side, side, 3] uint8 pixels."""

    noun = "image"
    pretext_transforms = 3

    def __init__(
        self, settings: BackboneSettings, weights: Weights, portable: bool = False
    ) -> None:
        super().__init__(portable)
        self.settings = settings
        model = pretrained.architecture(settings.backbone, settings.image_size)
        self._original = (
            (split_blocks if settings.chained else single_block)(model).eval().requires_grad_(False)
        )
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
        self.blocks = freeze(copy.deepcopy(self._original), self.device, self.dtype, self.is_packed)
        is_top_averaged = settings.registers_only or len(self) <= 4  # see `_feature_blocks`
        if not (portable or is_top_averaged):
            skip_unread_tokens(self.blocks[-1], settings.prefix_tokens)
        self._mean = 255 * torch.tensor(settings.mean, device=self.device).view(3, 1, 1)
        self._std = 255 * torch.tensor(settings.std, device=self.device).view(3, 1, 1)

    def __len__(self) -> int:
        return len(self.blocks)

    def top(self, depth: int) -> nn.Sequential:
        """Copy the last `depth` blocks in float32, keeping their names in the full sequence."""
        return copy.deepcopy(self._original[len(self) - depth :])

    def tuned_top(self, saved: SavedExpert, depth: int) -> nn.Sequential:
        """Like `top`, but with the weights of an expert that is a tuned copy, where it has any."""
        prefix, blocks = "branch.blocks.", self.top(depth)
        tuned = {
            k.removeprefix(prefix): w for k, w in saved.weights.items() if k.startswith(prefix)
        }
        blocks.load_state_dict(blocks.state_dict() | tuned)
        return blocks

    def adapter_of(self, expert: SavedExpert) -> Adapter:
        """Return an expert's adapter or, for format 1's tuned copy, the adapter nearest to it."""
        if (adapter := super().adapter_of(expert)) or not (depth := depth_of(expert)):
            return adapter
        nearest = approximate(self.tuned_top(expert, depth), self.top(depth))
        return {name: factor.contiguous() for name, factor in nearest.items()}

    def trainable(self, depth: int) -> Trainable:
        """Make an adapter of the last `depth` blocks, and the function that it changes."""
        adapter = new_adapter(self.top(depth), self.run(self.example(), depth)[-1].float().cpu())
        blocks = list(self.blocks)[len(self) - depth :]
        return Trainable(lambda lower: self.gate_features(run_blocks(lower, blocks)), adapter)

    def prepare(self, loaded: Source) -> Tensor:
        """Decode and resize an image."""
        return to_pixels(loaded, self.settings.image_size)

    def augment(self, loaded: Source) -> Tensor:
        """Return an image in greyscale, and after JPEG compression."""
        image = to_image(loaded, longest=4 * self.settings.image_size)
        return torch.stack([self.prepare(change(image)) for change in GATE_TRANSFORMS])

    def transform(self, one: Tensor, number: int) -> Tensor:
        """Give an image this number of quarter turns."""
        return one.rot90(number)

    def weight_scale(self) -> float:
        """Return the median standard deviation of the weight matrices and kernels."""
        return median(float(w.std()) for w in self._original.parameters() if w.ndim > 1)

    def normalise(self, pixels: Tensor) -> Tensor:
        """Convert [batch, side, side, 3] uint8 pixels to the [batch, 3, side, side] model input."""
        if self.device.type == "cuda" and not pixels.is_cuda:
            pixels = pixels.pin_memory().to(self.device, non_blocking=True)
        images: Tensor = (pixels.permute(0, 3, 1, 2) - self._mean) / self._std
        return images

    @torch.no_grad()
    def run(self, images: Tensor, depth: int = 0) -> list[Tensor]:
        """Run [batch, 3, side, side] images through all but the last `depth` blocks.

        Returns the input, then each block's output.
        """
        return run_blocks([images.to(self.dtype)], list(self.blocks)[: len(self) - depth])

    def lower(
        self, inputs: Tensor, depth: int, generator: torch.Generator | None = None
    ) -> list[Tensor]:
        """Normalise pixels, crop them at random if there is a generator, and `run` them."""
        images = self.normalise(inputs)
        return self.run(random_crops(images, generator) if generator else images, depth)

    def encode(self, pixels: Sequence[Tensor]) -> Encoding:
        """Run all the blocks. The state holds each image's activations after every one."""

        def run(rows: list[int]) -> Encoding:
            activations = self.lower(torch.stack([pixels[row] for row in rows]), 0)
            return Encoding(self.gate_features(activations), zip(*activations, strict=True))

        parts = map_passes(run, list(self.passes(pixels)), self.device)
        features = torch.cat([part.features for part in parts]).cpu()
        return Encoding(features, [own for part in parts for own in part.state])

    def resume(self, encoding: Encoding, rows: Sequence[int], depth: int) -> list[Tensor]:
        """Gather the activations below the last `depth` blocks, with no further pass."""
        states = (encoding.state[row][:-depth] for row in rows)
        return [torch.stack(layer) for layer in zip(*states, strict=True)]

    @torch.no_grad()
    def adapted_features(self, lower: list[Tensor], segments: Sequence[Segment]) -> Tensor:
        """Finish a `run` that stopped below the adapters, and return its `gate_features`."""
        with applying(segments):
            activations = run_blocks(lower, list(self.blocks)[len(lower) - 1 :])
        return self.gate_features(activations).cpu()

    def gate_features(self, activations: list[Tensor]) -> Tensor:
        """Pool the result of `run` into the [batch, width] features that statistics are kept in."""
        if self.settings.preset == "paper":  # the last convolution's output
            return standardise(self._global_pool(_last_map(activations)))
        return concatenate(self._feature_blocks(activations))

    @cached_property
    def statistics(self) -> GateSettings:
        """The default rank and ridge, in `feature_blocks`."""
        return GateSettings(feature_blocks=self.feature_blocks)

    @property
    def top_width(self) -> int:
        """The width of the first two blocks of features."""
        return self.feature_blocks[1]

    @cached_property
    def feature_blocks(self) -> tuple[int, ...]:
        """The indices that split `gate_features` into blocks.

        The first two blocks come from the top of the backbone. The last describes style.
        """
        if self.settings.preset == "paper":
            return ()
        *blocks, _ = self._feature_blocks(self.run(self.example()))
        return tuple(accumulate(block.shape[1] for block in blocks))

    def example(self) -> Tensor:
        """Return a batch of one blank input."""
        side = self.settings.image_size
        return torch.zeros(1, 3, side, side, device=self.device)

    def branch_features(self, last: Tensor) -> Tensor:
        """Pool the output of a tuned copy's last block into its head's [batch, width] input."""
        centre = centre_pool(last, self.settings.prefix_tokens)
        return concatenate(normalised(self._global_pool(last), centre))

    def _global_pool(self, activation: Tensor) -> Tensor:
        pool = average_pool if self.settings.registers_only else global_pool
        return pool(activation, self.settings.prefix_tokens)

    def _feature_blocks(self, activations: list[Tensor]) -> list[Tensor]:
        """Pool the top block globally and centrally, then the blocks at 3/4, 1/2 and 1/4 depth."""
        prefix, contrasts = self.settings.prefix_tokens, self.settings.contrasts
        high, middle, low = (activations[1 + quarters * len(self) // 4] for quarters in (3, 2, 1))
        *content, style = normalised(
            self._global_pool(activations[-1]),
            centre_pool(_last_map(activations), prefix),
            standardise((centre_pool if contrasts else average_pool)(high, prefix)),
            standardise(average_pool(low, prefix)),
        )
        return [*content, *(centre_contrasts(middle, prefix) if contrasts else ()), style]


def run_blocks(lower: list[Tensor], blocks: Iterable[nn.Module]) -> list[Tensor]:
    """Return these activations, then the output of each further block."""
    return [*lower[:-1], *accumulate(blocks, lambda x, block: block(x), initial=lower[-1])]


def _last_map(activations: list[Tensor]) -> Tensor:
    """Return the last activation with spatial dimensions: some networks end in dense layers."""
    return [x for x in activations if x.ndim > 2][-1]
