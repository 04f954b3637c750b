"""The frozen sentence encoder that all text tasks share."""

import copy
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from workloads.base import Encoding, Weights
from workloads.classifier.adapters import Segment, applying, make_adaptable, new_adapter
from workloads.classifier.backbone import GPU_FACTOR, Backbone, Trainable
from workloads.classifier.packed import PackedLinear
from workloads.classifier.workload import KNOWN_QUANTILE
from workloads.rows import Rows
from workloads.settings import GateSettings, Settings
from workloads.text.features import BLOCK_WIDTH, FourierFeatures
from workloads.text.texts import TextSource, to_text

GATES = GateSettings(
    rank=256,
    ridge=0.3,
    feature_blocks=(BLOCK_WIDTH,),
    feature_splits=(BLOCK_WIDTH,),
    novelty_weights=(2, 1, 1),
    known_quantile=KNOWN_QUANTILE,
)
PADDING = -1
PASS_TOKENS = 1024
"""The tokens in one forward pass on a CPU, with padding. A GPU takes GPU_FACTOR times as many."""
MIN_PASS_TOKENS = 128
CHARACTERS_PER_TOKEN = 32
"""Far more than any language needs. No more of a text is given to the tokenizer."""


class TextSettings(Settings):
    """What a store says of its encoder. The architecture and the tokenizer are with the weights."""

    backbone: str
    max_tokens: int


class Tokenised(NamedTuple):
    """One text, ready for the encoder."""

    text: str
    """As much of it as is used."""
    ids: list[int]
    truncated: bool


