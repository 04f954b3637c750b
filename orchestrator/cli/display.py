"""Prints each command's result for people."""

import shlex
from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from rich import filesize

from orchestrator.cli.terminal import fail, print_error, print_indented, print_line, print_table
from orchestrator.schemas import (
    Comparison,
    GroupRecord,
    HistoryRecord,
    KeyRecord,
    Metrics,
    NamespaceRecord,
    NewKey,
    PredictionRecord,
    TaskRecord,
)
from orchestrator.store.records import DEFAULT_NAMESPACE
from workloads.base import Json

SHOWN_CHARACTERS = 60
NAMED_CLASSES = 10
NAMED_SUSPECTS = 20
METHODS = {
    "lwf": "tuned by Learning without Forgetting",
    "finetune": "fine-tuned",
    "head": "a linear classifier on the frozen backbone",
    "scratch": "trained from scratch",
}
SHIFTS = {
    "new_class": "a new class of {nearest}, near {nearest_label}",
    "new_style": "a new style of {nearest}, mostly of {nearest_label}",
    "new_task": "something new",
}


def failed_input(record: PredictionRecord) -> None:
    """Print the error in an input's record."""
    fail(_named(record["input"], record["error"]), record["code"])


def _named(name: str, error: str) -> str:
    return error if error.startswith(name) else f"{name}: {error}"


def store_created(store: Json) -> None:
    """Print the result of `init`."""
    print_line(f"Created a {store['workload']} store at {store['store']}.")
    print_line("Next: expertgate learn DATA")


def task_learned(task: TaskRecord) -> None:
    """Print a short summary of a new task. `tasks --json` and the report have the reasons."""
    name, change = task["name"], task.get("extension")
    if task.get("unchanged"):
        again = "" if change else " --replace learns it again."
        print_line(f"Skipped {name}: already learned from this data.{again}")
        return
    if change:
        print_line(f"Extended {name} to {task['samples']} samples.")
        print_indented(
            "Samples: {added} new, {corrected} with a corrected label, "
            "{already_learned} already learned".format_map(change)
        )
        for kind, names in {
            "New": change["new_classes"],
            "Emptied": change["emptied_classes"],
        }.items():
            if names:
                print_indented(f"{kind} classes: {_some(names)}")
    else:
        print_line(f"Learned {name} from {task['samples']} samples.")
    if classes := task.get("classes"):
        print_indented(f"{len(classes)} classes: {_some(classes)}")
    print_indented(f"Expert: {task['reason'] if change else _method(task)}")
    if task["family"]:
        print_indented(f"Family {task['family']}: it shares an adapter with look-alike tasks")
    if interval := task.get("validation_interval"):
        accuracy, samples = task["validation_accuracy"], task["validation_samples"]
        which = "of these samples, when held out" if change else "held-out samples"
        print_indented(
            f"Balanced accuracy: {accuracy:.0%} on {samples} {which} "
            f"(95% interval {interval[0]:.0%} to {interval[1]:.0%})"
        )
    if suspects := task.get("suspects"):
        print_indented(f"Labels that look wrong: {len(suspects)}. Correct any with --extend.")
        for each in suspects[:NAMED_SUSPECTS]:
            print_line("    {input}  is {label}, looks like {suggested}".format_map(each))
        if len(suspects) > NAMED_SUSPECTS:
            print_line("    With --json, learn lists them all.")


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
    print_error(f"Warning: {task}: {text}")


def task_warnings(task: TaskRecord) -> None:
    """Print the samples that a new task skipped, and the old tasks that it takes inputs from."""
    for fault in task.get("skipped", ()):
        print_error(f"Warning: skipped {fault}")
    for old, share in task["takes_from"].items():
        print_error(
            f"Warning: {task['name']} is likely to take about {share:.0%} of the inputs of {old}. "
            "Measure it with `evaluate`. Callers that know the task can name it with --task."
        )


def prediction(record: PredictionRecord, as_paths: bool = False) -> None:
    """Print a record as one line. `as_paths` says that its pictures have been written to files."""
    if "error" in record:
        return
    answer: Mapping[str, Any] = record.get("nearest") or record
    hidden = ("input", "text", "label_confidence", "novelty")
    shown = (value for key, value in answer.items() if key not in hidden)
    values = [_cell(value) for value in shown if isinstance(value, str | float)]
    if pictures := answer.get("pictures"):
        values += pictures.values() if as_paths else ["(for its pictures, add --pictures DIR)"]
    line = "  ".join(values)
    name = record["input"]
    if text := record.get("text"):
        name += f"  {text if len(text) <= SHOWN_CHARACTERS else text[: SHOWN_CHARACTERS - 1] + '…'}"
    line = line if record["known"] else f"unknown (nearest: {line})"
    print_line(f"{name}  {line}{'  (only its start was read)' if record.get('truncated') else ''}")
    for other in record.get("top", [])[1:]:
        print_line("  or  {task}  {label}  {confidence:.2f}".format_map(other))


