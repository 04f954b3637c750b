"""The least that each piece of work could take."""

import hashlib
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch

from benchmarks.scale.actor_per_gate import seconds
from benchmarks.speed.bench import bare_pass
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert, load_workload
from workloads.base import Data
from workloads.batching import BATCH_SIZE
from workloads.classification.workload import Classification

LIBRARIES = {"classification": "timm", "text": "transformers.models.bert.modeling_bert"}
SAMPLE = 64


class Floors:
    """Each is in seconds."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self._store, self._files = Store(root), files[:: max(1, len(files) // SAMPLE)]
        self._workload = load_workload(self._store)

    def model(self, inputs: int) -> float:
        """Decoding on all cores, and the bare backbone or, where there is none, one expert."""
        decoding, alone, in_bulk = self._costs
        return (
            decoding + alone
            if inputs == 1
            else inputs * (decoding / torch.get_num_threads() + in_bulk)
        )

    def start(self, has_model: bool) -> float:
        """Starting Python, with the model's library if a command needs it."""
        library = LIBRARIES.get(self._store.manifest.workload, "torch") if has_model else "json"
        return seconds(
            lambda: subprocess.run([sys.executable, "-c", f"import {library}"], check=True)
        )

    def checksums(self) -> float:
        files = self._store.files
        return seconds(lambda: [hashlib.sha256(files.read(key)) for key in files.walk()])

    def listing(self) -> float:
        return seconds(self._store.files.walk)

    @cached_property
    def _costs(self) -> tuple[float, float, float]:
        workload, prepared = self._workload, []

        def decode() -> None:
            for file in self._files:
                [sample] = workload.inputs(Data(file.read_bytes()))
                prepared.append(workload.prepare(sample.load()))

        decoding = seconds(decode) / len(prepared)
        expert = workload.expert(
            load_expert(self._store, next(iter(self._store.snapshot().tasks.values())))
        )

        def each(count: int) -> float:
            def answer() -> object:
                return expert.answer(workload.encode(prepared[:count]), torch.arange(count))

            run: Callable[[], object] = answer
            if isinstance(workload, Classification):
                run = bare_pass(workload.backbone, workload.backbone.dtype, count)
            return min(seconds(run) for _ in range(3)) / count

        return decoding, each(1), each(min(BATCH_SIZE, len(prepared)))
