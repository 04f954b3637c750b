"""Times each feature through each interface that has it."""

import base64
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from requests import Request

from benchmarks.scale.actor_per_gate import seconds
from benchmarks.sweep.floors import Floors
from benchmarks.sweep.inputs import KINDS, Inputs
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.serving.client import session
from workloads.base import Json
from workloads.batching import batched

REQUEST_BYTES = 32 << 20
REQUEST_INPUTS = 64
HEADS: Sequence[str] = ("--depth", "0", "--yes")
STEPS = 50


def sweep(data: Path, scratch: Path, progress: Progress, only: Sequence[str] | None) -> Tables:
    tables = {}
    for kind in only or KINDS:
        rows = tables[f"Sweep: {kind}"] = list[Row]()
        for row in _Sweep(KINDS[kind](data, scratch / kind / "data"), scratch / kind).rows():
            rows.append(row)
            begin(progress, f"{kind}: {row}")
    return tables


class _Sweep:
    """Python is timed in a process that has loaded the model. A command's floor has its start."""

    def __init__(self, inputs: Inputs, folder: Path) -> None:
        self._inputs, self._folder = inputs, folder
        self._ensemble = Ensemble.create(
            folder / "store", workload=inputs.workload, **inputs.settings
        )
        self._copy = shutil.copytree(folder / "store", folder / "copy")
        """The store that the commands use."""
        self._floors = Floors(folder / "store", inputs.files)
        self._named = [f"{name}={path}" for name, path in inputs.tasks.items()]

    def rows(self) -> Iterator[Row]:
        inputs, ensemble, folder = self._inputs, self._ensemble, self._folder
        files, named = inputs.files, self._named
        yield from self._learning()
        floors, both = self._floors, self._both

        ensemble.predict(files[:1])
        for some in (files[:1], files):
            taken = seconds(partial(ensemble.predict, *some))
            yield from both("predict", len(some), floors.model(len(some)), taken, "predict", *some)
        yield from self._served()

        tests = ensemble.evaluate(*named)["samples"]
        taken = seconds(partial(ensemble.evaluate, *named))
        yield from both("evaluate", tests, floors.model(tests), taken, "evaluate", *named)
        taken = seconds(partial(ensemble.report, *named, output=(page := folder / "report.html")))
        yield from both(
            "report", tests, floors.model(tests), taken, "report", *named, "--output", page
        )
        if more := inputs.extension:
            count, task = len(list(more.glob("*/*"))), f"{next(iter(inputs.tasks))}={more}"
            taken, groups = seconds(partial(ensemble.discover, more)), folder / "groups"
            yield from both(
                "discover", count, floors.model(count), taken, "discover", more, "--output", groups
            )
            taken = seconds(partial(ensemble.learn, task, extend=True, depth=0, confirm=_agree))
            yield from both(
                "extend", count, floors.model(count), taken, "learn", task, "--extend", *HEADS
            )
        yield from both("check", None, floors.checksums(), seconds(ensemble.check), "check")
        taken = seconds(partial(ensemble.gc, confirm=_agree))
        yield from both("gc", None, floors.checksums(), taken, "gc", "--yes")

    def _learning(self) -> Iterator[Row]:
        """A classifier learns heads, since the accuracy benchmark times its adapters."""
        is_classifier, named = bool(self._inputs.extension), self._named
        options: Json = {"depth": 0} if is_classifier else {"options": {"steps": STEPS}}
        times, samples = [time.perf_counter()], []
        for task in self._ensemble.iter_learn(*named, confirm=_agree, **options):
            times.append(time.perf_counter())
            samples.append(task["samples"])
        if is_classifier:
            floor, flags = self._floors.model(sum(samples)), HEADS
        else:
            blank = shutil.copytree(self._copy, self._folder / "floor")
            floor = self._floors.training(blank, self._inputs.tasks, options)
            flags = ("--set", f"steps={STEPS}")
        taken = times[-1] - times[0]
        yield from self._both("learn", sum(samples), floor, taken, "learn", *named, *flags)
        if samples[1:]:
            taken, floor = times[-1] - times[-2], self._floors.model(samples[-1])
            yield _row("learn a further task", "Python", samples[-1], taken, floor)

    def _served(self) -> Iterator[Row]:
        """Requests are made ready first, so that the client's encoding is not timed."""
        contents = [file.read_bytes() for file in self._inputs.files]
        size = min(REQUEST_INPUTS, REQUEST_BYTES // max(map(len, contents)))
        with self._ensemble.serve(port=0) as url, session() as client:

            def multipart(batch: list[bytes]) -> Request:
                return Request("POST", f"{url}/predict", files=[("file", each) for each in batch])

            def tensor(batch: list[bytes]) -> Request:
                is_text = self._inputs.workload == "text"
                data = [(each if is_text else base64.b64encode(each)).decode() for each in batch]
                one = {"name": "input", "shape": [len(data)], "datatype": "BYTES", "data": data}
                return Request("POST", f"{url}/v2/models/ensemble/infer", json={"inputs": [one]})

            def send(request: Request) -> float:
                ready = client.prepare_request(request)
                return seconds(lambda: client.send(ready).raise_for_status())

            send(multipart(contents[:: max(1, len(contents) // size)][:size]))
            for name, make in {"HTTP": multipart, "Open Inference": tensor}.items():
                alone = min(send(make(contents[:1])) for _ in range(3))
                yield _row("predict", name, 1, alone, self._floors.model(1))
                taken = sum(send(make(batch)) for batch in batched(contents, size))
                yield _row("predict", name, len(contents), taken, self._floors.model(len(contents)))

    def _both(
        self, feature: str, count: int | None, floor: float, python: float, *command: object
    ) -> Iterator[Row]:
        yield _row(feature, "Python", count, python, floor)
        start = self._floors.model_start if count else self._floors.start
        yield _row(feature, "CLI", count, self._command(*command), floor + start)

    def _command(self, *arguments: object) -> float:
        command = [
            sys.executable,
            "-m",
            "orchestrator",
            *map(str, arguments),
            "--store",
            str(self._copy),
        ]
        return seconds(partial(subprocess.run, command, check=True, capture_output=True))


def _agree(loss: object) -> bool:
    return True


def _row(feature: str, interface: str, inputs: int | None, taken: float, floor: float) -> Row:
    names = {"feature": feature, "interface": interface, "inputs": inputs}
    return names | {"seconds": taken, "floor": floor, "over the floor": taken / floor}
