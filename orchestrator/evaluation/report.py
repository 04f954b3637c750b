"""Renders the report: one HTML file that loads nothing else."""

import base64
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import islice

import jinja2

from orchestrator.evaluation.metrics import Evaluation
from orchestrator.schemas import Comparison
from orchestrator.store.records import Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert
from orchestrator.store.versions import Snapshot
from workloads.base import Figure, Json
from workloads.registry import find_workload

MAX_GRID = 40
"""Beyond this many tasks or classes, a grid shows those that are most often confused or related."""


def illustrate(
    store: Store, snapshot: Snapshot, evaluation: Evaluation | None
) -> dict[str, list[Figure]]:
    """Collect the workload's own figures for the tasks that were evaluated, or else the newest."""
    examples = evaluation.examples if evaluation else {}
    names = list(islice(examples, MAX_GRID)) or list(snapshot.tasks)[-MAX_GRID:]
    draw = find_workload(store.manifest.workload).illustrate
    drawn = {
        name: draw(partial(load_expert, store, snapshot.task(name)), examples.get(name, []))
        for name in names
    }
    return {name: figures for name, figures in drawn.items() if figures}


def render_report(
    store: Json,
    snapshot: Snapshot,
    evaluation: Evaluation | None,
    comparison: Comparison | None,
    figures: Mapping[str, list[Figure]],
) -> str:
    """Return the report's HTML. `store` is what `Ensemble.describe` returns, with a name."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    children: dict[str | None, list[Task]] = defaultdict(list)
    older: set[str] = set()  # a parent may have been removed since, or replaced
    for task in snapshot.tasks.values():
        children[task.parent if task.parent in older else None].append(task)
        older.add(task.name)
    return templates.get_template("report.html").render(
        store=store,
        version=snapshot.version.number,
        tasks=snapshot.tasks,
        children=children,
        families=snapshot.families.values(),
        relatedness=_grid({name: _relatives(snapshot, name) for name in snapshot.tasks}),
        evaluation=evaluation,
        comparison=comparison,
        class_confusion=_class_confusion(evaluation) if evaluation else {},
        figures=figures,
        confusion=_grid(evaluation.confusion()) if evaluation else None,
    )


def _class_confusion(evaluation: Evaluation) -> dict[str, Json]:
    tasks = islice(evaluation.confusion(), MAX_GRID)
    counts = {task: evaluation.classes.within(task, "(another task)") for task in tasks}
    return {task: _grid(own) for task, own in counts.items() if own}


def _relatives(snapshot: Snapshot, name: str) -> dict[str, float]:
    relatives = snapshot.tasks[name].relatives
    return {other: value for other, value in relatives.items() if other in snapshot.tasks}


def _grid(cells: Mapping[str, Mapping[str, float]]) -> Json:
    """Lay out a square table, keeping the names with the largest off-diagonal values."""
    strength = dict.fromkeys(cells, -float("inf"))
    for row, values in cells.items():
        for column, value in values.items():
            for name in (row, column) if row != column else ():
                strength[name] = max(strength.get(name, value), value)
    kept = set(sorted(strength, key=strength.__getitem__, reverse=True)[:MAX_GRID])
    names = [name for name in strength if name in kept]
    rows = {name: cells[name] for name in names if name in cells}
    return {"rows": rows, "columns": names, "left_out": len(strength) - len(names)}
