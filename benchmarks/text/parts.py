"""The parts of `python -m benchmarks text`. They share the stores in one folder."""

import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median, quantiles

from benchmarks.accuracy.in_process import evaluate, learn
from benchmarks.accuracy.streams import Stream
from benchmarks.speed.bench import rate
from benchmarks.tables import Tables
from benchmarks.text import peers, streams
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.store.store import Store
from workloads.base import Json

STREAMS = {"CLINC150": streams.clinc, "Banking77": streams.banking}
REJECTED = 3
"""The percentage of known queries that is called unknown."""
ROUNDS = 5
TIMED_TEXTS = 1024
ENCODE_BATCHES = (32, 64, 128)


@dataclass(frozen=True)
class TextBench:
    data: Path
    folder: Path
    encoder: str
    progress: Progress

    def accuracy(self) -> Tables:
        rows = []
        for name, read in STREAMS.items():
            metrics = evaluate(root := self._store(name), read(self.data))
            tasks = Ensemble.open(root).tasks()
            rows.append(
                {"stream": name}
                | {key: metrics.get(key) for key in ("accuracy", "routing_accuracy", "rejected")}
                | {"adapters": sum(task["depth"] > 0 for task in tasks)}
                | {"in families": sum(task["family"] is not None for task in tasks)}
            )
        return {"Text accuracy": rows}

    def out_of_scope(self) -> Tables:
        """By the gates' own thresholds, and where exactly 3% of the test queries are rejected."""
        ensemble = Ensemble.open(self._store("CLINC150"))
        known = ensemble.predict(streams.test_texts(streams.clinc(self.data)))
        strange = ensemble.predict(streams.out_of_scope(self.data))
        novelties = [[each["novelty"] or 0 for each in own] for own in (known, strange)]
        limit = quantiles(novelties[0], n=100)[99 - REJECTED]
        shares = {
            "The default": [fmean(not each["known"] for each in own) for own in (known, strange)],
            f"Novelty over {limit:.4f}": [fmean(n > limit for n in own) for own in novelties],
        }
        return {
            "Out of scope": [
                {"threshold": name, "known rejected": lost, "out of scope caught": caught}
                for name, (lost, caught) in shares.items()
            ]
        }

    def other_tasks(self) -> Tables:
        """What two tasks that are not intents cost the ten that are."""
        clinc, others = streams.clinc(self.data), streams.tasks_in(self.data / "text" / "other")
        before = evaluate(self._store("CLINC150"), clinc)["accuracy"]
        if not (root := self.folder / "with-others").exists():
            shutil.copytree(self._store("CLINC150"), root)
        learn(root, others, self.progress)
        own = {name: task["accuracy"] for name, task in evaluate(root, others)["tasks"].items()}
        after = evaluate(root, clinc)["accuracy"]
        return {"Other tasks": [{"CLINC150 before": before, "after": after} | own]}

    def klda(self) -> Tables:
        return self._peer("KLDA", partial(peers.klda, encoder=peers.sentence_encoder(self.encoder)))

    def setfit(self) -> Tables:
        return self._peer("SetFit", partial(peers.setfit, name=self.encoder))

    def speed(self) -> Tables:
        """`predict` in turn with `encode`, which sorts by length, at its best batch size."""
        encoder, rows = peers.sentence_encoder(self.encoder), []
        for name, read in STREAMS.items():
            ensemble, texts = Ensemble.open(self._store(name)), streams.test_texts(read(self.data))
            begin(self.progress, f"timing {name}")
            sample = partial(random.Random(0).sample, texts, TIMED_TEXTS)
            ensemble.predict(some := sample())  # loads the experts, and the reranker's caches
            encoders = (partial(encoder.encode, batch_size=size) for size in ENCODE_BATCHES)
            encode = max(encoders, key=lambda each: rate(TIMED_TEXTS, partial(each, some)))
            rounds = [
                [rate(TIMED_TEXTS, partial(run, some)) for run in (ensemble.predict, encode)]
                for some in (sample() for _ in range(ROUNDS))
            ]
            ours, theirs = map(median, zip(*rounds, strict=True))
            ratio = median(own / other for own, other in rounds)
            rows.append({"stream": name, "predict": ours, "encode": theirs, "ratio": ratio})
        return {"Texts a second": rows}

    def _peer(self, method: str, run: Callable[[Stream], tuple[float, Json]]) -> Tables:
        rows = []
        for name, read in STREAMS.items():
            begin(self.progress, f"{method} on {name}")
            accuracy, settings = run(read(self.data))
            rows.append({"stream": name, "accuracy": accuracy, "settings": str(settings)})
        return {method: rows}

    def _store(self, name: str) -> Path:
        """Learn a stream. The tasks that its store has already are skipped."""
        if not Store.exists(root := self.folder / name):
            Ensemble.create(root, workload="text", backbone=self.encoder)
        learn(root, STREAMS[name](self.data), self.progress)
        return root
