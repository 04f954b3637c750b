import pytest
import torch

from orchestrator import Ensemble, ExpertGateError
from tests.support import glyphs, learn_here
from workloads import hardware
from workloads.hardware import CPU, best_device, best_dtype


@pytest.mark.parametrize(
    ("feature", "dtype"),
    [("avx512_f", torch.float32), ("avx512_bf16", torch.bfloat16), ("amx_bf16", torch.bfloat16)],
)
def test_bfloat16_is_used_only_where_the_processor_has_it(monkeypatch, feature, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert best_dtype(torch.device("cpu")) == dtype


without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@without_a_gpu
def test_a_gpu_that_is_listed_but_runs_no_kernel_is_left_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(hardware, "_detected_device", hardware._detected_device.__wrapped__)
    assert best_device() == CPU
    assert "The GPU cannot be used (" in caplog.text


@without_a_gpu
def test_a_prediction_that_insists_on_a_gpu_is_refused_without_one(learned, data):
    with pytest.raises(ExpertGateError, match=r"no GPU that can be used \(.*CUDA"):
        Ensemble.open(learned).predict(data / "digits/test", gpu=True)


def test_a_command_that_is_told_to_use_no_gpu_never_looks_for_one(blank, monkeypatch):
    def fail():
        pytest.fail("it looked for a GPU")

    monkeypatch.setattr(hardware, "_detected_device", fail)
    learn_here(blank, "digits", pairs := glyphs("01", 8), depth=1, gpu=False)
    [record] = Ensemble.open(blank).predict(pairs[0][0], gpu=False, reject=False)
    assert record["label"] == "0"
    with pytest.raises(pytest.fail.Exception):
        Ensemble.open(blank).predict(pairs[0][0])


def test_float32_can_be_asked_for_where_bfloat16_is_native(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    assert hardware.best_dtype(hardware.CPU) == torch.bfloat16
    monkeypatch.setenv("EXPERTGATE_PRECISION", "float32")
    assert hardware.best_dtype(hardware.CPU) == torch.float32
