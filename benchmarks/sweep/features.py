"""Times each feature through each interface that has it."""

import base64
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.scale.actor_per_gate import seconds
from benchmarks.sweep.floors import Floors
from benchmarks.sweep.inputs import KINDS, Inputs
from benchmarks.tables import Row, Tables
from orchestrator import Ensemble
from orchestrator.progress import Progress, begin
from orchestrator.serving.client import session
from workloads.batching import batched

REQUEST_BYTES = 32 << 20
REQUEST_INPUTS = 64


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

    def rows(self) -> Iterator[Row]:
        inputs, ensemble, folder = self._inputs, self._ensemble, self._folder
        files, named = inputs.files, [f"{name}={path}" for name, path in inputs.tasks.items()]
        # A classifier's adapters are left out: the accuracy benchmark times them.
        depth, flags = (0, ["--depth", "0", "--yes"]) if inputs.extension else (None, [])
        learn = partial(ensemble.learn, depth=depth, confirm=lambda _: True)
        learning = seconds(partial(learn, *named))
        floors, samples = (
            Floors(folder / "store", files),
            sum(t["samples"] for t in ensemble.tasks()),
        )
        starts = {has_model: floors.start(has_model) for has_model in (True, False)}

        def both(
            feature: str, count: int | None, floor: float, python: float, *command: object
        ) -> Iterator[Row]:
            yield _row(feature, "Python", count, python, floor)
            yield _row(feature, "CLI", count, self._command(*command), floor + starts[bool(count)])

        yield from both("learn", samples, floors.model(samples), learning, "learn", *named, *flags)
        ensemble.predict(files[:1])
        for some in (files[:1], files):
            taken = seconds(partial(ensemble.predict, *some))
            yield from both("predict", len(some), floors.model(len(some)), taken, "predict", *some)
        yield from self._served(floors)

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
            taken = seconds(partial(learn, task, extend=True))
            yield from both(
                "extend", count, floors.model(count), taken, "learn", task, "--extend", *flags
            )
        yield from both("check", None, floors.checksums(), seconds(ensemble.check), "check")
        taken = seconds(partial(ensemble.gc, confirm=lambda _: True))
        yield from both("gc", None, floors.listing(), taken, "gc", "--yes")

    def _served(self, floors: Floors) -> Iterator[Row]:
        contents = [file.read_bytes() for file in self._inputs.files]
        size = min(REQUEST_INPUTS, REQUEST_BYTES // max(map(len, contents)))
        with self._ensemble.serve(port=0) as url, session() as client:

            def multipart(batch: list[bytes]) -> None:
                files = [("file", ("input", content)) for content in batch]
                client.post(f"{url}/predict", files=files).raise_for_status()

            def tensor(batch: list[bytes]) -> None:
                is_text = self._inputs.workload == "text"
                data = [(each if is_text else base64.b64encode(each)).decode() for each in batch]
                one = {"name": "input", "shape": [len(data)], "datatype": "BYTES", "data": data}
                client.post(
                    f"{url}/v2/models/ensemble/infer", json={"inputs": [one]}
                ).raise_for_status()

            senders: dict[str, Callable[[list[bytes]], None]] = {
                "HTTP": multipart,
                "Open Inference": tensor,
            }
            multipart(contents[:: max(1, len(contents) // size)][:size])
            for name, send in senders.items():
                alone = min(seconds(partial(send, contents[:1])) for _ in range(3))
                yield _row("predict", name, 1, alone, floors.model(1))
                taken = sum(seconds(partial(send, batch)) for batch in batched(contents, size))
                yield _row("predict", name, len(contents), taken, floors.model(len(contents)))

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


def _row(feature: str, interface: str, inputs: int | None, taken: float, floor: float) -> Row:
    names = {"feature": feature, "interface": interface, "inputs": inputs}
    return names | {"seconds": taken, "floor": floor, "over the floor": taken / floor}
