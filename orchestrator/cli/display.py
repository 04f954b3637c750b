"""Prints results: for people, or as JSON."""

import json as jsonlib
import logging
import shlex
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import typer
from rich import box, filesize
from rich.console import Console
from rich.table import Table

from orchestrator.schemas import HistoryRecord, Metrics, PredictionRecord, TaskRecord
from workloads.base import Json

NAMED_CLASSES = 10
METHODS = {
    "lwf": "tuned by Learning without Forgetting",
    "finetune": "fine-tuned",
    "head": "a linear classifier on the frozen backbone",
    "scratch": "trained from scratch",
}


def json(result: Any) -> None:
    """Print any result as one line of JSON."""
    print(jsonlib.dumps(result), flush=True)


def fail(message: str, code: str | None = None) -> None:
    """Print an error, with its code."""
    first, *rest = f"{message} [{code}]".splitlines() if code else message.splitlines()
    _print_error(f"Error: {first}")
    for line in rest:
        _print_error(f"  {line}")


class LogHandler(logging.Handler):
    """Prints log records to standard error, for `--verbose`."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        """Print one record."""
        _print_error(self.format(record))


def failed_input(record: PredictionRecord) -> None:
    """Print the error in an input's record."""
    name, error = record["input"], record["error"]
    fail(error if error.startswith(name) else f"{name}: {error}", record["code"])


def store_created(store: Json) -> None:
    """Print the result of `init`."""
    _print(f"Created a {store['workload']} store at {store['store']}.")
    _print("Next: expertgate learn DATA")


def task_learned(task: TaskRecord) -> None:
    """Print a short summary of a new task. `tasks --json` and the report have the reasons."""
    if task.get("unchanged"):
        _print(
            f"Skipped {task['name']}: already learned from this data. --replace learns it again."
        )
        return
    _print(f"Learned {task['name']} from {task['samples']} samples.")
    if classes := task.get("classes"):
        names = ", ".join(classes[:NAMED_CLASSES] + ["..."] * (len(classes) > NAMED_CLASSES))
        _print_indented(f"{len(classes)} classes: {names}")
    _print_indented(f"Expert: {_method(task)}")
    if task["family"]:
        _print_indented(f"Family {task['family']}: it shares an adapter with look-alike tasks")
    if interval := task.get("validation_interval"):
        accuracy, samples = task["validation_accuracy"], task["validation_samples"]
        _print_indented(
            f"Balanced accuracy: {accuracy:.0%} on {samples} held-out samples "
            f"(95% interval {interval[0]:.0%} to {interval[1]:.0%})"
        )


def _method(task: TaskRecord) -> str:
    method = METHODS.get(task["transfer"], str(task["transfer"]))
    if depth := task.get("depth"):
        blocks = f"{depth} blocks" if depth > 1 else "block"
        method = f"an adaptation of the backbone's last {blocks}, {method}"
    return f"{method}, starting from {task['parent']}" if task["parent"] else method


def data_warning(task: str, text: str) -> None:
    """Print a warning about a task's data."""
    _print_error(f"Warning: {task}: {text}")


def task_warnings(task: TaskRecord) -> None:
    """Print the samples that a new task skipped, and the old tasks that it takes inputs from."""
    for fault in task.get("skipped", ()):
        _print_error(f"Warning: skipped {fault}")
    for old, share in task["takes_from"].items():
        _print_error(
            f"Warning: {task['name']} is likely to take about {share:.0%} of the inputs of {old}. "
            "Measure it with `evaluate`. Callers that know the task can name it with --task."
        )


def prediction(record: PredictionRecord, as_paths: bool = False) -> None:
    """Print a record as one line. `as_paths` says that its pictures have been written to files."""
    if "error" in record:
        return
    answer: Mapping[str, Any] = record.get("nearest") or record
    shown = (value for key, value in answer.items() if key not in ("input", "label_confidence"))
    values = [_cell(value) for value in shown if isinstance(value, str | float)]
    if pictures := answer.get("pictures"):
        values += pictures.values() if as_paths else ["(for its pictures, add --pictures DIR)"]
    line = "  ".join(values)
    _print(f"{record['input']}  {line if record['known'] else f'unknown (nearest: {line})'}")


def evaluation(metrics: Metrics) -> None:
    """Print a table of metrics, with a row for each task."""
    means: Mapping[str, Any] = metrics
    names = [name for name in means if name != "tasks"]
    headers = [name.removesuffix("_accuracy").replace("_", " ") for name in names]
    rows = [
        [task, *(f"{own[n]:.3f}" if n in own else "-" for n in names)]
        for task, own in means["tasks"].items()
    ]
    _table(["task", *headers], rows, ["mean", *(f"{means[name]:.3f}" for name in names)])


def tasks(described: list[TaskRecord]) -> None:
    """Print a table of tasks."""
    if not described:
        _print("The store has no tasks yet. Learn one with: expertgate learn DATA")
        return
    keys = ["name", "classes", "related", "relatedness", "parent", "transfer", "depth"]
    keys = [key for key in keys if key in described[0]]
    keys += ["family"] * any(task["family"] for task in described)
    _table(keys, ([_cell(task.get(key)) for key in keys] for task in described))


def history(entries: list[HistoryRecord]) -> None:
    """Print a table of versions."""
    if not entries:
        tasks([])
        return
    rows = ([str(entry["version"]), entry["time"], _change(entry)] for entry in entries)
    _table(["version", "time", "change"], rows)


