"""KLDA and SetFit on the store's encoder, each with all the classes of a stream."""

import random
import tempfile
from contextlib import redirect_stdout
from sys import stderr
from typing import Any

import torch

from benchmarks.accuracy import peer_methods
from benchmarks.accuracy.peer_features import Features
from benchmarks.accuracy.peers import Peer, accuracies, tune
from benchmarks.accuracy.streams import Stream
from workloads.base import FOLDS, Json
from workloads.hardware import best_device, best_dtype

KLDA = Peer("KLDA", peer_methods.klda, {"gamma": (0.25, 1), "ridge": (0.0001, 0.001, 0.01, 0.1)})
SETFIT_SHOTS = 8
SETFIT_STEPS = 100
"""One epoch of all its pairs would be about 90,000 steps on CLINC150."""


def sentence_encoder(name: str) -> Any:
    """The same model as the store's, at the same precision."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, model_kwargs={"dtype": best_dtype(best_device())})


def klda(stream: Stream, encoder: Any) -> tuple[float, Json]:
    """An ensemble of five, as published. Its statistics add up, so one fit equals a stream's."""
    train, test = (_features(stream, split, encoder) for split in ("train", "test"))
    _, settings = tune(KLDA, train)
    return _mean(KLDA.method(train, test)(**settings), test), settings


def setfit(stream: Stream, name: str) -> tuple[float, Json]:
    """The encoder is tuned on a few samples of each class, and the head is fitted to all."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    texts, labels, _ = _flatten(stream, "train")
    rng, rows_of = random.Random(0), dict[int, list[int]]()
    for row, label in enumerate(labels):
        rows_of.setdefault(label, []).append(row)
    few = [row for rows in rows_of.values() for row in rng.sample(rows, SETFIT_SHOTS)]
    model = SetFitModel.from_pretrained(name, head_params={"max_iter": 300, "C": 100})
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(stderr):
        options = TrainingArguments(
            folder, num_iterations=20, max_steps=SETFIT_STEPS, save_strategy="no", report_to="none"
        )
        sample = Dataset.from_dict(
            {"text": [texts[r] for r in few], "label": [labels[r] for r in few]}
        )
        Trainer(model, options, sample).train()
    model.model_body.to(best_dtype(best_device()))
    train, test = (_features(stream, split, model.model_body) for split in ("train", "test"))
    model.model_head.fit(train.x, train.labels)
    scores = torch.tensor(model.model_head.predict_proba(test.x))
    return _mean(scores, test), {"samples a class": SETFIT_SHOTS, "steps": SETFIT_STEPS}


def _flatten(stream: Stream, split: str) -> tuple[list[str], list[int], list[int]]:
    classes = [(name, label) for name, task in stream.items() for label in task.classes]
    index = {key: number for number, key in enumerate(classes)}
    rows = [
        (text.decode(), index[name, label], number)
        for number, (name, task) in enumerate(stream.items())
        for text, label in getattr(task, split)
    ]
    return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]


def _features(stream: Stream, split: str, encoder: Any) -> Features:
    texts, labels, tasks = _flatten(stream, split)
    values = encoder.encode(texts, convert_to_tensor=True).float().cpu()
    folds = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0)) % FOLDS
    return Features(values, torch.tensor(labels), torch.tensor(tasks), folds == 0)


def _mean(scores: torch.Tensor, test: Features) -> float:
    return sum(each := accuracies(scores, test)) / len(each)