def exported(model: Json) -> None:
    """Say what `export` wrote."""
    print_line(f"Wrote {model['output']}: {model['task']}, with {len(model['classes'])} classes.")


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
    print_table(["task", *headers, "samples"], rows, last)
    if len(metrics["tasks"]) == 1 and (
        classes := next(iter(means["tasks"].values())).get("classes")
    ):
        print_line("")
        keys = ["precision", "recall", "f1", "support"]
        print_table(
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
    print_line("")
    print_line(f"On the tasks and classes that version {against['version']} has too:")
    print_table(
        ["task", "metric", f"version {against['version']}", "now", "change", "samples"], rows
    )


def groups(found: list[GroupRecord], output: Path | None = None) -> None:
    """Print the result of `discover`."""
    if not found:
        print_line("No group was found: the inputs are familiar, or unlike each other.")
        return
    rows = (
        [own["group"], str(len(own["inputs"])), SHIFTS[own["kind"]].format_map(own)]
        for own in found
    )
    print_table(["group", "inputs", "looks like"], rows)
    print_line("")
    if output:
        print_line(
            "Rename each folder to its class. Merge, move or delete folders as need be. Then:"
        )
        print_line(f"  expertgate learn TASK={shlex.quote(str(output))} [--extend]")
    else:
        print_line("To get a folder for each, add --output DIR.")


def unreadable(name: str, error: str) -> None:
    """Warn of an input that was left out."""
    print_error(f"Warning: skipped {_named(name, error)}")


def namespaces(found: list[NamespaceRecord]) -> None:
    """Print a table of namespaces."""
    print_table(list(found[0]), ([_cell(value) for value in own.values()] for own in found))


def keys(found: list[KeyRecord]) -> None:
    """Print a table of keys."""
    if not found:
        print_line("There are no keys. Make one with: expertgate keys add --namespace NAME")
        return
    rows = (
        [key["id"], key["namespace"], key["time"], "revoked" if key["revoked"] else "active"]
        for key in found
    )
    print_table(["id", "namespace", "made", "state"], rows)


def key_added(key: NewKey) -> None:
    """Print a new key, alone on standard output."""
    print_line(key["key"])
    print_error(f"This key, with the id {key['id']}, will not be shown again.")
    print_error("Every request to this store's servers now needs a key.")


def key_revoked(key: KeyRecord) -> None:
    """Print the result of `keys revoke`."""
    print_line(f"Revoked the key {key['id']}, of the namespace {key['namespace']}.")


def _flag(namespace: str) -> str:
    """Spell the option that a suggested command needs, to act on the same namespace."""
    return "" if namespace == DEFAULT_NAMESPACE else f" --namespace {namespace}"


def tasks(described: list[TaskRecord], namespace: str) -> None:
    """Print a table of tasks."""
    if not described:
        print_line(f"The namespace {namespace} has no tasks. To list others: expertgate namespaces")
        print_line(f"To learn one: expertgate learn DATA{_flag(namespace)}")
        return
    keys = ["name", "classes", "related", "relatedness", "parent", "transfer", "depth"]
    keys = [key for key in keys if key in described[0]]
    keys += ["family"] * any(task["family"] for task in described)
    print_table(keys, ([_cell(task.get(key)) for key in keys] for task in described))


def history(entries: list[HistoryRecord], namespace: str) -> None:
    """Print a table of versions."""
    if not entries:
        tasks([], namespace)
        return
    rows = ([str(entry["version"]), entry["time"], _change(entry)] for entry in entries)
    print_table(["version", "time", "change"], rows)


def new_version(entry: HistoryRecord, namespace: str) -> None:
    """Print the change that a command has made."""
    print_line(f"Version {entry['version']}: {_change(entry)}.")
    if entry["action"] != "unpin":
        undo = "unpin" if entry["action"] == "pin" else f"rollback {entry['version'] - 1}"
        print_line(f"To undo it: expertgate {undo}{_flag(namespace)}")


def pin_reminder(pinned: int | None, namespace: str) -> None:
    """Say that a change has not gone live, if servers are pinned."""
    if pinned is not None:
        print_error(f"Servers stay at version {pinned} until: expertgate unpin{_flag(namespace)}")


def _change(entry: HistoryRecord) -> str:
    subject = ", ".join(entry["tasks"]) if entry["to"] is None else f"to version {entry['to']}"
    summary = f": {entry['summary']}" if entry["summary"] else ""
    lost = " (its files are deleted)" if entry["lost"] else ""
    return f"{entry['action']} {subject}".strip() + summary + lost


def check_results(found: Json) -> None:
    """Print each fault that `check` found, with its remedy."""
    for fault in found["faults"]:
        whose = f"family {fault['family']}" if fault["family"] else f"the task {fault['task']}"
        if fault["namespace"] != DEFAULT_NAMESPACE:
            whose += f" in the namespace {fault['namespace']}"
        owner = f", of {whose}," if fault["task"] else ""
        harm = "The latest version needs it." if fault["current"] else "Only old versions need it."
        print_line(f"{fault['file']}{owner} {fault['fault']}. {harm}")
        print_line(f"  Restore it from a copy.{_last_resort(fault, found['version'])}")
    if not found["faults"]:
        print_line(f"The log is intact, and so is every file ({found['files']} in all).")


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
    print_error(f"This will delete {_amount(plan)}.")
    for namespace, lost in {"": plan, **plan["namespaces"]}.items():
        if not lost["versions"]:
            continue
        if namespace:
            print_error(f"In the namespace {namespace}:")
        tasks, versions = ", ".join(lost["tasks"]), _runs(lost["versions"])
        print_error(f"Tasks that lose files, as removed, changed or replaced: {tasks}.")
        print_error(f"Versions that can then be neither used nor restored: {versions}.")


def gc_results(outcome: Json) -> None:
    """Print what `gc` deleted."""
    if outcome["deleted"]:
        print_line(f"Deleted {_amount(outcome)}.")
    elif not outcome["files"]:
        print_line("There is nothing to delete.")
    if outcome["spared"]:
        print_line(
            f"Files left for a day, since a running `learn` may own them: {outcome['spared']}."
        )


def _amount(plan: Json) -> str:
    count = len(plan["files"])
    return f"{count} file{'s' * (count != 1)}, {filesize.decimal(plan['bytes'])}"


def _runs(numbers: list[int]) -> str:
    """Abbreviate numbers as ranges, such as "1 to 3, 7"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def report_written(files: Json) -> None:
    """Print the result of `report`."""
    print_line(f"Wrote {files['report']}. Open it in a browser.")


def server_started(server: Json) -> None:
    """Print the server's address."""
    print_line(f"Serving at {server['url']}. Ctrl-C stops it.")
    print_line(f"Open that in a browser, or: curl --data-binary @FILE {server['url']}/predict")
    if server["key"]:
        print_line('A key is needed, so add: -H "Authorization: Bearer KEY"')
    if server["inbox"]:
        print_line(f"Unknown inputs go to {server['inbox']}. Review them at {server['url']}/review")


def health(state: Json, namespace: str) -> None:
    """Print a change in the server's health. It serves the other namespaces too."""
    own = "" if namespace == DEFAULT_NAMESPACE else f" of the namespace {namespace}"
    message = f"Serving version {state['version']}{own}."
    if problem := state.get("problem"):
        message = (
            f"Warning: {'still ' * state['stale']}serving version {state['version']}. {problem}"
        )
    print_error(message)


def _demo_answer(record: PredictionRecord) -> None:
    print_line("Ray Serve answered:")
    prediction(record)


def _demo_review(review: Json) -> None:
    print_line("")
    print_line(f"Sent {review['sent']} inputs of new classes. The server's inbox has these groups:")
    for group in review["groups"]:
        print_indented(f"{len(group['inputs'])} inputs: {SHIFTS[group['kind']].format_map(group)}")
    print_line(f"Labelled {review['labelled']} of them {review['label']}, as you would in Review.")


def _demo_files(files: Json) -> None:
    store, data, example = (shlex.quote(files[key]) for key in ("store", "data", "example"))
    print_line("")
    print_line(f"The store is in {store}, and its data in {data}. Try next:")
    print_line(f"  expertgate tasks --store {store}")
    print_line(f"  expertgate predict {example} --store {store}")
    print_line(f"  expertgate report {data}/* --store {store}")
    print_line(f"  expertgate learn YOUR_DATA --store {store}")
    inbox = f" --inbox {shlex.quote(files['inbox'])}" if files["inbox"] else ""
    print_line(f"  expertgate serve --store {store}{inbox}")
    print_line(f"  curl --data-binary @{example} http://127.0.0.1:8000/predict")


DEMO_STAGES: dict[str, Callable[[Any], None]] = {
    "learned": task_learned,
    "evaluation": evaluation,
    "answer": _demo_answer,
    "review": _demo_review,
    "extended": task_learned,
    "new_answer": _demo_answer,
    "files": _demo_files,
}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else str(len(value) if isinstance(value, list) else value)


def job_submitted(job: Json) -> None:
    """Print a detached job's id."""
    print(job["job"])
