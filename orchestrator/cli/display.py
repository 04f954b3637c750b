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

from orchestrator.schemas import Comparison, HistoryRecord, Metrics, PredictionRecord, TaskRecord
from workloads.base import Json

NAMED_CLASSES = 10
NAMED_SUSPECTS = 20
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
    name, change = task["name"], task.get("extension")
    if task.get("unchanged"):
        again = "" if change else " --replace learns it again."
        _print(f"Skipped {name}: already learned from this data.{again}")
        return
    if change:
        _print(f"Extended {name} to {task['samples']} samples.")
        _print_indented(
            "Samples: {added} new, {corrected} with a corrected label, "
            "{already_learned} already learned".format_map(change)
        )
        for kind, names in {
            "New": change["new_classes"],
            "Emptied": change["emptied_classes"],
        }.items():
            if names:
                _print_indented(f"{kind} classes: {_some(names)}")
    else:
        _print(f"Learned {name} from {task['samples']} samples.")
    if classes := task.get("classes"):
        _print_indented(f"{len(classes)} classes: {_some(classes)}")
    _print_indented(f"Expert: {task['reason'] if change else _method(task)}")
    if task["family"]:
        _print_indented(f"Family {task['family']}: it shares an adapter with look-alike tasks")
    if interval := task.get("validation_interval"):
        accuracy, samples = task["validation_accuracy"], task["validation_samples"]
        which = "of these samples, when held out" if change else "held-out samples"
        _print_indented(
            f"Balanced accuracy: {accuracy:.0%} on {samples} {which} "
            f"(95% interval {interval[0]:.0%} to {interval[1]:.0%})"
        )
    if suspects := task.get("suspects"):
        _print_indented(f"Labels that look wrong: {len(suspects)}. Correct any with --extend.")
        for each in suspects[:NAMED_SUSPECTS]:
            _print("    {input}  is {label}, looks like {suggested}".format_map(each))
        if len(suspects) > NAMED_SUSPECTS:
            _print("    With --json, learn lists them all.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMED_CLASSES] + ["..."] * (len(names) > NAMED_CLASSES))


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
    hidden = ("input", "label_confidence", "novelty")
    shown = (value for key, value in answer.items() if key not in hidden)
    values = [_cell(value) for value in shown if isinstance(value, str | float)]
    if pictures := answer.get("pictures"):
        values += pictures.values() if as_paths else ["(for its pictures, add --pictures DIR)"]
    line = "  ".join(values)
    _print(f"{record['input']}  {line if record['known'] else f'unknown (nearest: {line})'}")
    for other in record.get("top", [])[1:]:
        _print("  or  {task}  {label}  {confidence:.2f}".format_map(other))


def evaluation(metrics: Metrics) -> None:
    """Print a table of metrics, with a row for each task."""
    means: Mapping[str, Any] = metrics
    names = [name for name in means if name not in ("tasks", "samples", "against")]
    headers = [name.removesuffix("_accuracy").replace("_", " ") for name in names]
    rows = [
        [task, *(f"{own[n]:.3f}" if n in own else "-" for n in names), str(own["samples"])]
        for task, own in means["tasks"].items()
    ]
    last = ["mean", *(f"{means[name]:.3f}" for name in names), str(means["samples"])]
    _table(["task", *headers, "samples"], rows, last)
    if len(metrics["tasks"]) == 1 and (
        classes := next(iter(means["tasks"].values())).get("classes")
    ):
        _print("")
        keys = ["precision", "recall", "f1", "support"]
        _table(
            ["class", *keys[:-1], "samples"],
            ([name, *(_cell(own[key]) for key in keys)] for name, own in classes.items()),
        )
    if "against" in metrics:
        _comparison(metrics["against"])


def _comparison(against: Comparison) -> None:
    """Print each task's accuracy in both versions, and each class whose recall has changed."""

    def cells(before: float, drop: float, samples: int) -> list[str]:
        return [f"{before:.3f}", f"{abs(before - drop):.3f}", f"{0 - drop:+.3f}", str(samples)]

    rows = []
    for task, own in against["tasks"].items():
        before: Mapping[str, Any] = own["before"]
        after: Mapping[str, Any] = own["after"]
        if "drop" in own:
            rows.append(
                [task, "accuracy", *cells(before["accuracy"], own["drop"], before["samples"])]
            )
        else:
            rows += [
                [task, name, *cells(value, value - after[name], before["samples"])]
                for name, value in before.items()
                if isinstance(value, float)
            ]
        changed = sorted(own.get("classes", {}).items(), key=lambda item: -item[1]["drop"])
        rows += [
            ["", f"recall of {name}", *cells(row["before"], row["drop"], row["support"])]
            for name, row in changed
            if row["drop"]
        ]
    _print("")
    _print(f"On the tasks and classes that version {against['version']} has too:")
    _table(["task", "metric", f"version {against['version']}", "now", "change", "samples"], rows)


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
    """Print the change that a command has made."""
    _print(f"Version {entry['version']}: {_change(entry)}.")
    if entry["action"] != "unpin":
        undo = "unpin" if entry["action"] == "pin" else f"rollback {entry['version'] - 1}"
        _print(f"To undo it: expertgate {undo}")


def pin_reminder(pinned: int | None) -> None:
    """Say that a change has not gone live, if servers are pinned."""
    if pinned is not None:
        _print_error(f"Servers stay at version {pinned} until: expertgate unpin")


def _change(entry: HistoryRecord) -> str:
    subject = ", ".join(entry["tasks"]) if entry["to"] is None else f"to version {entry['to']}"
    summary = f": {entry['summary']}" if entry["summary"] else ""
    lost = " (its files are deleted)" if entry["lost"] else ""
    return f"{entry['action']} {subject}".strip() + summary + lost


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
        _print_error(
            f"Tasks that lose files, as removed, changed or replaced: {', '.join(plan['tasks'])}."
        )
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
