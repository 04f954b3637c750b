"""Draws where in an image a label's evidence lies, by occlusion (Zeiler and Fergus, 2014).

Each region in turn is faded to its own mean colour, which leaves a plain background as it was. Its
evidence is how far the label's lead then falls.
"""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from workloads.batching import batched
from workloads.classification.backbone import ImageBackbone
from workloads.classifier.expert import Classifier, expert_logits

GRID = 6
"""The regions along each side. They overlap, and fade out towards their edges."""
COLOUR = (255.0, 40.0, 0.0)
OPACITY = 0.6
SHADE = 0.45
"""The brightness that is left where there is no evidence."""


def evidence(backbone: ImageBackbone, expert: Classifier, pixels: Tensor, label: str) -> Tensor:
    """Return a [side, side] map from 0 to 1, for [side, side, 3] pixels."""
    masks = _masks(len(pixels))
    # Every copy takes the original's path, or an early exit would pass for a change in evidence.
    is_unsure = expert.is_unsure(expert.head(backbone.features(pixels[None])))
    expert, leads = replace(expert, early_exit_threshold=float(is_unsure)), []
    for batch in batched([pixels, *(_occluded(pixels, mask) for mask in masks)]):
        rows = {expert: list(range(len(batch)))}
        logits = expert_logits(backbone, backbone.encode(batch), rows)[expert]
        leads.append(logits[:, expert.classes.index(label)] - logits.mean(1))
    original, *others = torch.cat(leads)
    falls = (original - torch.stack(others)).view(GRID, GRID).clamp(min=0)
    weights = (1 - _offsets(len(pixels))).clamp(min=0)  # interpolates between the regions' centres
    heat: Tensor = weights.T @ falls @ weights
    return heat / heat.max().clamp(min=1e-6)


def overlay(pixels: Tensor, heat: Tensor) -> Tensor:
    """Tint an image red where the evidence is, and darken the rest."""
    heat = heat[..., None]
    shaded = pixels * (SHADE + (1 - SHADE) * heat)
    return shaded.lerp(torch.tensor(COLOUR), OPACITY * heat).round().byte()


def _offsets(side: int) -> Tensor:
    """Return [GRID, side]: each pixel's distance from each centre along one axis, in cells."""
    return ((torch.arange(side) + 0.5) * GRID / side - torch.arange(GRID)[:, None] - 0.5).abs()


def _masks(side: int) -> Tensor:
    """Return [GRID², side, side] weights, each 1 over its own cell of the grid."""
    profiles = (2 - 2 * _offsets(side)).clamp(0, 1)
    return torch.stack([row[:, None] * column for row, column in product(profiles, repeat=2)])


def _occluded(pixels: Tensor, mask: Tensor) -> Tensor:
    values, weights = pixels.float(), mask[..., None]
    return values.lerp((values * weights).sum((0, 1)) / mask.sum(), weights).round().byte()
