import pytest
import torch
import torch.nn.functional as F
from torch import nn

from workloads.classifier.adapters import Segment, applying
from workloads.classifier.packed import PackedLinear
from workloads.hardware import CPU, best_dtype


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("gelu", [False, True])
def test_a_packed_layer_gives_a_plain_ones_output_and_gradients(gelu):
    torch.manual_seed(0)
    dtype, linear, gain = best_dtype(CPU), nn.Linear(48, 80).requires_grad_(False), torch.rand(80)
    inputs = [torch.randn(shape) / 3 for shape in [(3, 5, 48), (4, 48), (80, 4)]]
    (packed := PackedLinear(linear, dtype, gain, gelu)).name = "layer"

    def plain(x, down, up):
        y = (linear(x) + x @ down.T @ up.T) * gain
        return F.gelu(y) if gelu else y

    def ours(x, down, up):
        with applying([Segment({"layer.down": down.to(dtype), "layer.up": up.to(dtype)}, 3)]):
            return packed(x.to(dtype)).float()

    results = []
    for layer in (ours, plain):
        y = layer(*(leaves := [each.clone().requires_grad_() for each in inputs]))
        results.append([y, *torch.autograd.grad(y.sum(), leaves)])
    for found, right in zip(*results, strict=True):
        assert (found - right).norm() < 0.02 * right.norm()
