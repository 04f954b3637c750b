import copy

import pytest
import torch
from timm.models.vision_transformer import Block
from torch import nn

from workloads.classification.frozen import freeze
from workloads.hardware import best_dtype

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "options", [{}, {"init_values": 0.3, "qkv_bias": True}, {"act_layer": nn.Tanh}]
)
@torch.no_grad()
def test_frozen_blocks_compute_what_they_did(options):
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(32, 2, **options)).eval()
    for parameter in blocks.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    x, dtype = torch.randn(3, 5, 32), best_dtype(CPU)
    frozen = freeze(copy.deepcopy(blocks), CPU, dtype)
    torch.testing.assert_close(frozen(x.to(dtype)).float(), blocks(x), atol=0.06, rtol=0.02)
