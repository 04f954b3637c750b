"""Bulk `predict`, in turn with the bare backbone and Avalanche's ExpertGate."""

from collections.abc import Callable, Sequence
from itertools import cycle
from statistics import median
from typing import Any
from unittest import mock

import torch
import torchvision

from benchmarks.accuracy.streams import IMAGE_SIZE
from benchmarks.speed.bench import Bench, rate
from benchmarks.tables import Tables
from orchestrator import Ensemble
from orchestrator.progress import begin
from workloads.batching import batched
from workloads.reading.images import to_pixels

ROUNDS = 15
IMAGES = 256
AVALANCHE_IMAGES = 2


def throughput(bench: Bench) -> Tables:
    ensemble = Ensemble.open(bench.store)
    images = [case.image for case in bench.cases]
    turns = batched(cycle(images), IMAGES)
    peer = _avalanche([len(task["classes"]) for task in ensemble.tasks()])
    ensemble.predict(images[-4 * IMAGES :])  # loads the experts, and the reranker's caches
    peer(images[:1])

    dtype, batch = bench.best_bare
    contenders: dict[str, Callable[[], float]] = {
        "Expert Gate": lambda: rate(IMAGES, lambda: ensemble.predict(next(turns))),
        f"The bare backbone, in {dtype} and batches of {batch}": bench.bare_rate,
        "The backbone as Expert Gate runs it": bench.frozen_rate,
        "Avalanche's ExpertGate": lambda: rate(
            AVALANCHE_IMAGES, lambda: peer(images[:AVALANCHE_IMAGES])
        ),
    }
    begin(bench.progress, "timing")
    rounds = [[measure() for measure in contenders.values()] for _ in range(ROUNDS)]
    return {
        "Throughput": [
            {
                "method": name,
                "images a second": median(rates[column] for rates in rounds),
                "ours over it": median(rates[0] / rates[column] for rates in rounds),
            }
            for column, name in enumerate(contenders)
        ]
    }


def _avalanche(classes: Sequence[int]) -> Callable[[Sequence[bytes]], None]:
    """Build Avalanche's ExpertGate on random AlexNets. It can route only one image at a time."""
    from avalanche.models.expert_gate import ExpertAutoencoder, ExpertGate, ExpertModel

    alexnet = torchvision.models.alexnet
    shape = alexnet().features(torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE)).shape[1:]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with mock.patch.object(torchvision.models, "alexnet", side_effect=lambda weights: alexnet()):
        model: Any = ExpertGate(shape, device)
        for task, count in enumerate(classes):
            model.autoencoder_dict[str(task)] = ExpertAutoencoder(shape, 100, device)
            model.expert_dict[str(task)] = ExpertModel(count, "alexnet", device, True)
    model.temp = 2
    model.eval()

    @torch.inference_mode()
    def predict(images: Sequence[bytes]) -> None:
        for image in images:
            pixels = to_pixels(image, IMAGE_SIZE).to(device)
            model(pixels.permute(2, 0, 1)[None] / 255).argmax().item()

    return predict
