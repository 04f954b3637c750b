"""Trains one expert on a task's cached frames."""

import copy
import json
import logging
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from workloads.base import Plan, SavedExpert, Trained, Trainer, validation_mask
from workloads.drill import Drill, Minibatch
from workloads.errors import ExpertGateError
from workloads.rows import Rows
from workloads.standalone import TrainingOptions
from workloads.video.network import CONTEXT, HORIZON, SIZE, DynamicFilters

log = logging.getLogger(__name__)

WINDOW = CONTEXT + HORIZON
BATCH = 4
LEARNING_RATE = 2e-3
DISTILLATION = 0.5


class VideoOptions(TrainingOptions):
    """The training options, with fewer steps by default."""

    steps: int = Field(400, ge=10)


class FrameCache:
    """A task's cached greyscale frames, with the windows to train and to validate on."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.frames = Rows(folder / "frames")
        self.training, self.validation = windows(index["lengths"], torch.tensor(index["folds"]))

    def __getitem__(self, windows: Tensor) -> Tensor:
        """[batch, WINDOW] frame numbers to [batch, WINDOW, 1, SIZE, SIZE]."""
        return self.frames[windows.flatten()].float().view(*windows.shape, 1, SIZE, SIZE)


def windows(lengths: list[int], folds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the training and the validation windows, each as [windows, WINDOW] frame indices.

    No window spans two clips. Training windows have a stride of 1 or 2, and no held-out frame.
    """
    clips = torch.repeat_interleave(torch.tensor(lengths))
    held_out = validation_mask(folds)

    def with_stride(stride: int) -> Tensor:
        starts = torch.arange(max(0, len(clips) - stride * (WINDOW - 1)))
        spans = starts[:, None] + stride * torch.arange(WINDOW)
        return spans[clips[spans[:, 0]] == clips[spans[:, -1]]]

    consecutive = with_stride(1)
    training = torch.cat([consecutive, with_stride(2)])
    training = training[~held_out[training].any(1)]
    validation = consecutive[held_out[consecutive[:, CONTEXT:]].all(1)]
    if not (len(training) and len(validation)):
        raise ExpertGateError(
            f"There are too few frames both to train and to validate on, in clips of {lengths}. "
            f"Give a clip of 15 frames or more, or ten clips of {WINDOW}."
        )
    return training, validation


class Objective(nn.Module):
    """The prediction loss, plus LwF's L1 distance from the teacher's predictions if given."""

    def __init__(
        self, cache: FrameCache, network: DynamicFilters, teacher: nn.Module | None, weight: float
    ) -> None:
        super().__init__()
        self.network, self._teacher, self._cache, self._weight = network, teacher, cache, weight

    def forward(self, batch: Minibatch) -> dict[str, Tensor]:
        """Return the loss terms. In training, half of the windows are flipped horizontally."""
        frames = self._cache[batch.rows]
        if self.training:
            mirrored = torch.rand(len(frames), 1, 1, 1, 1) < 0.5
            frames = frames.flip(-1).where(mirrored, frames)
        context, future = frames.split(CONTEXT, 1)
        predicted = self.network(context)
        terms = {"prediction": prediction_loss(predicted, future, batch.progress)}
        if self._teacher is not None and self.training:
            with torch.no_grad():
                teacher_frames = self._teacher(context)
            terms["distillation"] = self._weight * F.l1_loss(predicted, teacher_frames)
        return terms


def prediction_loss(predicted: Tensor, future: Tensor, progress: float) -> Tensor:
    """Return the RMSE for the first half of training, and the L1 error after that.

    Where most of a scene is still, L1 from the start would converge to copying the last frame.
    """
    if progress < 0.5:
        return (F.mse_loss(predicted, future) + 1e-12).sqrt()
    return F.l1_loss(predicted, future)


def train(folder: Path, plan: Plan, trainer: Trainer) -> Trained:
    """Train a Dynamic Filter Network on the cache, starting from the parent if there is one."""
    options, cache = VideoOptions.parse(plan.options), FrameCache(folder)
    torch.manual_seed(options.seed)
    network = DynamicFilters()
    if plan.parent:
        network.load_state_dict(plan.parent.weights)
    distils = plan.parent is not None and plan.transfer == "lwf"
    teacher = copy.deepcopy(network).requires_grad_(False) if distils else None
    objective = Objective(cache, network, teacher, DISTILLATION * plan.distillation)
    rows, lr = (cache.training, cache.validation), LEARNING_RATE * plan.lr_scale
    transfer = plan.transfer if plan.parent else "scratch"
    log.info("Training on %d windows of frames (%s)", len(cache.training), transfer)
    fit = trainer.fit(Drill("learning the filters", objective, *rows, options.steps, BATCH, lr))

    error = -255 * fit.score
    log.info("Validation L1 error: %.2f grey levels", error)
    details = {"samples": len(cache.frames), "validation_l1": round(error, 3)}
    return Trained(
        SavedExpert(network.state_dict(), details),
        inherited=plan.parent is not None,
        transfer=transfer,
        reason=f"On held-out frames, it is off by {error:.1f} grey levels of 255.",
        score=fit.score,
        losses=fit.losses,
    )
