"""One call of `discover`: predict the inputs, group the unknown ones, and write their folders."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.context import Context, check_positive
from orchestrator.data.naming import UNNAMED
from orchestrator.data.paths import check_new_folder
from orchestrator.data.scratch import scratch_folder
from orchestrator.data.staging import ReadOptions, staged
from orchestrator.discovery.groups import Observation, find_groups, novelty_of
from orchestrator.discovery.inbox import Inbox, check_has_discovery, is_inbox
from orchestrator.progress import begin
from orchestrator.schemas import GroupRecord
from workloads.base import Sample
from workloads.errors import ExpertGateError
from workloads.registry import find_workload
from workloads.rows import Rows

MAX_INPUTS = 100_000
"""The search for neighbours compares every pair."""
MAX_STEM = 60


def discover(
    context: Context,
    sources: Sequence[Any],
    output: Path | None,
    count: int | None,
    reading: ReadOptions,
    warn: Callable[[str, str], None],
) -> list[GroupRecord]:
    """Group what the ensemble does not know, and copy each group to a folder in `output`."""
    store = context.store
    check_has_discovery(store)
    context.snapshot().check_not_empty()
    if count is not None:
        check_positive("groups", count)
    if output:
        check_new_folder(output)
    workload = find_workload(store.manifest.workload)

    with staged(workload, reading, context.progress) as staging, scratch_folder() as scratch:
        inboxes = {
            index: list(Inbox.open(source, store.namespace).samples())
            for index, source in enumerate(sources)
            if is_inbox(source)
        }

        def samples() -> Iterator[Sample]:
            """They are read again for each pass, so that none is held in memory."""
            for index, source in enumerate(sources):
                yield from (
                    inboxes[index] if index in inboxes else staging.inputs(workload, [source])
                )

        total = _count(samples())
        features, inputs, positions, errors = Rows(scratch / "features"), [], [], []
        with context.predictor() as predictor:
            advance = begin(context.progress, "predicting", total)
            for position, (name, made) in enumerate(predictor.predict_samples(samples())):
                if isinstance(made, ExpertGateError):
                    errors.append((staging.original(name), staging.original(str(made))))
                else:
                    answer = made.selection.task, made.answer[workload.answer_key]
                    inputs.append(
                        Observation(staging.original(name), *answer, novelty_of(made.route))
                    )
                    positions.append(position)
                    features.append(made.features[None])
                del made  # it holds its batch's activations
                advance(1)
        if errors and not inputs:
            raise ExpertGateError("No input can be read. {}: {}".format(*errors[0]))
        for name, error in errors:
            warn(name, error)

        begin(context.progress, "grouping")
        groups = find_groups(store, predictor.snapshot, features, inputs, count)
        for number, (_, record) in enumerate(groups, 1):
            record["group"] = f"{UNNAMED}{number:0{len(str(len(groups)))}}"
        if output:
            folders = {positions[row]: own["group"] for rows, own in groups for row in rows}
            _write_folders(context, samples(), folders, output, warn)
    return [record for _, record in groups]


def _count(samples: Iterable[Sample]) -> int:
    if (total := sum(1 for _ in islice(samples, MAX_INPUTS + 1))) > MAX_INPUTS:
        raise ExpertGateError(f"There are over {MAX_INPUTS:,} inputs. Give fewer at a time.")
    return total


def _write_folders(
    context: Context,
    samples: Iterable[Sample],
    folders: Mapping[int, str],
    output: Path,
    warn: Callable[[str, str], None],
) -> None:
    """Copy the samples at some positions, each under a name like its own."""
    output.mkdir(parents=True, exist_ok=True)
    advance = begin(context.progress, "writing the groups", len(folders))
    for position, sample in enumerate(samples):
        if position not in folders:
            continue
        try:
            content, suffix = context.workload.to_file(sample.load())
        except ExpertGateError as error:  # it has gone since it was predicted
            warn(sample.name, str(error))
            continue
        (folder := output / folders[position]).mkdir(exist_ok=True)
        # The position keeps names apart, even when a user merges two folders.
        stem = re.sub(r"[^\w-]", "_", Path(sample.name).stem[:MAX_STEM])
        (folder / f"{stem}-{position}{suffix}").write_bytes(content)
        advance(1)
