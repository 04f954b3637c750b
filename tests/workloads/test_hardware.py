import pytest
import torch

from workloads.hardware import best_dtype


@pytest.mark.parametrize(
    ("feature", "dtype"),
    [("avx512_f", torch.float32), ("avx512_bf16", torch.bfloat16), ("amx_bf16", torch.bfloat16)],
)
def test_bfloat16_is_used_only_where_the_processor_has_it(monkeypatch, feature, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert best_dtype(torch.device("cpu")) == dtype
