"""The frames of a video file."""

import io
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from PIL import Image

from workloads.errors import ExpertGateError, first_line

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg"})
MAX_PIXELS = 36_000_000
"""In a frame: 8K."""
MAX_DECODED_PIXELS = 5 * 10**9
"""To reach a video's last frames: 600 frames of 4K."""
BYTES_PER_PIXEL = 32
"""Of one frame: for the decoder's reference frames, and the last few as images."""
TAIL = 16
"""Packets. Frames are stored out of order, so the last few shown are among these."""
# FFmpeg also reads playlists, which name other files and URLs for it to open.
CLOSED = {"format_whitelist": "mov,matroska,avi,gif,mpeg", "protocol_whitelist": "none"}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def all_frames(path: Path) -> Iterator[Image.Image]:
    with _opened(path) as stream:
        yield from map(_upright, stream.container.decode(stream))


def last_frames(source: Path | bytes, count: int) -> list[Image.Image]:
    """Decodes only from the last key frame that is early enough."""
    with _opened(source) as stream:
        runs: deque[list[av.Packet[Any]]] = deque()
        held, most = 0, MAX_DECODED_PIXELS // max(stream.width * stream.height, 10**5)
        for packet in stream.container.demux(stream):
            if packet.is_keyframe or not runs:
                runs.append([])
            runs[-1].append(packet)
            held += 1
            while held - len(runs[0]) >= TAIL:
                held -= len(runs.popleft())
            if held > most:
                raise ExpertGateError(
                    f"The video goes for over {most:,} frames with no key frame. Give only its end."
                )
        frames = (frame for run in runs for packet in run for frame in stream.decode(packet))
        return list(map(_upright, deque(frames, count)))


def decoded_bytes(content: bytes) -> int:
    """About what `last_frames` holds at once, from the header. 0 if it will be refused."""
    try:
        with _opened(content) as stream:
            return len(content) + BYTES_PER_PIXEL * int(stream.width * stream.height)
    except ExpertGateError:
        return 0


@contextmanager
def _opened(source: Path | bytes) -> Iterator[Any]:
    try:
        file = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        options = CLOSED | {"max_pixels": str(MAX_PIXELS)}
        with file, av.open(file, "r", options=options) as container:
            if not container.streams.video or not container.streams.video[0].codec_context:
                raise ExpertGateError("The file holds no video that can be decoded. Give an MP4.")
            stream = container.streams.video[0]
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield stream
    except (av.FFmpegError, OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ExpertGateError(
            f"The video cannot be read ({cause}). Give a sound MP4, MOV, MKV, WebM, AVI, MPEG or "
            f"GIF file, of at most {MAX_PIXELS // 10**6} megapixels."
        ) from None


def _upright(frame: av.VideoFrame) -> Image.Image:
    image: Image.Image = frame.to_image()  # type: ignore[no-untyped-call]
    return image.rotate(frame.rotation, expand=True)
