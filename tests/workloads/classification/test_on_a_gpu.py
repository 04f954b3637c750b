import pytest
import torch

from orchestrator import Ensemble
from orchestrator.inference.experts import ExpertCache
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload

pytestmark = pytest.mark.gpu


def test_pixels_arrive_whole_through_pinned_memory(learned):
    backbone = load_workload(Store(learned)).backbone
    batches = [torch.full((32, 48, 48, 3), shade, dtype=torch.uint8) for shade in range(20)]
    sent = [backbone.normalise(batch) for batch in batches]
    assert all(map(torch.equal, sent, (backbone.normalise(batch.cuda()) for batch in batches)))


def test_an_expert_that_leaves_the_cache_frees_its_gpu_memory(learned):
    store = Store(learned)
    experts, tasks = ExpertCache(store, load_workload(store), max_bytes=1), store.snapshot().tasks
    before = torch.cuda.memory_allocated()
    experts[tasks["digits"]]
    assert torch.cuda.memory_allocated() > before
    experts[tasks["shapes"]]
    assert torch.cuda.memory_allocated() == before


def test_no_gpu_memory_is_taken_by_a_prediction_that_is_told_to_use_none(learned, data):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    records = Ensemble.open(learned).predict(data / "digits/test", gpu=False, reject=False)
    assert {record["task"] for record in records} == {"digits"}
    assert torch.cuda.max_memory_allocated() == before
