"""Counts an environment's controllable factors, and then learns them."""

from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from workloads.base import Fit, Plan, SavedExpert, Trained, Trainer
from workloads.drill import Drill, Step
from workloads.factors.autoencoder import Autoencoder
from workloads.factors.cache import Experience
from workloads.factors.expert import action_with
from workloads.factors.selectivity import FORMS, Continuous, Discrete
from workloads.standalone import TrainingOptions

BATCH = 128
RATE = 5e-3
ADDITIVITY = 10.0
MAX_FACTORS = 16
FAINT = 0.15
"""A direction counts if the actions move the code this far along it, relative to the first."""


class FactorOptions(TrainingOptions):
    form: Literal["discrete", "continuous"] = "discrete"
    factors: int | None = Field(None, ge=1, le=MAX_FACTORS)


class Objective(nn.Module):
    """Additivity makes the code linear in the factors, and selectivity turns it onto its axes."""

    def __init__(
        self,
        experience: Experience,
        autoencoder: Autoencoder,
        policies: Discrete | Continuous | None = None,
        teacher: Autoencoder | None = None,
        distillation: float = 1,
    ) -> None:
        super().__init__()
        self.autoencoder, self.policies = autoencoder, policies
        self.effects = nn.Parameter(torch.zeros(len(experience.names), autoencoder.latents))
        self._experience, self._distillation = experience, distillation
        self._teach = teacher and torch.no_grad()(teacher.encode)

    def forward(self, step: Step) -> dict[str, Tensor]:
        log, rows = self._experience, step.rows
        pairs, actions = log.pairs[rows], log.actions[rows]
        codes, after = self.autoencoder.encode(pairs.flatten(0, 1)).unflatten(0, (-1, 2)).unbind(1)
        misses = (after - codes - self.effects[actions]).square().sum(1) * log.moved[rows]
        terms = {
            "reconstruction": self.autoencoder.error(codes, pairs[:, 0]),
            "additivity": ADDITIVITY * misses.mean(),
        }
        if self.policies is not None:
            reward = self.policies(after - codes, actions, log.chances[rows])
            terms["selectivity"] = -self.policies.weight * reward
            terms["correlation"] = (codes.T @ codes / len(codes)).triu(1).square().sum()
        if self._teach and self.training:
            terms["distillation"] = self._distillation * F.mse_loss(codes, self._teach(pairs[:, 0]))
        return terms


def train(folder: Path, plan: Plan, trainer: Trainer) -> Trained:
    options, experience = FactorOptions.parse(plan.options), Experience(folder)
    torch.manual_seed(options.seed)
    mean, scale = experience.standardiser()

    def fit(title: str, objective: Objective) -> Fit:
        rows = experience.training, experience.validation
        return trainer.fit(Drill(title, objective, *rows, options.steps, BATCH, RATE * plan.pace))

    if (count := options.factors) is None:
        wide = Autoencoder(mean, scale, min(len(experience.names), MAX_FACTORS))
        fit("counting the factors", Objective(experience, wide))
        count = trainer.agree(rank(effects_of(wide, experience)))

    autoencoder = Autoencoder(mean, scale, count)
    parent = Autoencoder.load(plan.parent.weights) if plan.parent else None
    inherits = parent is not None and (parent.mean.shape, parent.latents) == (mean.shape, count)
    if parent and inherits:
        autoencoder.load_state_dict(parent.state_dict() | {"mean": mean, "scale": scale})
    teacher = parent if inherits and plan.transfer == "lwf" else None
    policies = FORMS[options.form](count, len(experience.names))
    objective = Objective(experience, autoencoder, policies, teacher, plan.distillation)
    result = fit(f"learning {count} factors", objective)

    directions = policies.eval().directions()
    raised_by = [experience.names[action] for action in policies.favourites(directions)]
    effects, names = effects_of(autoencoder, experience), experience.names
    weights = {"directions": directions, "effects": effects}
    twins = enumerate(action_with(effects, effect) for effect in effects)
    details = {
        "samples": len(experience.actions),
        "form": options.form,
        "actions": names,
        "factors": raised_by,
        "same_as": {names[a]: names[b] for a, b in twins if b is not None and a != b},
    }
    reason = f"Its factors are those that these actions raise: {', '.join(raised_by)}."
    if parent and not inherits:
        reason += " The parent has another shape of state or number of factors, so it is not used."
    return Trained(
        SavedExpert(autoencoder.state_dict() | weights, details),
        inherited=inherits,
        transfer=plan.transfer if inherits else "scratch",
        reason=reason,
        score=result.score,
        losses=result.losses,
    )


@torch.no_grad()
def effects_of(autoencoder: Autoencoder, experience: Experience) -> Tensor:
    """[actions, latents]: the median change in the code, where the action is not blocked."""
    autoencoder.eval()
    effects = torch.zeros(len(experience.names), autoencoder.latents)
    for action in experience.actions[experience.moved].unique():
        pairs = experience.some(experience.moved & (experience.actions == action))
        changes = autoencoder.encode(pairs[:, 1]) - autoencoder.encode(pairs[:, 0])
        effects[action] = changes.median(0).values
    return effects


def rank(effects: Tensor) -> int:
    """Of the actions' directions: where effects add up, that is the number of factors."""
    lengths = effects.norm(dim=1, keepdim=True)
    sizes = torch.linalg.svdvals(effects / lengths.clamp(min=0.05 * float(lengths.max())))
    return max(1, int((sizes > FAINT * sizes[0]).sum()))
