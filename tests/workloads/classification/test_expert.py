import shutil

import pytest
import torch

from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert, load_workload
from tests.support import glyphs, learn_here, stripes
from workloads.classification.backbone import ImageBackbone


@pytest.fixture(scope="module")
def store(learned, tmp_path_factory):
    """It has two experts of depth 2: digits and letters."""
    root = shutil.copytree(learned, tmp_path_factory.mktemp("experts") / "store")
    learn_here(root, "letters", glyphs("KWMX", 6), depth=2)
    return Store(root)


@pytest.fixture
def passes(monkeypatch):
    """The rows of each segment, for each pass through adapters."""
    seen, run = [], ImageBackbone.adapted_features

    def record(backbone, lower, segments):
        seen.append([segment.rows for segment in segments])
        return run(backbone, lower, segments)

    monkeypatch.setattr(ImageBackbone, "adapted_features", record)
    return seen


def load(store, names, images):
    workload = load_workload(store)
    experts = [workload.expert(load_expert(store, store.snapshot().task(n))) for n in names]
    return workload, experts, workload.encode([workload.prepare(image) for image, _ in images])


def test_the_adapter_runs_only_below_the_early_exit_threshold(store, passes):
    _, [expert], encoding = load(store, ["digits"], glyphs("017", 1) + stripes(1))
    confidences = expert.head(encoding.features).softmax(1).amax(1)
    expert.early_exit_threshold = float(confidences.sort().values[1:3].mean())
    answers = expert.answer(encoding, torch.arange(6))
    assert passes == [[2]]
    unchanged = [
        a["confidence"] == pytest.approx(c, abs=1e-4)
        for a, c in zip(answers, confidences.tolist(), strict=True)
    ]
    assert unchanged == (confidences > expert.early_exit_threshold).tolist()


def test_rows_of_different_adapters_share_a_pass_and_keep_their_own_answers(store, passes):
    workload, experts, encoding = load(store, ["digits", "letters"], glyphs("0K1W7", 1, seed=1))
    for expert in experts:
        expert.early_exit_threshold = 1
    pairs = [(row, experts[row % 2]) for row in range(5)]
    together = workload.answer_batch(encoding, pairs)
    assert passes == [[3, 2]]
    assert [answer["label"] for answer in together] == list("0K1W7")
    for (row, expert), answer in zip(pairs, together, strict=True):
        [alone] = expert.answer(encoding, torch.tensor([row]))
        assert alone["confidence"] == pytest.approx(answer["confidence"], abs=0.02)
