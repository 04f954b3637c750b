"""Writes one task as an ONNX file, by tracing its workload's model and its gate's novelty test."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import GateKind
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert, load_weights
from orchestrator.store.versions import Snapshot
from workloads.base import Json, Weights
from workloads.errors import ExpertGateError, first_line
from workloads.registry import find_workload

OUTPUTS = ("probabilities", "known", "novelty")
MAX_BYTES = 1500 << 20
"""Beyond about this, torch would put the weights in a second file: ONNX files end at 2 GiB."""


class _Gated(nn.Module):
    def __init__(self, model: nn.Module, kind: GateKind, gate: Weights) -> None:
        super().__init__()
        self.model, self._kind, self._gate = model, kind, gate

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        features, probabilities = self.model(inputs)
        known, ranks = self._kind.novelty(self._gate, features)
        return (probabilities, known) if ranks is None else (probabilities, known, ranks)


def export(store: Store, snapshot: Snapshot, name: str, path: Path) -> Json:
    """Write the file atomically, and return its metadata."""
    task, manifest, kind = snapshot.task(name), store.manifest, gate_kind(store.manifest.gates)
    model, input_name, example, metadata = find_workload(manifest.workload).exportable(
        manifest.settings, load_weights(store, manifest.weights), load_expert(store, task)
    )
    if sum(weight.nbytes for weight in model.parameters()) > MAX_BYTES:
        raise ExpertGateError("This task's model is too large for one ONNX file.", "invalid_option")
    gated = _Gated(model, kind, kind.load(load_weights(store, task.gate))).eval()
    try:
        with _quiet():
            program = torch.onnx.export(
                gated,
                (example,),
                input_names=[input_name],
                output_names=OUTPUTS[: len(gated(example))],
                dynamic_shapes=[{0: "batch"}],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExpertGateError(
            f"This backbone cannot be traced to ONNX ({first_line(error.__cause__ or error)}). "
            "Learn the task in a store with another.",
            "invalid_option",
        ) from None
    assert program
    about = {"task": name, "version": snapshot.version.number, "classes": list(task.classes)}
    program.model.metadata_props.update({k: json.dumps(v) for k, v in (about | metadata).items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with tempfile.TemporaryDirectory(prefix=".expertgate-", dir=path.parent) as folder:
        program.save(written := Path(folder, path.name), external_data=False)
        written.replace(path)
    return about | metadata


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, which a user can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
