import pytest
import timm
import torch
import torchvision

from workloads.classification import pretrained
from workloads.classification.backbone import BackboneOptions, ImageBackbone, fetch_backbone
from workloads.classifier import backbone as module
from workloads.errors import ExpertGateError


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(module, "best_dtype", lambda device: torch.float32)
    monkeypatch.setattr(module, "best_device", lambda: torch.device("cpu"))


def build(name, size=64, weights=None):
    return ImageBackbone(
        *fetch_backbone(BackboneOptions(backbone=name, image_size=size, weights=weights))
    )


@pytest.mark.parametrize(
    ("name", "options", "blocks"),
    [("vit_small_patch14_dinov2.lvd142m", {"img_size": 56}, 13), ("resnet18.a1_in1k", {}, 9)],
)
def test_the_blocks_are_the_pretrained_model_and_resume_at_any_depth(name, options, blocks):
    images = torch.randn(2, 3, 56, 56)
    expected = timm.create_model(name, pretrained=True, **options).eval().forward_features(images)
    backbone = build(name, 56)
    activations = backbone.run(images)
    assert len(backbone) == blocks
    for depth in range(1, blocks + 1):
        assert torch.allclose(backbone.top(depth)(activations[-1 - depth]), expected, atol=1e-4)
    whole = backbone.gate_features([*activations[:-1], expected])
    assert torch.allclose(backbone.gate_features(activations), whole, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "chained"),
    [
        ("torchvision:alexnet", True),
        ("torchvision:resnet18", True),
        ("torchvision:mobilenet_v3_small", True),
        ("torchvision:vit_b_32", True),
        ("convnext_atto", True),
        ("efficientnet_b0", True),
        ("xcit_nano_12_p16_224", False),
    ],
)
def test_other_architectures_load_from_a_local_file(tmp_path, name, chained):
    """The file's weights are arbitrary: this checks that they are the ones used."""
    saved = pretrained.architecture(name, 224).state_dict()
    torch.save(saved, tmp_path / "weights.pth")
    backbone = build(name, 64, tmp_path / "weights.pth")
    assert backbone.settings.chained == chained
    kernel = next(p for p in backbone.top(len(backbone)).parameters() if p.ndim == 4)
    assert any(torch.equal(kernel, tensor) for tensor in saved.values())
    features = backbone.gate_features(backbone.run(torch.randn(2, 3, 64, 64)))
    assert features.shape[0] == 2
    assert features.isfinite().all()


def test_weights_with_another_classifier_fit_but_those_of_another_model_do_not(tmp_path):
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), path := tmp_path / "w.pt")
    assert len(build("torchvision:resnet18", weights=path)) == 9
    with pytest.raises(ExpertGateError, match=r"does not fit resnet34: it has no layer1\.2"):
        build("resnet34", weights=path)


def test_a_pickle_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weight": Trap()}, tmp_path / "w.pt")
    with pytest.raises(ExpertGateError, match="cannot be read as weights"):
        build("resnet18", weights=tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_weights_that_cannot_be_had_are_not_replaced_by_random_ones(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ExpertGateError, match=r"could not be fetched.*`weights`") as raised:
        build("resnet18.a1_in1k")
    assert raised.value.code == "download_failed"


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(ExpertGateError, match=r"such as resnet18\.a1_in1k"):
        build("resnet18.a1_in1")


@pytest.mark.parametrize(
    ("name", "has_class_token"),
    [("vit_wee_patch16_reg1_gap_256", False), ("vit_small_patch14_reg4_dinov2", True)],
)
def test_a_register_is_not_read_as_the_class_token(tmp_path, name, has_class_token):
    torch.save(pretrained.architecture(name, 112).state_dict(), tmp_path / "weights.pth")
    backbone = build(name, 112, tmp_path / "weights.pth")
    *_, last = activations = backbone.run(torch.randn(2, 3, 112, 112))
    summary = last[:, 0] if has_class_token else last[:, backbone.settings.prefix_tokens :].mean(1)
    for features in backbone.gate_features(activations), backbone.branch_features(last):
        assert torch.cosine_similarity(features[:, : last.shape[2]], summary).min() > 0.9999
