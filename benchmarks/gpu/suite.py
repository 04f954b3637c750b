"""Runs the `gpu` tests, then compares answers with the CPU's, then times each part."""

import re
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.accuracy.in_process import learn
from benchmarks.accuracy.streams import Stream, read_task
from benchmarks.gpu.timings import Size, Timings
from benchmarks.speed.bench import classification
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.gating.index import FullScan
from orchestrator.gating.router import Router
from orchestrator.progress import Progress, begin
from orchestrator.store.store import Store
from workloads.classification.demo import write_demo
from workloads.hardware import allowing_gpu, best_device, best_dtype

ROOT = Path(__file__).parents[2]
FULL = Size(224, tasks=3, gates=(10_000, 100_000, 1_000_000), training_images=6000, seconds=2)
SMALL = Size(56, tasks=2, gates=(100,), training_images=64, seconds=0.1)
TEST_SECONDS = 240
MIN_SAME_ANSWERS = 0.98
MAX_GATE_DIFFERENCE = 1e-3
"""Relative, and on the same features. The gates compute in float32 on either device."""


def gpu(weights: Path, folder: Path, progress: Progress, small: bool) -> Tables:
    """Every check has a `passed` column. Without a GPU it runs at a small size."""
    device = best_device()
    size = SMALL if small or device.type == "cpu" else FULL
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    machine = {"device": name, "torch": torch.__version__, "precision": str(best_dtype(device))}
    begin(progress, "running the gpu tests")
    checks = [_run_tests(weights)]

    tasks = list(write_demo(folder / "data").tasks.items())[-size.tasks :]
    stream, root = {name: read_task(path) for name, path in tasks}, folder / "store"
    Ensemble.create(root, weights=weights, image_size=size.pixels)
    learn(root, stream, progress, depth=2 if size is SMALL else None)
    begin(progress, "comparing with the CPU")
    checks += _agreement(root, stream)
    return {
        "Machine": [machine | {"pixels": size.pixels}],
        "Checks": checks,
        "Speed": Timings(root, folder / "cache", size, progress).rows(),
    }


def _run_tests(weights: Path) -> Row:
    """Only the files that have such tests are collected, since others import Ray."""
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--weights={weights.resolve()}"]
    result = subprocess.run(
        [*command, *files], cwd=ROOT, capture_output=True, text=True, timeout=TEST_SECONDS
    )
    if result.returncode:
        print(result.stdout, result.stderr, file=sys.stderr)
    counts = ", ".join(re.findall(r"\d+ (?:passed|failed|skipped|errors?)\b", result.stdout[-200:]))
    return {"check": "The gpu tests", "result": counts, "passed": not result.returncode}


def _agreement(root: Path, stream: Stream) -> list[Row]:
    images = [image for task in stream.values() for image, _ in task.test]
    ours, on_cpu = (
        [
            (r["known"], (r.get("nearest") or r)["task"], (r.get("nearest") or r)["label"])
            for r in rs
        ]
        for rs in (Ensemble.open(root).predict(images, gpu=gpu) for gpu in (None, False))
    )
    same = sum(one == other for one, other in zip(ours, on_cpu, strict=True)) / len(images)

    workload, version = classification(store := Store(root)), store.snapshot().version
    features, errors = workload.encode(list(map(workload.prepare, images))).features, []
    for allowed in (True, False):
        with allowing_gpu(allowed):
            index = Router(root).index(version)
        assert isinstance(index, FullScan)
        errors.append(index.errors(features))
    difference = float((errors[0] / errors[1] - 1).abs().max())
    return [
        {"check": "Answers as on the CPU", "result": same, "passed": same >= MIN_SAME_ANSWERS},
        {
            "check": "Gate errors' greatest relative difference from the CPU's",
            "result": f"{difference:.1e}",
            "passed": difference <= MAX_GATE_DIFFERENCE,
        },
    ]
