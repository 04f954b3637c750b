import copy

import pytest
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import nn

from workloads.classification.frozen import freeze
from workloads.classifier.packed import can_pack
from workloads.hardware import best_dtype

CPU = torch.device("cpu")


def reference_linear(x, weight, bias, post_op, scalars, algorithm):
    y = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
    return (F.gelu(y, approximate=algorithm) if post_op == "gelu" else y).bfloat16()


@pytest.fixture(params=["reference", "oneDNN"])
def kernels(request, monkeypatch):
    """oneDNN's bfloat16 operators need CPU support. The reference versions run anywhere."""
    if request.param == "reference":
        operators = {
            "_reorder_linear_weight": lambda w, _: w,
            "_linear_pointwise": reference_linear,
        }
        for name, operator in operators.items():
            monkeypatch.setattr(torch.ops.mkldnn, name, operator, raising=False)
    elif best_dtype(CPU) != torch.bfloat16:
        pytest.skip("this CPU has no bfloat16 instructions")


@pytest.fixture(params=[{}, {"init_values": 0.3, "qkv_bias": True}, {"act_layer": nn.Tanh}])
@torch.no_grad()
def blocks(request):
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(32, 2, **request.param)).eval()
    for parameter in blocks.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return blocks


@pytest.mark.skipif(not can_pack(CPU, torch.float32), reason="this CPU has no AVX2")
@torch.no_grad()
def test_packed_float32_blocks_match_the_originals(blocks):
    x = torch.randn(3, 5, 32)
    frozen = freeze(copy.deepcopy(blocks), CPU, torch.float32, pack=True)
    assert not any(isinstance(layer, nn.Linear) for layer in frozen.modules())
    torch.testing.assert_close(frozen(x), blocks(x))


@torch.no_grad()
def test_fused_bfloat16_blocks_match_the_float32_originals(kernels, blocks):
    x = torch.randn(3, 5, 32)
    frozen = freeze(copy.deepcopy(blocks), CPU, torch.bfloat16, pack=True)
    assert not any(isinstance(layer, nn.Linear) for layer in frozen.modules())
    torch.testing.assert_close(frozen(x.bfloat16()).float(), blocks(x), atol=0.06, rtol=0.02)