class Encoder(nn.Module):
    """A Transformers model, from [batch, tokens] ids to features."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        if hasattr(model, "pooler"):
            model.pooler = None
        count = model.config.num_hidden_layers
        self.pooling = FourierFeatures(count, model.config.hidden_size)
        modules = self.named_modules()
        stack = next(n for n, m in modules if isinstance(m, nn.ModuleList) and len(m) == count)
        self.layer_names = [f"{stack}.{number}." for number in range(count)]

    def pooled(self, ids: Tensor) -> Tensor:
        """Run the model, on no more padding than the longest text needs."""
        ids = ids[:, : int(_lengths(ids).max())].to(self.pooling.centres.device)
        mask = ids != PADDING
        ids = ids.long().where(mask, self.model.config.pad_token_id or 0)
        output = self.model(input_ids=ids, attention_mask=mask.long(), output_hidden_states=True)
        return self.pooling.pool(output.hidden_states, mask)

    def forward(self, ids: Tensor) -> Tensor:
        """Return [batch, width] features, in float32."""
        features: Tensor = self.pooling(self.pooled(ids))
        return features


class TextBackbone(Backbone):
    """An input is [max_tokens] token ids, padded at the end."""

    noun = "text"
    batch_size = 512
    expert_epochs = 4

    def __init__(self, settings: TextSettings, weights: Weights, portable: bool = False) -> None:
        from transformers import AutoConfig, AutoModel  # slow to import

        super().__init__(portable)
        self.settings, tensors = settings, dict(weights)
        self._tokenizer = Tokenizer.from_str(_to_text(tensors.pop("tokenizer")))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(settings.max_tokens)
        self._tokenizer.encode_special_tokens = True  # so "[SEP]" in a text is only text
        config = AutoConfig.for_model(**json.loads(_to_text(tensors.pop("config"))))
        # On short texts, plain matrix products beat torch's fused attention in bfloat16 on a CPU.
        is_eager = self.is_packed and self.dtype == torch.bfloat16
        attention = {"attn_implementation": "eager"} if is_eager else {}
        self._original = Encoder(AutoModel.from_config(config, **attention))
        self._original.load_state_dict(tensors)
        self._encoder = copy.deepcopy(self._original).to(self.device)
        if self.is_packed:
            _pack(self._encoder, self.dtype)
        make_adaptable(self._encoder).model.to(self.dtype)

    def __len__(self) -> int:
        return 1 + len(self._original.layer_names)

    @property
    def statistics(self) -> GateSettings:
        """The same as the gates'."""
        return GATES

    @property
    def top_width(self) -> int:
        """The width of the first block of features."""
        return BLOCK_WIDTH

    def tokenise(self, loaded: TextSource) -> Tokenised:
        """Read a text, and cut it to the store's length."""
        whole = to_text(loaded)
        text = whole[: CHARACTERS_PER_TOKEN * self.settings.max_tokens]
        tokens = self._tokenizer.encode(text)
        if tokens.overflowing:
            text = text[: max(end for _, end in tokens.offsets)]
        return Tokenised(text, tokens.ids, len(text) < len(whole))

    def prepare(self, loaded: TextSource) -> Tensor:
        """Read and tokenise a text."""
        return self._padded([self.tokenise(loaded)])[0]

    def augment(self, loaded: TextSource) -> Tensor:
        """Return a text as it is typed in haste, and as a sentence with a capital and a stop."""
        text = self.tokenise(loaded).text
        bare = re.sub(r"[.,;:!?]+(?=\s|$)", "", text).strip() or text
        changed = [bare.lower(), f"{text[0].upper()}{text[1:].rstrip('.!?')}."]
        return torch.stack(list(map(self.prepare, changed)))

    def encode(self, texts: Sequence[Tokenised]) -> Encoding:
        """Run the encoder. The state holds only the ids, since an adapter changes every layer."""
        ids = self._padded(texts)
        return Encoding(self.features(ids), ids[:, None])

    def passes(self, inputs: Sequence[Tensor] | Tensor) -> Iterator[list[int]]:
        """Put texts of like length together, so that little of a pass is padding."""
        ids = inputs if isinstance(inputs, Tensor) else torch.stack(list(inputs))
        lengths, order = (x.tolist() for x in _lengths(ids).sort(descending=True, stable=True))
        budget, start = PASS_TOKENS * (GPU_FACTOR if self.device.type == "cuda" else 1), 0
        while start < len(order):
            longest = lengths[start]
            # A small batch has no texts of like length to fill a pass, so it takes several.
            like = sum(2 * length > longest for length in lengths[start : start + budget])
            count = min(max(like, MIN_PASS_TOKENS // longest), budget // longest)
            yield sorted(order[start : (start := start + max(1, count))])

    def lengths(self, inputs: Rows, rows: Tensor) -> Tensor:
        """Count each text's tokens."""
        return torch.cat([_lengths(inputs[some]) for some in rows.split(self.batch_size)])

    def lower(
        self, inputs: Tensor, depth: int, generator: torch.Generator | None = None
    ) -> list[Tensor]:
        """Return the ids. The model always runs whole, which works for any architecture."""
        return [inputs]

    def resume(self, encoding: Encoding, rows: Sequence[int], depth: int) -> list[Tensor]:
        """Return the rows' ids."""
        return [encoding.state[list(rows), 0]]

    @torch.no_grad()
    def adapted_features(self, lower: list[Tensor], segments: Sequence[Segment]) -> Tensor:
        """Run the encoder under some adapters."""
        with applying(segments):
            features: Tensor = self._encoder(*lower)
        return features.cpu()

    def trainable(self, depth: int) -> Trainable:
        """Make an adapter of the last `depth` layers, and the function that it changes."""
        layers = tuple(self._original.layer_names[-depth:])
        whole = new_adapter(self._original, self.prepare("an example")[None])
        adapter = {name: factor for name, factor in whole.items() if name.startswith(layers)}
        return Trainable(lambda lower: self._encoder(*lower), adapter)

    @torch.no_grad()
    def mean_directions(self, texts: Sequence[str]) -> Tensor:
        """Return the centres for FourierFeatures, from some texts on varied subjects."""
        return self._encoder.pooled(self._padded(list(map(self.tokenise, texts)))).mean(0).cpu()

    def _padded(self, texts: Sequence[Tokenised]) -> Tensor:
        ids = np.full((len(texts), self.settings.max_tokens), PADDING, np.int32)
        for row, text in zip(ids, texts, strict=True):
            row[: len(text.ids)] = text.ids
        return torch.from_numpy(ids)


def to_tensor(text: str) -> Tensor:
    """Encode a file's text as a tensor, for the store."""
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _lengths(ids: Tensor) -> Tensor:
    return (ids != PADDING).sum(1)


def _to_text(tensor: Tensor) -> str:
    return tensor.numpy().tobytes().decode()


def _pack(encoder: Encoder, dtype: torch.dtype) -> None:
    """Pack the linear layers of BERT and its near copies, and fuse the GELU of each."""
    config = encoder.model.config
    if config.model_type not in ("bert", "mpnet", "roberta", "xlm-roberta"):
        return
    for name, layer in list(encoder.named_modules()):
        if type(layer) is nn.Linear:
            gelu = name.endswith(".intermediate.dense") and config.hidden_act == "gelu"
            encoder.set_submodule(name, packed := PackedLinear(layer, dtype, gelu=gelu))
            packed.name = name
            if gelu:
                encoder.set_submodule(
                    name.removesuffix("dense") + "intermediate_act_fn", nn.Identity()
                )
