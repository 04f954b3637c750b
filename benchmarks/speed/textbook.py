"""The textbook design on LitServe: one pass for the gates, and another through a whole expert.

python -m benchmarks.speed.textbook STORE PORT WORKERS
"""

import os
import sys
from pathlib import Path

import litserve
import torch
from fastapi import Request
from torch import Tensor

from benchmarks.speed.bench import classification
from orchestrator.gating.router import Router
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert
from workloads.base import Encoding, Json
from workloads.batching import BATCH_SIZE


class Textbook(litserve.LitAPI):  # type: ignore[misc]
    """It has our backbone, gates and experts. The best gate always wins, and all is in memory."""

    def __init__(self, root: Path, threads: int) -> None:
        super().__init__(max_batch_size=BATCH_SIZE, batch_timeout=0.002)
        self._root, self._threads = root, threads

    def setup(self, device: str) -> None:
        torch.set_num_threads(self._threads)
        store = Store(self._root)
        snapshot = store.snapshot()
        self._workload = classification(store)
        self._gates = Router(store).index(snapshot.version)
        self._experts = {
            name: self._workload.expert(load_expert(store, task))
            for name, task in snapshot.tasks.items()
        }
        for expert in self._experts.values():
            expert.early_exit_threshold = 1  # no input exits early

    def decode_request(self, request: Request) -> Tensor:
        return self._workload.prepare(request["file"].file.read())

    def predict(self, pixels: Tensor) -> list[Json]:
        backbone = self._workload.backbone
        features = self._workload.encode(list(pixels)).features
        tasks = [best.task for best, *_ in self._gates.top_k(features)]
        records: dict[int, Json] = {}
        for task in set(tasks):
            rows = [row for row, routed in enumerate(tasks) if routed == task]
            expert = self._experts[task]
            depth = expert.branch.depth if expert.branch else 0
            # A whole network: the shared blocks below the expert's own, and then those.
            below = backbone.run(backbone.normalise(pixels[rows]), depth)
            encoding = Encoding(
                features[rows], [(*x, *[None] * depth) for x in zip(*below, strict=True)]
            )
            answers = expert.answer(encoding, torch.arange(len(rows)))
            records |= {row: {"task": task} | a for row, a in zip(rows, answers, strict=True)}
        return [records[row] for row in range(len(tasks))]


if __name__ == "__main__":
    root, port, workers = Path(sys.argv[1]), *map(int, sys.argv[2:])
    api = Textbook(root, max(1, (os.cpu_count() or 1) // workers))
    litserve.LitServer(api, workers_per_device=workers, timeout=120).run(
        "127.0.0.1", port, num_api_servers=1, log_level="error", generate_client_file=False
    )
