"""Loads a sentence encoder by its Hugging Face name or from a folder, for a new store."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from workloads.base import Weights
from workloads.errors import ExpertGateError, first_line
from workloads.settings import Settings
from workloads.spelling import option
from workloads.text.backbone import Encoder, TextBackbone, TextSettings, to_tensor
from workloads.text.demo import reference_texts

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L12-v2"


class TextOptions(Settings):
    """What a user chooses when creating a store."""

    backbone: str | Path = DEFAULT_ENCODER
    """A Hugging Face name, or a folder that `save_pretrained` wrote."""
    max_tokens: int = Field(256, ge=8, le=2048)
    """A longer text is cut to this."""


def fetch_encoder(options: TextOptions) -> tuple[TextSettings, Weights]:
    """Return all that the store keeps of an encoder, so that it is never fetched again."""
    name = str(options.backbone)
    model, tokenizer = _load(name)
    if options.max_tokens > tokenizer.model_max_length:
        raise ExpertGateError(
            f"{name} takes up to {tokenizer.model_max_length} tokens. "
            f"Give {option('options', {'max_tokens': 'N'})} with no more than that.",
            "invalid_option",
        )
    settings = TextSettings(backbone=name, max_tokens=options.max_tokens)
    try:
        model.config._name_or_path = ""
        weights = Encoder(model).state_dict() | {
            "config": to_tensor(model.config.to_json_string(use_diff=False)),
            "tokenizer": to_tensor(tokenizer.backend_tokenizer.to_str()),
        }
        backbone = TextBackbone(settings, weights, portable=True)
        backbone.features(backbone.prepare("a " * options.max_tokens)[None])
    except (
        AttributeError,
        IndexError,
        RuntimeError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        raise ExpertGateError(
            f"{name} cannot encode {options.max_tokens} tokens as a stack of layers "
            f"({first_line(error)}). Choose an encoder such as {DEFAULT_ENCODER}.",
            "invalid_option",
        ) from None
    return settings, weights | {"pooling.centres": backbone.mean_directions(reference_texts())}


def _load(name: str) -> tuple[Any, Any]:
    """No code from the model's repository is run."""
    from transformers import AutoModel, AutoTokenizer

    is_folder = (folder := Path(name).expanduser()).is_dir()
    source = str(folder) if is_folder else name
    try:
        with _quiet():
            model, report = AutoModel.from_pretrained(
                source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the hub client and each file's loader have their own errors
        raise ExpertGateError(
            f"The encoder {name} could not be loaded ({first_line(error)}). Check the name and the "
            f"network, or give {option('backbone')} a folder that `save_pretrained` wrote.",
            "invalid_option" if is_folder else "download_failed",
        ) from None
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ExpertGateError(
            f"{name} has no {missing[0] if missing else 'vocabulary'}. "
            "Save both the model and its tokenizer there again.",
            "invalid_option",
        )
    return model, tokenizer


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
