"""Flattens metrics for experiment trackers, such as MLflow and Weights & Biases."""

import re
from collections.abc import Mapping
from itertools import chain, count
from typing import Any

MAX_PART = 60
"""Of a key, which MLflow limits to 250 characters."""


def flat_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return every number of `evaluate`, under a key such as `tasks/birds/classes/robin/recall`.

    A character that a tracker would refuse becomes `_`. Names that then collide get a number.
    """
    flat: dict[str, float] = {}
    taken: set[str] = set()
    for name, value in metrics.items():
        safe = re.sub(r"[^\w -]", "_", name)[:MAX_PART]
        choices = chain([safe], (f"{safe}-{number}" for number in count(2)))
        taken.add(part := next(each for each in choices if each not in taken))
        if isinstance(value, Mapping):
            flat |= {f"{part}/{key}": number for key, number in flat_metrics(value).items()}
        elif isinstance(value, int | float):
            flat[part] = float(value)
    return flat
