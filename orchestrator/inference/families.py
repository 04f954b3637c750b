"""Settles the routes that are close between members of one family, by its shared model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from orchestrator.gating.routes import Candidates, Route
from orchestrator.store.records import Family
from orchestrator.store.versions import Snapshot
from workloads.base import Encoding, FamilyExpert, Json

MIN_DOUBT = 0.03
"""A route is contested if the winner's relatives have this much of the probability."""


class Settled(NamedTuple):
    """A route whose one contender is the member that its family chose."""

    route: Route
    answers: dict[str, Json]
    """Of that member and of the next likeliest."""


def contesting_family(snapshot: Snapshot, route: Route) -> Family | None:
    """Return the family that must settle a route, if any."""
    winner, *undecided = route.contenders
    if undecided or not (family := snapshot.family_of.get(winner)):
        return None
    relatives = (task for task in route.probabilities if task in family.members and task != winner)
    return family if sum(route.probabilities[task] for task in relatives) >= MIN_DOUBT else None


def settle(
    family: Family,
    model: FamilyExpert,
    encoding: Encoding,
    routes: Mapping[int, Route],
    candidates: Sequence[Candidates],
) -> dict[int, Settled]:
    """Let all of the members that a row may go to compete for it, however their gates ranked."""
    members = set(family.members)
    allowed = [members.intersection(candidates[row]) or members for row in routes]
    replies = model.answer(encoding, torch.tensor(list(routes)), allowed)
    settled = {}
    for (row, route), reply in zip(routes.items(), replies, strict=True):
        route = route.settle(members, {task: each.odds for task, each in reply.items()})
        settled[row] = Settled(route, {task: each.answer for task, each in reply.items()})
    return settled
