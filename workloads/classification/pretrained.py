"""Builds timm and torchvision models by name, and loads their pretrained weights."""

import contextlib
import difflib
import inspect
import io
import sys
from pathlib import Path
from typing import Any

import timm
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torchvision.models.vision_transformer import interpolate_embeddings

from workloads.base import Weights
from workloads.errors import ExpertGateError, first_line
from workloads.spelling import option

TORCHVISION = "torchvision:"


def architecture(name: str, image_size: int) -> nn.Module:
    """Build the model with random weights, for the caller to replace. Nothing is downloaded."""
    if not name.startswith(TORCHVISION):
        return _timm_model(name, image_size, pretrained=False)
    short = name.removeprefix(TORCHVISION)
    _check_name(name, short in _torchvision_names())
    sized = {"image_size": image_size} if short.startswith("vit_") else {}
    model: nn.Module = torchvision.models.get_model(short, weights=None, **sized)
    return model.eval()


def download(name: str, model: nn.Module, image_size: int) -> Weights:
    """Download the model's published weights, through its library's own cache."""
    try:
        if not name.startswith(TORCHVISION):
            return _timm_model(name, image_size, pretrained=True).state_dict()
        with contextlib.redirect_stdout(io.StringIO()):  # torch.hub announces downloads there
            stock = torchvision.models.get_model(name.removeprefix(TORCHVISION), weights="DEFAULT")
        return adapt(stock.state_dict(), model)
    except Exception as error:  # each hub client has its own family of errors
        raise ExpertGateError(
            f"The pretrained weights of {name} could not be fetched ({first_line(error)}). "
            f"Check the network, or give a local file with {option('weights')}.",
            "download_failed",
        ) from None


def read_weights(path: Path) -> Weights:
    """Read a state dict from a safetensors or torch file. Code in a pickle is never run."""
    if not path.is_file():
        raise ExpertGateError(
            f"The weights file {path} does not exist. Check the path.", "invalid_option"
        )
    try:
        return timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:  # the loaders raise many kinds of error for a bad file
        raise ExpertGateError(
            f"{path} cannot be read as weights ({type(error).__name__}). "
            "Give a .safetensors file, or a state dict saved by torch.save.",
            "invalid_option",
        ) from None


def adapt(weights: Weights, model: nn.Module) -> Weights:
    """Rename and resize tensors, such as position embeddings, as the model's library would."""
    if isinstance(model, torchvision.models.VisionTransformer):
        return dict(interpolate_embeddings(model.image_size, model.patch_size, weights))
    if convert := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
        takes_model = len(inspect.signature(convert).parameters) > 1
        return dict(convert(weights, model) if takes_model else convert(weights))
    return weights


def normalisation(model: nn.Module) -> tuple[Any, Any]:
    """Return the channel means and standard deviations that the model was trained with."""
    config = getattr(model, "pretrained_cfg", {})
    return config.get("mean", IMAGENET_DEFAULT_MEAN), config.get("std", IMAGENET_DEFAULT_STD)


def _timm_model(name: str, image_size: int, *, pretrained: bool) -> nn.Module:
    family, _, tag = name.partition(".")
    _check_name(name, timm.is_model(family) and (not tag or name in timm.list_pretrained()))
    fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    sized: dict[str, Any] = {"img_size": image_size} if fixed_size else {}
    model: nn.Module = timm.create_model(name, pretrained=pretrained, num_classes=0, **sized)
    return model.eval()


def _torchvision_names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))


def _check_name(name: str, known: bool) -> None:
    if known:
        return
    if Path(name).is_file():
        raise ExpertGateError(
            f"{name} is a file, which does not say what model it fits. "
            f"Name the model with {option('backbone')} and the file with {option('weights')}.",
            "invalid_option",
        )
    names = timm.list_pretrained() + [TORCHVISION + short for short in _torchvision_names()]
    likely = difflib.get_close_matches(name, names) or ["resnet18.a1_in1k", "torchvision:resnet18"]
    raise ExpertGateError(
        f"There is no backbone named {name!r}. "
        f"Give a timm name or {TORCHVISION}NAME, such as {' or '.join(likely)}.",
        "invalid_option",
    )
