"""Learns or extends each task that reviewers have labelled inputs for, and clears those inputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path

from orchestrator.context import Context
from orchestrator.data.scratch import scratch_folder
from orchestrator.discovery.inbox import Decision, Inbox, Part, check_has_discovery, input_id
from orchestrator.learning.backends import Backend, StartBackend, ray_backend
from orchestrator.learning.confirmation import Confirm
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.pipeline import Warn, learn_tasks
from orchestrator.schemas import TaskRecord
from orchestrator.store.files import prefetch
from orchestrator.store.locations import Location
from workloads.errors import ExpertGateError
from workloads.spelling import option

OWN_FAULTS = ("invalid_input", "invalid_option", "confirmation_required")
"""The codes of errors that concern one task, and need not stop the others."""


def learn_inbox(
    context: Context,
    place: Location,
    options: LearnOptions,
    confirm: Confirm,
    warn: Warn,
    start_backend: StartBackend = ray_backend,
) -> Iterator[TaskRecord]:
    """Yield each task as it is committed. If any is refused, raise once the rest are learned."""
    context.check_writable()
    check_has_discovery(context.store)
    if options.replace:
        raise ExpertGateError(
            f"An inbox only adds to tasks. Leave out {option('replace')}.", "invalid_option"
        )
    inbox, refusals = Inbox.open(place, context.store.namespace), []
    labelled: dict[str, dict[str, Decision]] = defaultdict(dict)
    for key, decision in inbox.decisions(inbox.having(Part.ENTRY, Part.DECISION)).items():
        if decision.task:
            labelled[decision.task][key] = decision

    with ExitStack() as stack:

        @cache
        def backend() -> Backend:
            return stack.enter_context(start_backend(context, options))

        for task, decisions in sorted(labelled.items()):
            own = options.for_task(exists=task in context.snapshot().tasks)
            with scratch_folder() as folder:
                data = {task: _download(inbox, decisions, folder)}
                try:
                    [record] = learn_tasks(
                        context, data, own, confirm, warn, lambda *_: nullcontext(backend())
                    )
                except ExpertGateError as error:
                    if error.code not in OWN_FAULTS:
                        raise
                    refusals.append(error)
                    continue
            _name_suspects(record, inbox)
            for key, latest in inbox.decisions(decisions).items():
                if latest == decisions[key]:  # otherwise the next run learns the new label
                    inbox.delete(key)
            yield record
    if refusals:
        lines = [*map(str, refusals), "What was not learned stays in the inbox, with its labels."]
        raise ExpertGateError("\n".join(lines), refusals[0].code)


def _name_suspects(record: TaskRecord, inbox: Inbox) -> None:
    """Name each by the file that was sent and by its id, in place of the copy that was learned."""
    suspects = {Path(each["input"]).name: each for each in record.get("suspects", ())}
    for key, entry in inbox.entries(suspects).items():
        suspects[key]["input"] = f"{entry.name} ({key})"


def _download(
    inbox: Inbox, decisions: Mapping[str, Decision], folder: Path
) -> list[tuple[Path, str | None]]:
    """Copy the inputs, which a server may delete meanwhile, and pair them with their labels."""

    def copy(key: str) -> Path | None:
        if input_id(content := inbox.read(key, Part.CONTENT) or b"") != key:  # gone, or cut short
            return None
        (folder / key).write_bytes(content)
        return folder / key

    return [
        (path, decisions[path.name].label) for path in prefetch(copy, sorted(decisions)) if path
    ]
