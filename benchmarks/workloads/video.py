"""The Expert Gate paper's driving experiment."""

import shutil
from pathlib import Path

import torch

from benchmarks.tables import Row, Tables
from benchmarks.workloads.running import learn_each, train_alone
from orchestrator.progress import Progress, begin
from workloads.base import Data, Json, Outcome, Plan, SavedExpert
from workloads.batching import batched
from workloads.settings import Transfer
from workloads.video.training import VideoOptions
from workloads.video.workload import Video

DOMAINS = ("highway", "residential", "city")
SEQUENTIAL: dict[str, Transfer] = {"fine-tuned": "finetune", "with LwF": "lwf"}


def video(data: Path, scratch: Path, progress: Progress) -> Tables:
    tasks, workload = {name: data / "video" / name for name in DOMAINS}, Video({}, {})
    ensemble, learned = learn_each(scratch / "store", "video", tasks, progress)
    ours: dict[str, Json] = {
        name: dict(metrics) for name, metrics in ensemble.evaluate(tasks)["tasks"].items()
    }
    rows = [_row("Expert Gate", {name: ours[name]["l1_ratio"] for name in tasks})]

    def add_baseline(method: str, saved: SavedExpert) -> None:
        rows.append(_row(method, {name: _ratio(saved, path) for name, path in tasks.items()}))

    begin(progress, "the baselines")
    first = train_alone(workload, tasks[DOMAINS[0]], Plan())
    for method, transfer in SEQUENTIAL.items():
        model = first
        for name in DOMAINS[1:]:
            model = train_alone(workload, tasks[name], Plan(model, transfer))
        add_baseline(f"One model {method} in sequence", model)
    (pooled := scratch / "joint").mkdir()
    for name, path in tasks.items():
        shutil.copy(path / "train.parquet", pooled / f"{name}.parquet")
    all_steps = {"steps": len(tasks) * VideoOptions().steps}
    add_baseline("Joint training", train_alone(workload, pooled, Plan(options=all_steps)))

    routing = [
        {"task": name}
        | {key: learned[name][key] for key in ("parent", "seconds")}
        | {key: ours[name][key] for key in ("l1", "routing_accuracy", "rejected")}
        for name in tasks
    ]
    return {"Video: L1 over that of copying": rows, "Video: the ensemble": routing}


def _row(method: str, ratios: dict[str, float]) -> Row:
    return {"method": method, **ratios, "mean": sum(ratios.values()) / len(ratios)}


def _ratio(saved: SavedExpert, data: Path) -> float:
    workload, figures = Video({}, {}), []
    for batch in batched(workload.tests(Data(data), saved.details)):
        encoding = workload.encode([sample.load() for sample in batch])
        answers = workload.expert(saved).answer(encoding, torch.arange(len(batch)))
        for sample, answer in zip(batch, answers, strict=True):
            figures.append(workload.measure(Outcome(sample.truth, answer, answer, True, True)))
    return sum(errors["l1"] for errors in figures) / sum(errors["copy"] for errors in figures)
