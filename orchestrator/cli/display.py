"""Results, for people and as JSON."""

import json as jsonlib
import shlex
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import typer
from rich import box, filesize
from rich.console import Console
from rich.table import Table

from workloads.base import Json

NAMED_CLASSES = 10
METHODS = {
    "lwf": "tuned by Learning without Forgetting",
    "finetune": "fine-tuned",
    "head": "a linear classifier on the frozen backbone",
    "scratch": "trained from scratch",
}


def json(result: Any) -> None:
    print(jsonlib.dumps(result), flush=True)


def fail(message: str) -> None:
    print("Error:", *map(plain, message.splitlines()[:1]), file=sys.stderr)
    for line in message.splitlines()[1:]:
        print(" ", plain(line), file=sys.stderr)


def failed_input(record: Json) -> None:
    name, error = record["input"], record["error"]
    fail(error if error.startswith(name) else f"{name}: {error}")


def created(store: Json) -> None:
    _say(f"Created a {store['workload']} store at {store['store']}.")
    _say("Next: expertgate learn DATA")


def learned(task: Json) -> None:
    """A few lines. `tasks --json` and the report have the reasons."""
    if task.get("unchanged"):
        _say(f"Skipped {task['name']}: already learned from this data. --replace learns it again.")
        return
    _say(f"Learned {task['name']} from {task['samples']} samples.")
    if classes := task.get("classes"):
        names = ", ".join(classes[:NAMED_CLASSES] + ["..."] * (len(classes) > NAMED_CLASSES))
        _explain(f"{len(classes)} classes: {names}")
    _explain(f"Expert: {_method(task)}")
    if interval := task.get("validation_interval"):
        _explain(
            "Accuracy: {:.0%} on {} held-out samples (95% interval {:.0%} to {:.0%})".format(
                task["validation_accuracy"], task["validation_samples"], *interval
            )
        )


def _method(task: Json) -> str:
    method = METHODS.get(task["transfer"], str(task["transfer"]))
    if depth := task.get("depth"):
        method = f"the backbone's last {f'{depth} blocks' if depth > 1 else 'block'}, {method}"
    return f"{method}, starting from {task['parent']}" if task["parent"] else method


def note(task: str, text: str) -> None:
    _tell(f"Warning: {task}: {text}")


def warnings(task: Json) -> None:
    for fault in task.get("skipped", ()):
        _tell(f"Warning: skipped {fault}")
    for old, share in task["takes_from"].items():
        _tell(
            f"Warning: {task['name']} is likely to take about {share:.0%} of the inputs of {old}. "
            "Measure it with `evaluate`. Callers that know the task can name it with --task."
        )


def prediction(record: Json, filed: bool = False) -> None:
    """Its words and numbers. `filed` says that its pictures are paths."""
    if "error" in record:
        return
    answer = record if record["known"] else record["nearest"]
    shown = (value for key, value in answer.items() if key not in ("input", "label_confidence"))
    values = [_cell(value) for value in shown if isinstance(value, str | float)]
    if pictures := answer.get("pictures"):
        values += pictures.values() if filed else ["(for its pictures, add --pictures DIR)"]
    verdict = "  ".join(values)
    _say(f"{record['input']}  {verdict if record['known'] else f'unknown (nearest: {verdict})'}")


def evaluation(metrics: Json) -> None:
    names = [name for name in metrics if name != "tasks"]
    headers = [name.removesuffix("_accuracy").replace("_", " ") for name in names]
    rows = [
        [task, *(f"{own[n]:.3f}" if n in own else "-" for n in names)]
        for task, own in metrics["tasks"].items()
    ]
    _table(["task", *headers], rows, ["mean", *(f"{metrics[name]:.3f}" for name in names)])


def tasks(described: list[Json]) -> None:
    if not described:
        _say("The store has no tasks yet. Learn one with: expertgate learn DATA")
        return
    keys = ["name", "classes", "related", "relatedness", "parent", "transfer", "depth"]
    keys = [key for key in keys if key in described[0]]
    _table(keys, ([_cell(task[key]) for key in keys] for task in described))


def history(entries: list[Json]) -> None:
    if not entries:
        tasks([])
        return
    rows = ([str(entry["version"]), entry["time"], _change(entry)] for entry in entries)
    _table(["version", "time", "change"], rows)


def changed(entry: Json) -> None:
    _say(f"Version {entry['version']}: {_change(entry)}.")
    _say(f"To undo it: expertgate rollback {entry['version'] - 1}")


