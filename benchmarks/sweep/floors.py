"""The least that each piece of work could take."""

import hashlib
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy.in_process import learn_sources
from benchmarks.scale.actor_per_gate import seconds
from benchmarks.speed.bench import bare_pass
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert, load_workload
from workloads.base import Data, Json
from workloads.batching import BATCH_SIZE
from workloads.classification.workload import Classification

LIBRARIES = {"classification": "timm", "text": "transformers.models.bert.modeling_bert"}


class Floors:
    """Each is in seconds."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self._store, self._files = Store(root), files[:: max(1, len(files) // BATCH_SIZE)]
        self._workload = load_workload(self._store)

    def model(self, inputs: int) -> float:
        """Decoding on all cores, and the bare backbone or, where there is none, one expert.

        It is timed afresh for each call, since a shared machine's speed drifts.
        """
        files = self._files[: 1 if inputs == 1 else BATCH_SIZE]
        prepared: list[Any] = []
        decoding = seconds(lambda: prepared.extend(self._decode(files))) / len(files)
        run = self._pass(prepared)
        passing = min(seconds(run) for _ in range(3 if inputs == 1 else 2)) / len(files)
        return inputs * (decoding / min(inputs, torch.get_num_threads()) + passing)

    def training(self, blank: Path, tasks: Mapping[str, Path], options: Json) -> float:
        """The same gradient descent, in this process and with no Ray."""
        return seconds(partial(learn_sources, blank, tasks, **options))

    @cached_property
    def start(self) -> float:
        """Starting Python."""
        return _importing("json")

    @cached_property
    def model_start(self) -> float:
        """The same, with the model's library."""
        return _importing(LIBRARIES.get(self._store.manifest.workload, "torch"))

    def checksums(self) -> float:
        files = self._store.files
        return seconds(lambda: [hashlib.sha256(files.read(key)) for key in files.walk()])

    def _decode(self, files: list[Path]) -> list[Any]:
        samples = (next(iter(self._workload.inputs(Data(file.read_bytes())))) for file in files)
        return [self._workload.prepare(sample.load()) for sample in samples]

    def _pass(self, prepared: list[Any]) -> Callable[[], object]:
        workload, store = self._workload, self._store
        if isinstance(workload, Classification):
            return bare_pass(workload.backbone, workload.backbone.dtype, len(prepared))
        expert = workload.expert(load_expert(store, next(iter(store.snapshot().tasks.values()))))
        return lambda: expert.answer(workload.encode(prepared), torch.arange(len(prepared)))


def _importing(library: str) -> float:
    return seconds(partial(subprocess.run, [sys.executable, "-c", f"import {library}"], check=True))
