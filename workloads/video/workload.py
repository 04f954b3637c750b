"""The video prediction workload."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.base import (
    Advance,
    Data,
    Demo,
    Encoding,
    Figure,
    GateData,
    Json,
    Mapper,
    Outcome,
    Plan,
    Sample,
    SavedExpert,
    Survey,
    Trained,
    Trainer,
)
from workloads.batching import batched
from workloads.errors import ExpertGateError
from workloads.fingerprint import Fingerprint
from workloads.pictures import decode_png, encode_png, image_grid, to_base64, to_uint8
from workloads.reading.files import LEARNED
from workloads.rows import Rows
from workloads.series import series_folds
from workloads.settings import GateSettings
from workloads.spelling import option
from workloads.standalone import Standalone
from workloads.video.clips import as_frames, context_frames, read_clips, read_inputs
from workloads.video.decoding import decoded_bytes, last_frames
from workloads.video.demo import write_demo
from workloads.video.network import CONTEXT, HORIZON, SIZE, DynamicFilters, from_pixels, grey
from workloads.video.training import WINDOW, VideoOptions, train, windows

GATE_SIZE = 16
FRAMES = [f"frame-{number}" for number in range(1, HORIZON + 1)]


class Video(Standalone):
    """Predicts a clip's next frames. The gates see its last frame, downsampled."""

    answer_key = "pictures"
    uses_gpu = False
    options = VideoOptions
    window = 16
    # Without classes, reranking adds nothing to the gates, so only the best task's expert runs.
    gates = GateSettings(rank=64, rerank_margin=0, known_quantile=0.99)

    @staticmethod
    def demo(folder: Path) -> Demo:
        """Write three synthetic scenes."""
        return write_demo(folder)

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        """Decode every training frame, and check that the clips are long enough."""
        fingerprint = Fingerprint()

        def add_to_fingerprint(frames: Tensor) -> None:
            fingerprint.add(frames.numpy().tobytes())
            advance(len(frames))

        lengths, _ = _read(data, add_to_fingerprint)
        return Survey(sum(lengths), fingerprint=str(fingerprint))

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        """Cache the frames in greyscale, and return the gate's training data."""
        features = Rows(folder / "features")

        def write(pixels: Tensor) -> None:
            Rows(folder / "frames").append(grey(from_pixels(pixels)).half())
            features.append(_gate_features(pixels))
            advance(len(pixels))

        lengths, folds = _read(data, write)
        index = {"lengths": lengths, "folds": folds.tolist()}
        (folder / "index.json").write_text(json.dumps(index))
        return GateData(features, torch.zeros_like(folds), folds)

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        """Train an expert on the cached frames."""
        return train(folder, plan, trainer)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        """Yield an input for each clip."""
        return read_inputs(data)

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        """Yield each sliding window of the test clips. Its truth is the whole window."""
        for name, frames in read_clips(data, "test"):
            window: deque[Tensor] = deque(maxlen=WINDOW)
            for number, frame in enumerate(frames, 1):
                window.append(frame)
                if len(window) == WINDOW:
                    context = partial(torch.stack, list(window)[:CONTEXT])
                    yield Sample(
                        f"{name}, frame {number - HORIZON}", context, torch.stack(list(window))
                    )

    def prepare(self, loaded: Tensor | Path | bytes) -> Tensor:
        """Decode a video's last frames to [CONTEXT, SIZE, SIZE, 3] uint8 pixels."""
        if isinstance(loaded, Tensor):
            return loaded
        return context_frames(list(as_frames(last_frames(loaded, CONTEXT))))

    def decoded_size(self, content: bytes) -> int:
        """Estimate the memory that decoding takes, from the video's header."""
        return decoded_bytes(content)

    def encode(self, prepared: Sequence[Tensor]) -> Encoding:
        """Compute the gate features of each clip's last frame. The state is the pixels."""
        pixels = torch.stack(list(prepared))
        return Encoding(_gate_features(pixels[:, -1]), pixels)

    def expert(self, saved: SavedExpert) -> "VideoExpert":
        """Load an expert for inference."""
        return VideoExpert(saved)

    def picture(self, prepared: Tensor) -> bytes:
        """Encode the last input frame as a PNG."""
        return encode_png(prepared[-1])

    @staticmethod
    def illustrate(load: Callable[[], SavedExpert], examples: Sequence[Outcome]) -> list[Figure]:
        """Draw each example's true frames above its predicted ones."""
        caption = "Above, six real frames. Below, the same three, and the three that it predicts."
        pairs = ([case.truth, [*case.truth[:CONTEXT], *_frames(case.oracle)]] for case in examples)
        return [Figure(caption, image_grid(rows, (2 * SIZE, 2 * SIZE))) for rows in pairs]

    def measure(self, outcome: Outcome) -> dict[str, float]:
        """Return L1 errors in grey levels: as routed, given the task, and by copying a frame."""
        context, future = outcome.truth.split(CONTEXT)
        predictions = {
            "l1": _frames(outcome.answer),
            "oracle": _frames(outcome.oracle),
            "copy": context[-1],
        }
        return {
            name: 255 * float(grey(from_pixels(predicted) - from_pixels(future)).abs().mean())
            for name, predicted in predictions.items()
        }

    def summarise(self, per_sample: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """Return the mean L1 error, and its ratios to that of copying the last frame."""
        error, oracle, copy = (fmean(per_sample[name]) for name in ("l1", "oracle", "copy"))
        ratios = {"l1_ratio": error / copy, "oracle_l1_ratio": oracle / copy} if copy else {}
        return ratios | {"l1": error}


class VideoExpert:
    """One task's Dynamic Filter Network, loaded for inference."""

    def __init__(self, saved: SavedExpert) -> None:
        self._network = DynamicFilters()
        self._network.load_state_dict(saved.weights)

    @torch.inference_mode()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        """Return the predicted frames of each of these rows, as PNGs in base64."""
        context = encoding.state[rows]
        future = to_uint8(self._network(from_pixels(context))).movedim(-3, -1)
        return list(map(_answer, context, future))


def _answer(context: Tensor, future: Tensor) -> Json:
    pictures = dict(zip(FRAMES, map(encode_png, future), strict=True))
    pictures["strip"] = image_grid([[*context, *future]], (SIZE, SIZE))
    return {"pictures": {name: to_base64(content) for name, content in pictures.items()}}


def _frames(answer: Json) -> Tensor:
    return torch.stack([decode_png(answer["pictures"][name]) for name in FRAMES])


def _gate_features(pixels: Tensor) -> Tensor:
    return 4 * F.adaptive_avg_pool2d(from_pixels(pixels), GATE_SIZE).flatten(1) - 2


def _read(data: Data, consume: Callable[[Tensor], None]) -> tuple[list[int], Tensor]:
    """Pass all frames to `consume` in batches. Return the clips' lengths and the frames' folds."""
    if data.skip_unreadable:
        raise ExpertGateError(
            f"A skipped frame would leave a gap. Leave out {option('skip_unreadable')}.",
            "invalid_option",
        )
    lengths, validation_only = [], []
    for split in LEARNED:
        for name, frames in read_clips(data, split):
            length = 0
            for batch in batched(frames):
                consume(torch.stack(batch))
                length += len(batch)
            if length < WINDOW:
                raise ExpertGateError(
                    f"A clip needs {WINDOW} frames, and {name} has {length}. Add more, or drop it."
                )
            lengths.append(length)
            validation_only.append(split == "validation")
    if not lengths:
        raise ExpertGateError("There are no frames. Add some.")
    windows(lengths, folds := series_folds(lengths, validation_only))
    return lengths, folds