def _change(entry: Json) -> str:
    subject = ", ".join(entry["tasks"]) if entry["to"] is None else f"to version {entry['to']}"
    return f"{entry['action']} {subject}".strip() + (
        " (its files are deleted)" if entry["lost"] else ""
    )


def checked(found: Json) -> None:
    for fault in found["faults"]:
        owner = f", of the task {fault['task']}," if fault["task"] else ""
        harm = "The latest version needs it." if fault["current"] else "Only old versions need it."
        _say(f"{fault['file']}{owner} {fault['fault']}. {harm}")
        _say(f"  Restore it from a copy.{_last_resort(fault, found['version'])}")
    if not found["faults"]:
        _say(f"The log up to version {found['version']} is sound, and so is every file.")


def _last_resort(fault: Json, version: int) -> str:
    if fault["task"]:
        return f" Failing that, {'`remove` the task, and then ' * fault['current']}run `gc`."
    is_log: bool = fault["file"].startswith("log/")
    return f" Until then, --at {version} opens the last sound version." * is_log


def doomed(plan: Json) -> None:
    _tell(f"This will delete {_amount(plan)}.")
    if plan["versions"]:
        _tell(f"Tasks that lose files, as removed or replaced: {', '.join(plan['tasks'])}.")
        _tell(f"Versions that can then be neither used nor restored: {_runs(plan['versions'])}.")


def collected(outcome: Json) -> None:
    if outcome["deleted"]:
        _say(f"Deleted {_amount(outcome)}.")
    elif not outcome["files"]:
        _say("There is nothing to delete.")
    if outcome["spared"]:
        _say(f"Files left for a day, since a running `learn` may own them: {outcome['spared']}.")


def _amount(plan: Json) -> str:
    count = len(plan["files"])
    return f"{count} file{'s' * (count != 1)}, {filesize.decimal(plan['bytes'])}"


def _runs(numbers: list[int]) -> str:
    """Such as "1 to 3, 7"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def confirm(consequence: str) -> bool:
    """A script cannot be asked, so it has not agreed."""
    try:
        return sys.stdin.isatty() and typer.confirm(f"{plain(consequence)} Go on?", err=True)
    except typer.Abort:
        raise KeyboardInterrupt from None


def reported(files: Json) -> None:
    _say(f"Wrote {files['report']}. Open it in a browser.")


def serving(server: Json) -> None:
    _say(f"Serving at {server['url']}. Ctrl-C stops it.")
    _say(f"Open that in a browser, or: curl --data-binary @FILE {server['url']}/predict")
    if server["key"]:
        _say('A key is set, so add: -H "Authorization: Bearer $EXPERTGATE_API_KEY"')


def health(state: Json) -> None:
    message = f"Serving version {state['version']}."
    if problem := state.get("problem"):
        message = (
            f"Warning: {'still ' * state['stale']}serving version {state['version']}. {problem}"
        )
    _tell(message)


def _demo_answer(record: Json) -> None:
    _say("Ray Serve answered:")
    prediction(record)


def _demo_files(files: Json) -> None:
    store, data, example = (shlex.quote(files[key]) for key in ("store", "data", "example"))
    _say("")
    _say(f"The store is in {store}, and its data in {data}. Try next:")
    _say(f"  expertgate tasks --store {store}")
    _say(f"  expertgate predict {example} --store {store}")
    _say(f"  expertgate report {data}/* --store {store}")
    _say(f"  expertgate learn YOUR_DATA --store {store}")
    _say(f"  expertgate serve --store {store}")
    _say(f"  curl --data-binary @{example} http://127.0.0.1:8000/predict")


DEMO_STAGES: dict[str, Callable[[Json], None]] = {
    "learned": learned,
    "evaluation": evaluation,
    "answer": _demo_answer,
    "files": _demo_files,
}


def _table(headers: list[str], rows: Iterable[Sequence[str]], last: Sequence[str] = ()) -> None:
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*map(plain, row))
    if last:
        table.add_row(*last, style="bold")
    # Wide enough for any row: a name that is cut short cannot be copied.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else str(len(value) if isinstance(value, list) else value)


def _say(line: str) -> None:
    print(plain(line), flush=True)


def _tell(line: str) -> None:
    print(plain(line), file=sys.stderr)


def _explain(text: str) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    print(textwrap.indent(textwrap.fill(plain(text), width - 2), "  "), flush=True)


def plain(text: str) -> str:
    """Names come from users' files, and must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def submitted(job: Json) -> None:
    print(job["job"])
