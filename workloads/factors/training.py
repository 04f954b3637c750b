"""Trains a factors expert: estimates the number of controllable factors, and then learns them."""

import logging
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from workloads.base import FitResult, Plan, SavedExpert, Trained, Trainer
from workloads.drill import Drill, Minibatch
from workloads.factors.autoencoder import Autoencoder
from workloads.factors.cache import TransitionCache
from workloads.factors.expert import matching_action
from workloads.factors.selectivity import SELECTIVITIES, ContinuousSelectivity, DiscreteSelectivity
from workloads.standalone import TrainingOptions

log = logging.getLogger(__name__)

BATCH = 128
LEARNING_RATE = 5e-3
ADDITIVITY_WEIGHT = 10.0
"""The weight of the loss that makes each action add a constant to the code."""
MAX_FACTORS = 16
RANK_TOLERANCE = 0.15
"""Singular values of the action effects count towards the rank above this share of the largest."""


class FactorOptions(TrainingOptions):
    """The training options. The number of `factors` is estimated unless it is given."""

    form: Literal["discrete", "continuous"] = "discrete"
    factors: int | None = Field(None, ge=1, le=MAX_FACTORS)


class Objective(nn.Module):
    """Reconstruction and additivity losses, with optional selectivity and distillation.

    Additivity makes the code linear in the factors. Selectivity then aligns them with its axes.
    """

    def __init__(
        self,
        cache: TransitionCache,
        autoencoder: Autoencoder,
        policies: DiscreteSelectivity | ContinuousSelectivity | None = None,
        teacher: Autoencoder | None = None,
        distillation: float = 1,
    ) -> None:
        super().__init__()
        self.autoencoder, self.policies = autoencoder, policies
        self.effects = nn.Parameter(torch.zeros(len(cache.names), autoencoder.latents))
        self._cache, self._distillation = cache, distillation
        self._run_teacher = teacher and torch.no_grad()(teacher.encode)

    def forward(self, batch: Minibatch) -> dict[str, Tensor]:
        """Return the loss terms for a minibatch of transitions."""
        cache, rows = self._cache, batch.rows
        pairs, actions = cache.pairs[rows], cache.actions[rows]
        codes, after = self.autoencoder.encode(pairs.flatten(0, 1)).unflatten(0, (-1, 2)).unbind(1)
        residuals = (after - codes - self.effects[actions]).square().sum(1) * cache.changed[rows]
        terms = {
            "reconstruction": self.autoencoder.error(codes, pairs[:, 0]),
            "additivity": ADDITIVITY_WEIGHT * residuals.mean(),
        }
        if self.policies is not None:
            reward = self.policies(after - codes, actions, cache.propensities[rows])
            terms["selectivity"] = -self.policies.weight * reward
            terms["correlation"] = (codes.T @ codes / len(codes)).triu(1).square().sum()
        if self._run_teacher and self.training:
            terms["distillation"] = self._distillation * F.mse_loss(
                codes, self._run_teacher(pairs[:, 0])
            )
        return terms


def train(folder: Path, plan: Plan, trainer: Trainer) -> Trained:
    """Train an expert on the cache. It starts from the parent if their shapes match."""
    options, cache = FactorOptions.parse(plan.options), TransitionCache(folder)
    torch.manual_seed(options.seed)
    mean, scale = cache.mean_and_std()

    def fit(title: str, objective: Objective) -> FitResult:
        rows = cache.training, cache.validation
        return trainer.fit(
            Drill(title, objective, *rows, options.steps, BATCH, LEARNING_RATE * plan.lr_scale)
        )

    if (count := options.factors) is None:
        wide = Autoencoder(mean, scale, min(len(cache.names), MAX_FACTORS))
        fit("counting the factors", Objective(cache, wide))
        count = trainer.broadcast(numerical_rank(action_effects(wide, cache)))
        log.info("Estimated %d factors from %d actions", count, len(cache.names))

    autoencoder = Autoencoder(mean, scale, count)
    parent = Autoencoder.load(plan.parent.weights) if plan.parent else None
    inherits = parent is not None and (parent.mean.shape, parent.latents) == (mean.shape, count)
    if parent and inherits:
        autoencoder.load_state_dict(parent.state_dict() | {"mean": mean, "scale": scale})
    teacher = parent if inherits and plan.transfer == "lwf" else None
    policies = SELECTIVITIES[options.form](count, len(cache.names))
    objective = Objective(cache, autoencoder, policies, teacher, plan.distillation)
    transfer = plan.transfer if inherits else "scratch"
    log.info("Learning %d factors with %s selectivity (%s)", count, options.form, transfer)
    result = fit(f"learning {count} factors", objective)

    directions = policies.eval().directions()
    raised_by = [cache.names[action] for action in policies.greedy_actions(directions)]
    log.info("The factors are raised by the actions %s", raised_by)
    effects, names = action_effects(autoencoder, cache), cache.names
    weights = {"directions": directions, "effects": effects}
    duplicates = enumerate(matching_action(effects, effect) for effect in effects)
    details = {
        "samples": len(cache.actions),
        "form": options.form,
        "actions": names,
        "factors": raised_by,
        "same_as": {names[a]: names[b] for a, b in duplicates if b is not None and a != b},
    }
    reason = f"Its factors are those that these actions raise: {', '.join(raised_by)}."
    if parent and not inherits:
        reason += " The parent has another shape of state or number of factors, so it is not used."
    return Trained(
        SavedExpert(autoencoder.state_dict() | weights, details),
        inherited=inherits,
        transfer=transfer,
        reason=reason,
        score=result.score,
        losses=result.losses,
    )


@torch.no_grad()
def action_effects(autoencoder: Autoencoder, cache: TransitionCache) -> Tensor:
    """Return [actions, latents]: each action's median change in the code, where not blocked."""
    autoencoder.eval()
    effects = torch.zeros(len(cache.names), autoencoder.latents)
    for action in cache.actions[cache.changed].unique():
        pairs = cache.subsample(cache.changed & (cache.actions == action))
        changes = autoencoder.encode(pairs[:, 1]) - autoencoder.encode(pairs[:, 0])
        effects[action] = changes.median(0).values
    return effects


def numerical_rank(effects: Tensor) -> int:
    """Return the numerical rank of the normalised effects, which is the number of factors."""
    lengths = effects.norm(dim=1, keepdim=True)
    singular_values = torch.linalg.svdvals(effects / lengths.clamp(min=0.05 * float(lengths.max())))
    return max(1, int((singular_values > RANK_TOLERANCE * singular_values[0]).sum()))
