"""Trains one expert on a task's cached frames."""

import copy
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from workloads.base import Plan, SavedExpert, Trained, Trainer, validation_mask
from workloads.drill import Drill, Step
from workloads.errors import ExpertGateError
from workloads.rows import Rows
from workloads.standalone import TrainingOptions
from workloads.video.network import AHEAD, SEEN, SIZE, DynamicFilters

WINDOW = SEEN + AHEAD
BATCH = 4
RATE = 2e-3
DISTILLATION = 0.5


class VideoOptions(TrainingOptions):
    steps: int = Field(400, ge=10)


class Footage:
    """Grey frames, clip after clip."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.frames = Rows(folder / "frames")
        self.training, self.validation = windows(index["lengths"], torch.tensor(index["folds"]))

    def __getitem__(self, windows: Tensor) -> Tensor:
        """[batch, WINDOW] frame numbers to [batch, WINDOW, 1, SIZE, SIZE]."""
        return self.frames[windows.flatten()].float().view(*windows.shape, 1, SIZE, SIZE)


def windows(lengths: list[int], folds: Tensor) -> tuple[Tensor, Tensor]:
    """[some, WINDOW] frame numbers, to train and to validate on. Training also skips frames."""
    clips = torch.repeat_interleave(torch.tensor(lengths))
    held_out = validation_mask(folds)

    def every(stride: int) -> Tensor:
        starts = torch.arange(max(0, len(clips) - stride * (WINDOW - 1)))
        spans = starts[:, None] + stride * torch.arange(WINDOW)
        return spans[clips[spans[:, 0]] == clips[spans[:, -1]]]

    plain = every(1)
    training = torch.cat([plain, every(2)])
    training = training[~held_out[training].any(1)]
    validation = plain[held_out[plain[:, SEEN:]].all(1)]
    if not (len(training) and len(validation)):
        raise ExpertGateError(
            f"There are too few frames both to train and to validate on, in clips of {lengths}. "
            f"Give a clip of 15 frames or more, or ten clips of {WINDOW}."
        )
    return training, validation


class Objective(nn.Module):
    def __init__(
        self, footage: Footage, network: DynamicFilters, teacher: nn.Module | None, weight: float
    ) -> None:
        super().__init__()
        self.network, self._teacher, self._footage, self._weight = network, teacher, footage, weight

    def forward(self, step: Step) -> dict[str, Tensor]:
        frames = self._footage[step.rows]
        if self.training:
            mirrored = torch.rand(len(frames), 1, 1, 1, 1) < 0.5
            frames = frames.flip(-1).where(mirrored, frames)
        seen, future = frames.split(SEEN, 1)
        predicted = self.network(seen)
        terms = {"prediction": prediction_loss(predicted, future, step.done)}
        if self._teacher is not None and self.training:
            with torch.no_grad():
                old = self._teacher(seen)
            terms["distillation"] = self._weight * F.l1_loss(predicted, old)
        return terms


def prediction_loss(predicted: Tensor, future: Tensor, done: float) -> Tensor:
    """L1 from the start would settle on copying the last frame, where most of a scene is still."""
    if done < 0.5:
        return (F.mse_loss(predicted, future) + 1e-12).sqrt()
    return F.l1_loss(predicted, future)


def train(folder: Path, plan: Plan, trainer: Trainer) -> Trained:
    options, footage = VideoOptions.parse(plan.options), Footage(folder)
    torch.manual_seed(options.seed)
    network = DynamicFilters()
    if plan.parent:
        network.load_state_dict(plan.parent.weights)
    distils = plan.parent is not None and plan.transfer == "lwf"
    teacher = copy.deepcopy(network).requires_grad_(False) if distils else None
    objective = Objective(footage, network, teacher, DISTILLATION * plan.distillation)
    rows, rate = (footage.training, footage.validation), RATE * plan.pace
    fit = trainer.fit(Drill("learning the filters", objective, *rows, options.steps, BATCH, rate))

    error = -255 * fit.score
    details = {"samples": len(footage.frames), "validation_l1": round(error, 3)}
    return Trained(
        SavedExpert(network.state_dict(), details),
        inherited=plan.parent is not None,
        transfer=plan.transfer if plan.parent else "scratch",
        reason=f"On held-out frames, it is off by {error:.1f} grey levels of 255.",
        score=fit.score,
        losses=fit.losses,
    )
