import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from workloads.classification import pretrained
from workloads.classification.backbone import (
    BackboneOptions,
    ImageBackbone,
    fetch_backbone,
    run_blocks,
)
from workloads.classifier import backbone as module
from workloads.classifier.adapters import Segment, applying, approximate, new_adapter
from workloads.classifier.branches import AdapterBranch
from workloads.hardware import best_dtype

VIT, CNN = "vit_small_patch14_dinov2.lvd142m", "resnet18.a1_in1k"


def build(name, size=56, weights=None):
    return ImageBackbone(
        *fetch_backbone(BackboneOptions(backbone=name, image_size=size, weights=weights))
    )


def random_adapter(backbone, depth, seed):
    """Each update is about a third as large as its layer's weights."""
    blocks = backbone.top(depth)
    adapter = new_adapter(blocks, backbone.run(backbone.example(), depth)[-1].float().cpu())
    generator = torch.Generator().manual_seed(seed)
    for name in (name for name in adapter if name.endswith(".up")):
        weight = blocks.get_parameter(name.removesuffix("up") + "weight")
        adapter[name].normal_(
            0, weight.norm(dim=None) / len(weight) ** 0.5 / 5, generator=generator
        )
    return adapter


def merged(backbone, adapter):
    blocks = backbone.top(len(backbone))
    for layer in {name.rpartition(".")[0] for name in adapter}:
        weight = blocks.get_parameter(f"{layer}.weight")
        weight += (adapter[f"{layer}.up"] @ adapter[f"{layer}.down"].flatten(1)).view_as(weight)
    return blocks


def distance(one, other):
    return float((one - other).norm() / other.norm())


def images(count, size=56):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0))


def check_mixed_pass(backbone, tolerance):
    depth, x = max(1, len(backbone) - 1), images(5, backbone.settings.image_size)
    adapters = [random_adapter(backbone, d, d) for d in (depth, min(2, depth))] + [{}]
    segments = list(map(Segment, map(backbone.place, adapters), (2, 2, 1)))
    mixed = backbone.adapted_features(backbone.run(x.to(backbone.device), depth), segments)
    plain = backbone.gate_features(run_blocks([x], merged(backbone, {})))
    for adapter, rows in zip(adapters, torch.arange(5).split(2), strict=True):
        expected = backbone.gate_features(run_blocks([x[rows]], merged(backbone, adapter)))
        error = distance(mixed[rows], expected)
        assert error < tolerance
        assert not adapter or distance(plain[rows], expected) > 2 * error


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [VIT, CNN])
def test_a_mixed_pass_gives_each_row_what_its_merged_weights_would(
    name, dtype, device, monkeypatch, pytestconfig
):
    if dtype == torch.bfloat16 != best_dtype(torch.device(device)):
        pytest.skip("this device has no bfloat16 instructions")
    if (weights := pytestconfig.getoption("weights")) and name != VIT:
        pytest.skip("only the default backbone's weights are at hand")
    monkeypatch.setattr(module, "best_device", lambda: torch.device(device))
    monkeypatch.setattr(module, "best_dtype", lambda device: dtype)
    check_mixed_pass(build(name, weights=weights), 0.01 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name",
    ["convnext_atto", "swin_tiny_patch4_window7_224", "torchvision:vit_b_32", "test_efficientnet"],
)
def test_so_it_does_on_other_architectures(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(module, "best_device", lambda: torch.device(device))
    monkeypatch.setattr(module, "best_dtype", lambda device: torch.float32)
    torch.manual_seed(0)
    torch.save(pretrained.architecture(name, 224).state_dict(), tmp_path / "weights.pth")
    check_mixed_pass(build(name, 64, tmp_path / "weights.pth"), 1e-3)


@pytest.mark.parametrize("name", [VIT, CNN])
def test_training_sees_the_features_that_inference_will(name):
    backbone = build(name)
    adapter = random_adapter(backbone, 3, seed=0)
    lower = backbone.run(images(2).to(backbone.device), 3)
    branch = AdapterBranch(backbone, 3, adapter, torch.nn.Identity())
    served = backbone.adapted_features(lower, [Segment(backbone.place(branch.adapter()), 2)])
    assert distance(branch(lower).detach().cpu(), served) < 0.05
    branch(lower)[:, :100].sum().backward()
    assert all(factor.grad.any() for factor in branch.parameters())


def test_an_adapter_applies_only_to_the_thread_that_asked_for_it():
    backbone = build(CNN)
    x = images(1).to(backbone.device)
    plain, adapter = backbone.run(x)[-1], backbone.place(random_adapter(backbone, 3, seed=0))
    with applying([Segment(adapter, 1)]), ThreadPoolExecutor(1) as other:
        assert torch.equal(other.submit(backbone.run, x).result()[-1], plain)
        assert not torch.equal(backbone.run(x)[-1], plain)


def test_a_tuned_copy_of_low_rank_becomes_the_same_adapter():
    backbone = build(CNN)
    tuned = merged(backbone, random_adapter(backbone, 2, seed=0))
    again = merged(backbone, approximate(copy.deepcopy(tuned[-2:]), backbone.top(2)))
    torch.testing.assert_close(again.state_dict(), tuned.state_dict(), atol=1e-4, rtol=0)
