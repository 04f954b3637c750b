"""Video prediction, as the orchestrator sees it."""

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
from workloads.pictures import as_text, pixels_of, png, strip, to_bytes
from workloads.reading.files import LEARNED
from workloads.rows import Rows
from workloads.series import series_folds
from workloads.settings import GateSettings
from workloads.standalone import Standalone
from workloads.video.clips import as_frames, ending, read_clips, read_endings
from workloads.video.decoding import decoded_bytes, last_frames
from workloads.video.demo import write_demo
from workloads.video.network import AHEAD, SEEN, SIZE, DynamicFilters, from_pixels, grey
from workloads.video.training import WINDOW, VideoOptions, train, windows

GATE_SIZE = 16
FRAMES = [f"frame-{number}" for number in range(1, AHEAD + 1)]


class Video(Standalone):
    answer_key = "pictures"
    options = VideoOptions
    window = 16
    # With one group, the arbiter has nothing to add to the gates, so only the best is woken.
    gates = GateSettings(rank=64, wake_margin=0, known_quantile=0.99)

    @staticmethod
    def demo(folder: Path) -> Demo:
        return write_demo(folder)

    @staticmethod
    def survey(data: Data, advance: Advance) -> Survey:
        fingerprint = Fingerprint()

        def note(frames: Tensor) -> None:
            fingerprint.add(frames.numpy().tobytes())
            advance(len(frames))

        lengths, _ = _read(data, note)
        return Survey(sum(lengths), fingerprint=str(fingerprint))

    def cache(self, data: Data, folder: Path, advance: Advance, mapper: Mapper) -> GateData:
        features = Rows(folder / "features")

        def keep(pixels: Tensor) -> None:
            Rows(folder / "frames").append(grey(from_pixels(pixels)).half())
            features.append(_gate_features(pixels))
            advance(len(pixels))

        lengths, folds = _read(data, keep)
        index = {"lengths": lengths, "folds": folds.tolist()}
        (folder / "index.json").write_text(json.dumps(index))
        return GateData(features, torch.zeros_like(folds), folds)

    def train(self, folder: Path, plan: Plan, trainer: Trainer) -> Trained:
        return train(folder, plan, trainer)

    @staticmethod
    def inputs(data: Data) -> Iterator[Sample]:
        return read_endings(data)

    def tests(self, data: Data, details: Json) -> Iterator[Sample]:
        for name, frames in read_clips(data, "test"):
            window: deque[Tensor] = deque(maxlen=WINDOW)
            for number, frame in enumerate(frames, 1):
                window.append(frame)
                if len(window) == WINDOW:
                    seen = partial(torch.stack, list(window)[:SEEN])
                    yield Sample(f"{name}, frame {number - AHEAD}", seen, torch.stack(list(window)))

    def prepare(self, loaded: Tensor | Path | bytes) -> Tensor:
        """[SEEN, SIZE, SIZE, 3] pixels."""
        if isinstance(loaded, Tensor):
            return loaded
        return ending(list(as_frames(last_frames(loaded, SEEN))))

    def decoded_size(self, content: bytes) -> int:
        return decoded_bytes(content)

    def encode(self, prepared: Sequence[Tensor]) -> Encoding:
        pixels = torch.stack(list(prepared))
        return Encoding(_gate_features(pixels[:, -1]), pixels)

    def expert(self, saved: SavedExpert) -> "Forecaster":
        return Forecaster(saved)

    def picture(self, prepared: Tensor) -> bytes:
        return png(prepared[-1])

    @staticmethod
    def illustrate(load: Callable[[], SavedExpert], examples: Sequence[Outcome]) -> list[Figure]:
        caption = "Above, six real frames. Below, the same three, and the three that it predicts."
        pairs = ([case.truth, [*case.truth[:SEEN], *_frames(case.oracle)]] for case in examples)
        return [Figure(caption, strip(rows, (2 * SIZE, 2 * SIZE))) for rows in pairs]

    def measure(self, outcome: Outcome) -> dict[str, float]:
        seen, future = outcome.truth.split(SEEN)
        guesses = {
            "l1": _frames(outcome.answer),
            "oracle": _frames(outcome.oracle),
            "copy": seen[-1],
        }
        return {
            name: 255 * float(grey(from_pixels(guess) - from_pixels(future)).abs().mean())
            for name, guess in guesses.items()
        }

    def summarise(self, figures: Mapping[str, Sequence[float]]) -> dict[str, float]:
        error, oracle, copy = (fmean(figures[name]) for name in ("l1", "oracle", "copy"))
        ratios = {"l1_ratio": error / copy, "oracle_l1_ratio": oracle / copy} if copy else {}
        return ratios | {"l1": error}


class Forecaster:
    def __init__(self, saved: SavedExpert) -> None:
        self._network = DynamicFilters()
        self._network.load_state_dict(saved.weights)

    @torch.inference_mode()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        seen = encoding.state[rows]
        ahead = to_bytes(self._network(from_pixels(seen))).movedim(-3, -1)
        return list(map(_answer, seen, ahead))


def _answer(seen: Tensor, ahead: Tensor) -> Json:
    pictures = dict(zip(FRAMES, map(png, ahead), strict=True))
    pictures["strip"] = strip([[*seen, *ahead]], (SIZE, SIZE))
    return {"pictures": {name: as_text(content) for name, content in pictures.items()}}


def _frames(answer: Json) -> Tensor:
    return torch.stack([pixels_of(answer["pictures"][name]) for name in FRAMES])


def _gate_features(pixels: Tensor) -> Tensor:
    return 4 * F.adaptive_avg_pool2d(from_pixels(pixels), GATE_SIZE).flatten(1) - 2


def _read(data: Data, take: Callable[[Tensor], None]) -> tuple[list[int], Tensor]:
    """Hands over all frames in batches, and gives the clips' lengths and the frames' folds."""
    if data.skip_unreadable:
        raise ExpertGateError("A skipped frame would leave a gap. Leave out --skip-unreadable.")
    lengths, set_aside = [], []
    for split in LEARNED:
        for name, frames in read_clips(data, split):
            length = 0
            for batch in batched(frames):
                take(torch.stack(batch))
                length += len(batch)
            if length < WINDOW:
                raise ExpertGateError(
                    f"A clip needs {WINDOW} frames, and {name} has {length}. Add more, or drop it."
                )
            lengths.append(length)
            set_aside.append(split == "validation")
    if not lengths:
        raise ExpertGateError("There are no frames. Add some.")
    windows(lengths, folds := series_folds(lengths, set_aside))
    return lengths, folds