def new_version(entry: HistoryRecord) -> None:
    """Print the result of `remove` or `rollback`."""
    _print(f"Version {entry['version']}: {_change(entry)}.")
    _print(f"To undo it: expertgate rollback {entry['version'] - 1}")


def _change(entry: HistoryRecord) -> str:
    subject = ", ".join(entry["tasks"]) if entry["to"] is None else f"to version {entry['to']}"
    return f"{entry['action']} {subject}".strip() + (
        " (its files are deleted)" if entry["lost"] else ""
    )


def check_results(found: Json) -> None:
    """Print each fault that `check` found, with its remedy."""
    for fault in found["faults"]:
        whose = f"family {fault['family']}" if fault["family"] else f"the task {fault['task']}"
        owner = f", of {whose}," if fault["task"] else ""
        harm = "The latest version needs it." if fault["current"] else "Only old versions need it."
        _print(f"{fault['file']}{owner} {fault['fault']}. {harm}")
        _print(f"  Restore it from a copy.{_last_resort(fault, found['version'])}")
    if not found["faults"]:
        _print(f"The log up to version {found['version']} is intact, and so is every file.")


def _last_resort(fault: Json, version: int) -> str:
    if fault["family"] and fault["current"]:
        return (
            f" Failing that, `rollback` to before {fault['task']} joined or, if that version is "
            "lost, `remove` the family's tasks. Then learn them again."
        )
    if fault["task"]:
        return f" Failing that, {'`remove` the task, and then ' * fault['current']}run `gc`."
    is_log: bool = fault["file"].startswith("log/")
    return f" Until then, --at {version} opens the last intact version." * is_log


def gc_plan(plan: Json) -> None:
    """Print what `gc` is about to delete."""
    _print_error(f"This will delete {_amount(plan)}.")
    if plan["versions"]:
        _print_error(f"Tasks that lose files, as removed or replaced: {', '.join(plan['tasks'])}.")
        _print_error(
            f"Versions that can then be neither used nor restored: {_runs(plan['versions'])}."
        )


def gc_results(outcome: Json) -> None:
    """Print what `gc` deleted."""
    if outcome["deleted"]:
        _print(f"Deleted {_amount(outcome)}.")
    elif not outcome["files"]:
        _print("There is nothing to delete.")
    if outcome["spared"]:
        _print(f"Files left for a day, since a running `learn` may own them: {outcome['spared']}.")


def _amount(plan: Json) -> str:
    count = len(plan["files"])
    return f"{count} file{'s' * (count != 1)}, {filesize.decimal(plan['bytes'])}"


def _runs(numbers: list[int]) -> str:
    """Abbreviate numbers as ranges, such as "1 to 3, 7"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def confirm(consequence: str) -> bool:
    """Ask on the terminal whether to go on. Without a terminal, the answer is no."""
    try:
        return sys.stdin.isatty() and typer.confirm(f"{escape(consequence)} Go on?", err=True)
    except typer.Abort:
        raise KeyboardInterrupt from None


def report_written(files: Json) -> None:
    """Print the result of `report`."""
    _print(f"Wrote {files['report']}. Open it in a browser.")


def server_started(server: Json) -> None:
    """Print the server's address."""
    _print(f"Serving at {server['url']}. Ctrl-C stops it.")
    _print(f"Open that in a browser, or: curl --data-binary @FILE {server['url']}/predict")
    if server["key"]:
        _print('A key is set, so add: -H "Authorization: Bearer $EXPERTGATE_API_KEY"')


def health(state: Json) -> None:
    """Print a change in the server's health."""
    message = f"Serving version {state['version']}."
    if problem := state.get("problem"):
        message = (
            f"Warning: {'still ' * state['stale']}serving version {state['version']}. {problem}"
        )
    _print_error(message)


def _demo_answer(record: PredictionRecord) -> None:
    _print("Ray Serve answered:")
    prediction(record)


def _demo_files(files: Json) -> None:
    store, data, example = (shlex.quote(files[key]) for key in ("store", "data", "example"))
    _print("")
    _print(f"The store is in {store}, and its data in {data}. Try next:")
    _print(f"  expertgate tasks --store {store}")
    _print(f"  expertgate predict {example} --store {store}")
    _print(f"  expertgate report {data}/* --store {store}")
    _print(f"  expertgate learn YOUR_DATA --store {store}")
    _print(f"  expertgate serve --store {store}")
    _print(f"  curl --data-binary @{example} http://127.0.0.1:8000/predict")


DEMO_STAGES: dict[str, Callable[[Any], None]] = {
    "learned": task_learned,
    "evaluation": evaluation,
    "answer": _demo_answer,
    "files": _demo_files,
}


def _table(headers: list[str], rows: Iterable[Sequence[str]], last: Sequence[str] = ()) -> None:
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*map(escape, row))
    if last:
        table.add_row(*last, style="bold")
    # Wide enough for any row: a name that is cut short cannot be copied.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else str(len(value) if isinstance(value, list) else value)


def _print(line: str) -> None:
    print(escape(line), flush=True)


def _print_error(line: str) -> None:
    print(escape(line), file=sys.stderr)


def _print_indented(text: str) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    print(textwrap.indent(textwrap.fill(escape(text), width - 2), "  "), flush=True)


def escape(text: str) -> str:
    """Escape control characters, since names come from users' files."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def job_submitted(job: Json) -> None:
    """Print a detached job's id."""
    print(job["job"])
