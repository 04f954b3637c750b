"""Says what each variable will be and why, and scores what it would have said a step ago."""

import math
from functools import partial

import torch
from torch import Tensor

from workloads.base import Encoding, Json, SavedExpert
from workloads.thoughts.logs import key
from workloads.thoughts.queries import Query
from workloads.thoughts.rules import Rules

INTERVAL = 1.645
"""Deviations, within which nine outcomes in ten should fall."""


class Thinker:
    def __init__(self, saved: SavedExpert) -> None:
        self._rules = Rules.load(saved.weights)
        self._graph: dict[str, list[str]] = saved.details["graph"]
        self._names: list[str] = saved.details["variables"]
        self._keys = list(map(key, self._names))
        self._margins = (INTERVAL * self._rules.spread).tolist()
        self._surest_first = self._rules.networks.log_spread.argsort().tolist()

    @torch.inference_mode()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        return [self._answer(encoding.state[row]) for row in rows.tolist()]

    def _answer(self, query: Query) -> Json:
        given = {key(name): at for at, name in enumerate(query.names)}
        if lacking := [repr(name) for name in self._names if key(name) not in given]:
            return {"error": f"It needs columns that are missing: {', '.join(lacking)}. Add them."}
        if query.target is not None and key(query.target) not in self._keys:
            return {"error": f"It does not predict {query.target[:40]!r}. Give another target."}
        rows = query.rows[:, [given[name] for name in self._keys]]
        (expected, coming), z = self._rules(rows).tolist(), self._rules.verify(*rows.split(1))[0]
        if not z.isfinite().all() or not math.isfinite(sum(coming)):
            return {"error": "The values are far beyond any that it has seen. Check their units."}
        latest = dict(zip(self._names, rows[1].tolist(), strict=True))
        thoughts: Json = {}
        verdicts: Json = {}
        for at in self._surest_first:
            name, off = self._names[at], round(float(z[at]), 3)
            because = {parent: latest[parent] for parent in self._graph[name]}
            margin = self._margins[at]
            tidy = partial(round, ndigits=_places(margin) + 3)
            thoughts[name] = {"value": tidy(coming[at]), "margin": tidy(margin), "because": because}
            verdicts[name] = {"said": tidy(expected[at]), "z": off, "holds": abs(off) < INTERVAL}
        subject = (
            self._names[self._keys.index(key(query.target))]
            if query.target
            else next(iter(thoughts))
        )
        return {
            "statement": statement(subject, **thoughts[subject]),
            "thoughts": thoughts,
            "verdicts": verdicts,
        }


def statement(name: str, value: float, margin: float, because: dict[str, float]) -> str:
    places = _places(margin)
    claim = f"{name} will be about {value:.{places}f} (± {margin:.{places}f})"
    reasons = " and ".join(
        f"{parent} is {own:.{5 if abs(own) < 100 else 9}g}" for parent, own in because.items()
    )
    return f"{claim}, because {reasons}." if reasons else f"{claim}, whatever the others are."


def _places(margin: float) -> int:
    """Decimals that show two digits of it."""
    return max(0, 1 - math.floor(math.log10(margin)))
