"""Decodes video files with PyAV, within limits on memory and work."""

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
"""The most pixels in a frame: enough for 8K."""
MAX_DECODED_PIXELS = 5 * 10**9
"""The most pixels to decode to reach a video's last frames: 600 frames of 4K."""
BYTES_PER_PIXEL = 32
"""Memory for each pixel of a frame, to cover reference frames and the last few images."""
TAIL_PACKETS = 16
"""Frames are stored out of display order, so the last few lie within this many final packets."""
# FFmpeg also reads playlists, which name other files and URLs for it to open.
WHITELISTS = {"format_whitelist": "mov,matroska,avi,gif,mpeg", "protocol_whitelist": "none"}


def is_video(path: Path) -> bool:
    """Whether the file's suffix is that of a supported video format."""
    return path.suffix.lower() in SUFFIXES


def all_frames(path: Path) -> Iterator[Image.Image]:
    """Yield every frame of a video, rotated upright."""
    with _opened(path) as stream:
        yield from map(_upright, stream.container.decode(stream))


def last_frames(source: Path | bytes, count: int) -> list[Image.Image]:
    """Return the last `count` frames, decoding only from the last key frame that precedes them."""
    with _opened(source) as stream:
        groups: deque[list[av.Packet[Any]]] = deque()
        buffered, max_packets = 0, MAX_DECODED_PIXELS // max(_pixels(stream), 10**5)
        for packet in stream.container.demux(stream):
            if packet.is_keyframe or not groups:
                groups.append([])
            groups[-1].append(packet)
            buffered += 1
            while buffered - len(groups[0]) >= TAIL_PACKETS:
                buffered -= len(groups.popleft())
            if buffered > max_packets:
                raise ExpertGateError(
                    f"The video goes for over {max_packets:,} frames with no key frame. "
                    "Give only its end."
                )
        frames = (frame for group in groups for packet in group for frame in stream.decode(packet))
        return list(map(_upright, deque(frames, count)))


def decoded_bytes(content: bytes) -> int:
    """Estimate the peak memory of `last_frames` from the header. Return 0 if it is unreadable."""
    try:
        with _opened(content) as stream:
            return len(content) + BYTES_PER_PIXEL * _pixels(stream)
    except ExpertGateError:
        return 0


@contextmanager
def _opened(source: Path | bytes) -> Iterator[Any]:
    try:
        file = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        options = WHITELISTS | {"max_pixels": str(MAX_PIXELS)}
        with file, av.open(file, "r", options=options) as container:
            if not container.streams.video or not container.streams.video[0].codec_context:
                raise ExpertGateError("The file holds no video that can be decoded. Give an MP4.")
            stream = container.streams.video[0]
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield stream
    except (av.FFmpegError, OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ExpertGateError(
            f"The video cannot be read ({cause}). Give a valid MP4, MOV, MKV, WebM, AVI, MPEG or "
            f"GIF file, of at most {MAX_PIXELS // 10**6} megapixels."
        ) from None


def _pixels(stream: av.VideoStream) -> int:
    return stream.codec_context.width * stream.codec_context.height


def _upright(frame: av.VideoFrame) -> Image.Image:
    image: Image.Image = frame.to_image()
    return image.rotate(frame.rotation, expand=True)
