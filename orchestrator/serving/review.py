"""Lists a namespace's inbox in groups, and records what a reviewer decides."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from orchestrator.discovery.groups import Observation, commonest, find_groups, novelty_of
from orchestrator.discovery.inbox import Decision, Entry, Inbox, Part
from orchestrator.gating.routes import Route, Scope
from orchestrator.inference.predictor import Predictor
from orchestrator.schemas import GroupRecord, InboxListing, InboxRecord, RankedAnswer
from orchestrator.serving.inbox_writer import is_novel
from orchestrator.store.files import prefetch
from orchestrator.store.store import Store
from orchestrator.store.versions import Snapshot
from workloads.batching import BATCH_SIZE


def list_inbox(inbox: Inbox, store: Store, predictor: Predictor) -> InboxListing:
    """Route the inputs again, from their features, and group those that are still novel.

    An input that was kept for its novelty is left out once a later version finds it familiar.
    """
    items, snapshot = inbox.items(), predictor.snapshot
    entries = inbox.entries(key for key, item in items.items() if Part.ENTRY in item.parts)
    if not entries:
        return {"inputs": [], "groups": []}
    decisions = inbox.decisions(key for key in entries if Part.DECISION in items[key].parts)
    features = torch.from_numpy(
        np.stack([np.frombuffer(entry.features, np.float16) for entry in entries.values()])
    ).float()

    inputs: list[InboxRecord] = []
    rows, observations = [], []
    for row, (key, route) in enumerate(zip(entries, _route(predictor, features), strict=True)):
        entry, decision = entries[key], decisions.get(key, Decision())
        is_wanted = entry.reason in ("unsure", "reported") or key in decisions
        if route and not (is_wanted or is_novel(route)):
            continue
        suggested = _still_possible(entry, snapshot)
        inputs.append(
            {
                "id": key,
                "name": entry.name,
                "time": items[key].written.isoformat(timespec="seconds"),
                "reason": entry.reason,
                "suggested": suggested,
                "task": decision.task,
                "label": decision.label,
            }
        )
        if entry.reason != "reported":
            rows.append(row)
            observations.append(_observe(key, route, suggested))
    groups = [group.record for group in find_groups(store, snapshot, features[rows], observations)]
    return {"inputs": inputs, "groups": _with_moves(groups, decisions)}


def decide(inbox: Inbox, keys: Collection[str], decision: Decision | None) -> int:
    """Record a decision, or with None discard the inputs. Returns how many were still there."""

    def apply(key: str) -> bool:
        if inbox.read(key, Part.ENTRY) is None:
            return False
        if decision is None:
            inbox.write(key, Part.DISCARDED)
            inbox.delete(key, set(Part) - {Part.DISCARDED})
        elif decision == Decision():
            inbox.delete(key, [Part.DECISION])
        else:
            inbox.write(key, Part.DECISION, decision.model_dump_json().encode())
        return True

    return sum(prefetch(apply, keys))


def _route(predictor: Predictor, features: Tensor) -> list[Route | None]:
    if not predictor.snapshot.tasks:
        return [None] * len(features)
    routes: list[Route | None] = []
    for batch in features.split(BATCH_SIZE):  # so that live requests get their turns at the gates
        for route in predictor.gates.route(batch, [Scope(predictor.snapshot.version)] * len(batch)):
            if not isinstance(route, Route):
                raise route
            routes.append(route)
    return routes


def _still_possible(entry: Entry, snapshot: Snapshot) -> RankedAnswer | None:
    """Return the answer that an input got, unless its task or its class has gone since."""
    if not (answer := entry.answer) or not (task := snapshot.tasks.get(answer["task"])):
        return None
    return answer if answer["label"] in task.classes else None


def _observe(key: str, route: Route | None, suggested: RankedAnswer | None) -> Observation:
    if route is None:
        return Observation(key)
    task = route.contenders[0]
    label = suggested["label"] if suggested and suggested["task"] == task else None
    return Observation(key, task, label, novelty_of(route))


def _with_moves(
    groups: Sequence[GroupRecord], decisions: Mapping[str, Decision]
) -> list[GroupRecord]:
    """Put each input that a reviewer has moved into the group that has most of its companions."""
    home = {key: group["group"] for group in groups for key in group["inputs"]}
    moved = {
        key: commonest(map(home.get, own.beside))
        for key, own in decisions.items()
        if own.beside is not None
    }
    members: dict[str | None, list[str]] = defaultdict(list)
    for key, group in (home | moved).items():
        members[group].append(key)
    return [{**own, "inputs": members[own["group"]]} for own in groups if members[own["group"]]]
