import random
import socket

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.support import encoded
from workloads.base import Data
from workloads.errors import ExpertGateError
from workloads.video import decoding
from workloads.video.clips import read_clips
from workloads.video.demo import render_scene, write_video
from workloads.video.workload import Video


def flat(level, size=(40, 30)):
    return Image.new("L", size, level)


def write_frames(folder, numbers, name="frame{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        flat(number).save(folder / name.format(number))
    return folder


def write_table(path, frames):
    rows = [{"Sequence": clip, "frame": n, "image": encoded(flat(n))} for clip, n in frames]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def levels(source, split="train"):
    return [[int(f[0, 0, 0]) for f in frames] for _, frames in read_clips(Data(source), split)]


@pytest.mark.parametrize("name", ["frame{}.png", "{:04}.PNG", "cam1_{}_8bit.png"])
def test_frame_2_comes_before_frame_10(tmp_path, name):
    assert levels(write_frames(tmp_path, range(1, 13), name)) == [list(range(1, 13))]


def test_folders_and_prefixes_separate_clips_and_name_splits(tmp_path):
    write_frames(tmp_path / "Train", range(0, 6, 2), "a{}.png")
    write_frames(tmp_path / "Train", range(3), "b{}.png")
    write_frames(tmp_path / "test" / "c", range(7, 9))
    assert (levels(tmp_path), levels(tmp_path, "test")) == ([[0, 2, 4], [0, 1, 2]], [[7, 8]])


def test_rows_may_come_in_any_order_and_run_across_shards(tmp_path):
    frames = [(clip, start + n) for clip, start in [("a", 0), ("b", 50)] for n in range(8)]
    random.Random(0).shuffle(frames)
    write_table(tmp_path / "train-00000-of-00002.parquet", frames[:9])
    write_table(tmp_path / "train-00001-of-00002.parquet", frames[9:])
    assert sorted(levels(tmp_path)) == [list(range(8)), list(range(50, 58))]


def test_faults_are_named(tmp_path):
    with pytest.raises(ExpertGateError, match="gap: after frame 3 comes 5"):
        levels(write_frames(tmp_path / "gap", [1, 2, 3, 5, 6]))
    with pytest.raises(ExpertGateError, match="#a has frame 1 twice"):
        levels(write_table(tmp_path / "twice.parquet", [("a", 0), ("a", 1), ("a", 1)]))
    flat(9, (30, 30)).save(write_frames(tmp_path / "mixed", range(3)) / "frame3.png")
    with pytest.raises(ExpertGateError, match=r"frame3\.png: It is 30x30, and .* are 40x30"):
        levels(tmp_path / "mixed")
    pq.write_table(pa.table({"image": [b""]}), tmp_path / "bare.parquet")
    with pytest.raises(ExpertGateError, match="no 'frame' column"):
        levels(tmp_path / "bare.parquet")
    with pytest.raises(ExpertGateError, match="too few frames"):
        Video.survey(Data(write_frames(tmp_path / "short", range(7))), lambda _: None)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mov", ".avi", ".gif"])
def test_the_end_of_a_video_is_that_of_decoding_it_whole(tmp_path, suffix):
    path, (first, *rest) = tmp_path / f"clip{suffix}", render_scene("sea", 300, 0)
    if suffix == ".gif":
        first.save(path, save_all=True, append_images=rest[:30], duration=100)
    else:
        write_video(path, [first, *rest])
    [whole] = (torch.stack(list(frames)) for _, frames in read_clips(Data(path), "train"))
    assert len(whole) in (31, 300)
    assert Video({}, {}).prepare(path.read_bytes()).equal(whole[-3:])


def test_a_phone_s_video_is_turned_upright(tmp_path):
    with av.open(path := tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("h264", 10, width=64, height=32)
        stream.set_display_rotation(90)
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[:, 32:] = 255
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    [frame] = decoding.all_frames(path)
    assert frame.size == (32, 64)
    assert frame.getpixel((5, 5))[0] > 200 > frame.getpixel((5, 60))[0]


def test_a_playlist_opens_nothing(tmp_path):
    clip = write_video(tmp_path / "clip.mp4", render_scene("sea", 5, 0))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for body in (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile '{clip}'\n",
        ):
            with pytest.raises(ExpertGateError, match="cannot be read"):
                Video({}, {}).prepare(body.encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(("limit", "value"), [("MAX_PIXELS", 1000), ("MAX_DECODED_PIXELS", 10**6)])
def test_a_video_past_a_limit_is_refused(tmp_path, monkeypatch, limit, value):
    clip = write_video(tmp_path / "clip.mp4", render_scene("sea", 40, 0))
    monkeypatch.setattr(decoding, limit, value)
    with pytest.raises(ExpertGateError, match=r"megapixels|no key frame"):
        Video({}, {}).prepare(clip)
