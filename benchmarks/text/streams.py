"""CLINC150 and Banking77, as streams of tasks."""

from pathlib import Path

from benchmarks.accuracy.streams import Stream, TaskData
from workloads.base import Data
from workloads.text.sources import TEXTS, read_inputs


def read_task(path: Path) -> TaskData:
    layout = TEXTS.layout(Data(path))
    train, test = layout.read("train"), layout.read("test")
    return TaskData(
        *([(each.load().encode(), each.truth) for each in own] for own in (train, test))
    )


def tasks_in(folder: Path) -> Stream:
    return {path.name: read_task(path) for path in sorted(folder.iterdir())}


def clinc(data: Path) -> Stream:
    return tasks_in(data / "text" / "clinc")


def banking(data: Path) -> Stream:
    return read_task(data / "text" / "banking77").split(7)


def out_of_scope(data: Path) -> list[str]:
    return [each.load() for each in read_inputs(Data(data / "text" / "clinc-out-of-scope.parquet"))]


def test_texts(stream: Stream) -> list[str]:
    return [text.decode() for task in stream.values() for text, _ in task.test]
