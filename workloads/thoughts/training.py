"""Finds each variable's parents, fits its rule, and keeps what still holds of the parent's."""

from itertools import compress
from pathlib import Path

import torch
from torch import Tensor, nn

from workloads.base import Fit, Plan, SavedExpert, Trained, Trainer
from workloads.drill import Drill, Step
from workloads.standalone import TrainingOptions
from workloads.thoughts.attention import Attention
from workloads.thoughts.logs import key
from workloads.thoughts.record import Record
from workloads.thoughts.rules import Rules

BATCH = 64
RATE = 1.5e-2
ATTENTION_SHARE = 0.7
"""Of the steps."""
VERIFIED = 3.0
"""A rule still holds if its mean z² on the new data is at most this."""
TOLERANCE = 1.25
"""It is kept if its error is also within this factor of a new rule's."""
MEASURED_ROWS = 4096
LEAST_SPREAD = 1e-4


class Objective(nn.Module):
    def __init__(self, rules: Rules, pairs: Tensor) -> None:
        super().__init__()
        self.rules, self._pairs = rules, pairs

    def forward(self, step: Step) -> dict[str, Tensor]:
        return {"surprise": self.rules.surprise(*self._pairs[step.rows].unbind(1))}


def train(folder: Path, plan: Plan, trainer: Trainer) -> Trained:
    options, record = TrainingOptions.parse(plan.options), Record.load(folder)
    torch.manual_seed(options.seed)
    names, pairs = list(compress(record.names, record.varying)), record.pairs[..., record.varying]
    training, validation = (~record.held_out).nonzero()[:, 0], record.held_out.nonzero()[:, 0]
    held_out = pairs[validation[:: 1 + len(validation) // MEASURED_ROWS]]

    def fit(title: str, objective: nn.Module, share: float, pace: float) -> Fit:
        steps, rate = max(10, round(share * options.steps)), RATE * pace * plan.pace
        return trainer.fit(Drill(title, objective, training, validation, steps, BATCH, rate))

    attention = Attention(pairs, training, record.totals[record.varying])
    fit("choosing what to attend to", attention, ATTENTION_SHARE, 1)
    rules = attention.rules()
    result = fit("fitting the rules", Objective(rules, pairs), 1 - ATTENTION_SHARE, 0.3)

    kept = 0
    if plan.parent:
        old, whole = Rules.load(plan.parent.weights).renamed(
            list(map(key, plan.parent.details["variables"])), list(map(key, names))
        )
        sample = pairs[:: 1 + len(pairs) // MEASURED_ROWS]
        holding = trainer.agree(whole & still_hold(old, rules, sample, held_out))
        rules.adopt(old, holding)
        if (kept := int(holding.sum())) and plan.transfer == "finetune":
            result = fit("tuning the old rules", Objective(rules, pairs), 1 - ATTENTION_SHARE, 0.1)

    with torch.no_grad():
        spread = (squared_errors(rules, held_out).sqrt() / rules.scales[:, -1]).clamp(LEAST_SPREAD)
        rules.networks.log_spread.copy_(spread.log())
    graph = rules.graph(names)
    reason = f"Its {len(names)} rules attend to {sum(map(len, graph.values()))} values in all."
    if plan.parent:
        reason += f" The verifier kept {kept} of the parent's rules."
    return Trained(
        SavedExpert(
            rules.state_dict(), {"samples": len(pairs), "variables": names, "graph": graph}
        ),
        inherited=kept > 0,
        transfer=plan.transfer if kept else "scratch",
        reason=reason,
        score=-float(spread.log().mean()),
        losses=result.losses,
    )


@torch.no_grad()
def still_hold(old: Rules, new: Rules, pairs: Tensor, held_out: Tensor) -> Tensor:
    """LwF, for rules: the parent's own verifier says which of them the new data bears out."""
    verified = old.verify(*pairs.unbind(1)).square().mean(0) <= VERIFIED
    return verified & (squared_errors(old, held_out) <= TOLERANCE * squared_errors(new, held_out))


def squared_errors(rules: Rules, pairs: Tensor) -> Tensor:
    errors: Tensor = (rules(pairs[:, 0]) - pairs[:, 1]).square().mean(0)
    return errors
