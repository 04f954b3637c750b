"""Trains a thoughts expert: learns the graph, fits the rules, and reuses the parent's that hold."""

import logging
from itertools import compress
from pathlib import Path

import torch
from torch import Tensor, nn

from workloads.base import FitResult, Plan, SavedExpert, Trained, Trainer
from workloads.drill import Drill, Minibatch
from workloads.standalone import TrainingOptions
from workloads.thoughts.attention import SparseAttention
from workloads.thoughts.dataset import PairDataset
from workloads.thoughts.logs import name_key
from workloads.thoughts.rules import Rules

log = logging.getLogger(__name__)

BATCH = 64
LEARNING_RATE = 1.5e-2
ATTENTION_SHARE = 0.7
"""The fraction of the steps that is spent on learning the graph."""
MAX_MEAN_SQUARED_Z = 3.0
"""A parent's rule still holds if its mean squared z-score on the new data is at most this."""
TOLERANCE = 1.25
"""It is kept if its squared error is also within this factor of the new rule's."""
MAX_STATISTICS_ROWS = 4096
MIN_STD = 1e-4
"""The floor on a prediction's standard deviation, in standardised units."""


class Objective(nn.Module):
    """The negative log-likelihood of rules whose parents are fixed."""

    def __init__(self, rules: Rules, pairs: Tensor) -> None:
        super().__init__()
        self.rules, self._pairs = rules, pairs

    def forward(self, batch: Minibatch) -> dict[str, Tensor]:
        """Return the loss for a minibatch of pairs. It is reported as `surprise`."""
        return {"surprise": self.rules.nll(*self._pairs[batch.rows].unbind(1))}


def train(folder: Path, plan: Plan, trainer: Trainer) -> Trained:
    """Train an expert on the cache, and calibrate its intervals on the held-out pairs."""
    options, dataset = TrainingOptions.parse(plan.options), PairDataset.load(folder)
    torch.manual_seed(options.seed)
    names, pairs = (
        list(compress(dataset.names, dataset.varying)),
        dataset.pairs[..., dataset.varying],
    )
    training, validation = (~dataset.held_out).nonzero()[:, 0], dataset.held_out.nonzero()[:, 0]
    held_out = pairs[validation[:: 1 + len(validation) // MAX_STATISTICS_ROWS]]

    def fit(title: str, objective: nn.Module, share: float, lr_factor: float) -> FitResult:
        steps, lr = max(10, round(share * options.steps)), LEARNING_RATE * lr_factor * plan.lr_scale
        return trainer.fit(Drill(title, objective, training, validation, steps, BATCH, lr))

    log.info("Learning the graph of %d variables from %d pairs", len(names), len(training))
    attention = SparseAttention(pairs, training, dataset.cumulative[dataset.varying])
    fit("choosing what to attend to", attention, ATTENTION_SHARE, 1)
    rules = attention.rules()
    log.info("Fitting the rules on %d selected edges", int((rules.parents >= 0).sum()))
    result = fit("fitting the rules", Objective(rules, pairs), 1 - ATTENTION_SHARE, 0.3)

    kept = 0
    if plan.parent:
        old, usable = Rules.load(plan.parent.weights).reindexed(
            list(map(name_key, plan.parent.details["variables"])), list(map(name_key, names))
        )
        sample = pairs[:: 1 + len(pairs) // MAX_STATISTICS_ROWS]
        reusable = trainer.broadcast(usable & still_valid(old, rules, sample, held_out))
        rules.copy_from(old, reusable)
        kept = int(reusable.sum())
        log.info("Kept %d of the parent's rules", kept)
        if kept and plan.transfer == "finetune":
            result = fit("tuning the old rules", Objective(rules, pairs), 1 - ATTENTION_SHARE, 0.1)

    with torch.no_grad():
        std = (squared_errors(rules, held_out).sqrt() / rules.scales[:, -1]).clamp(MIN_STD)
        rules.networks.log_std.copy_(std.log())
    graph = rules.graph(names)
    reason = f"Its {len(names)} rules attend to {sum(map(len, graph.values()))} values in all."
    if plan.parent:
        reason += f" The verifier kept {kept} of the parent's rules."
    return Trained(
        SavedExpert(rules.save(), {"samples": len(pairs), "variables": names, "graph": graph}),
        inherited=kept > 0,
        transfer=plan.transfer if kept else "scratch",
        reason=reason,
        score=-float(std.log().mean()),
        losses=result.losses,
    )


@torch.no_grad()
def still_valid(old: Rules, new: Rules, pairs: Tensor, held_out: Tensor) -> Tensor:
    """Return a [variables] mask of the parent's rules that still fit the new data.

    Keeping those rules unchanged is this workload's equivalent of LwF.
    """
    verified = old.z_scores(*pairs.unbind(1)).square().mean(0) <= MAX_MEAN_SQUARED_Z
    return verified & (squared_errors(old, held_out) <= TOLERANCE * squared_errors(new, held_out))


def squared_errors(rules: Rules, pairs: Tensor) -> Tensor:
    """Return each variable's mean squared error on [samples, 2, variables] pairs."""
    errors: Tensor = (rules(pairs[:, 0]) - pairs[:, 1]).square().mean(0)
    return errors
