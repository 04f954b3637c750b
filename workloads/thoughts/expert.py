"""Inference: forecasts each variable, and checks the previous step's forecast against the data."""

import math
from functools import partial

import torch
from torch import Tensor

from workloads.base import Encoding, Json, SavedExpert
from workloads.thoughts.logs import name_key
from workloads.thoughts.queries import Query
from workloads.thoughts.rules import Rules

Z_90 = 1.645
"""The half-width of a 90% prediction interval, in standard deviations."""


class ThoughtsExpert:
    """One regime's rules, loaded for inference."""

    def __init__(self, saved: SavedExpert) -> None:
        self._rules = Rules.load(saved.weights)
        self._graph: dict[str, list[str]] = saved.details["graph"]
        self._names: list[str] = saved.details["variables"]
        self._keys = list(map(name_key, self._names))
        self._margins = (Z_90 * self._rules.std).tolist()
        self._most_predictable_first = self._rules.networks.log_std.argsort().tolist()

    @torch.inference_mode()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        """Return the `statement`, `thoughts` and `verdicts` for each of these rows."""
        return [self._answer(encoding.state[row]) for row in rows.tolist()]

    def _answer(self, query: Query) -> Json:
        columns = {name_key(name): at for at, name in enumerate(query.names)}
        if missing := [repr(name) for name in self._names if name_key(name) not in columns]:
            return {"error": f"It needs columns that are missing: {', '.join(missing)}. Add them."}
        if query.target is not None and name_key(query.target) not in self._keys:
            return {"error": f"It does not predict {query.target[:40]!r}. Give another target."}
        rows = query.rows[:, [columns[name] for name in self._keys]]
        (expected, forecast), z = (
            self._rules(rows).tolist(),
            self._rules.z_scores(*rows.split(1))[0],
        )
        if not z.isfinite().all() or not math.isfinite(sum(forecast)):
            return {"error": "The values are far beyond any that it has seen. Check their units."}
        latest = dict(zip(self._names, rows[1].tolist(), strict=True))
        forecasts: Json = {}
        checks: Json = {}
        for at in self._most_predictable_first:
            name, z_score = self._names[at], round(float(z[at]), 3)
            because = {parent: latest[parent] for parent in self._graph[name]}
            margin = self._margins[at]
            rounded = partial(round, ndigits=_decimals(margin) + 3)
            forecasts[name] = {
                "value": rounded(forecast[at]),
                "margin": rounded(margin),
                "because": because,
            }
            checks[name] = {
                "said": rounded(expected[at]),
                "z": z_score,
                "holds": abs(z_score) < Z_90,
            }
        subject = (
            self._names[self._keys.index(name_key(query.target))]
            if query.target
            else next(iter(forecasts))
        )
        return {
            "statement": statement(subject, **forecasts[subject]),
            "thoughts": forecasts,
            "verdicts": checks,
        }


def statement(name: str, value: float, margin: float, because: dict[str, float]) -> str:
    """Put one variable's forecast into a sentence, with the values that it depends on."""
    decimals = _decimals(margin)
    claim = f"{name} will be about {value:.{decimals}f} (± {margin:.{decimals}f})"
    reasons = " and ".join(
        f"{parent} is {reading:.{5 if abs(reading) < 100 else 9}g}"
        for parent, reading in because.items()
    )
    return f"{claim}, because {reasons}." if reasons else f"{claim}, whatever the others are."


def _decimals(margin: float) -> int:
    """Return the number of decimal places that shows two significant digits of the margin."""
    return max(0, 1 - math.floor(math.log10(margin)))
