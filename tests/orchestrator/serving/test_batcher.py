import asyncio
import threading
from collections import Counter

import pytest

from orchestrator import ExpertGateError
from orchestrator.inference.engine import Engine
from orchestrator.inference.pending import Query
from orchestrator.progress import Recorder
from orchestrator.serving.batcher import Batcher, Decoder
from tests.support import agree, encoded, file_of, glyphs, learn_here, shapes, stripes
from workloads.classification.backbone import ImageBackbone
from workloads.classification.workload import Classification

TRIANGLE, ZERO = shapes(1)[0][0], glyphs("0", 1)[0][0]


@pytest.fixture
def drive(watcher, experts):
    """Runs a scenario, which is given a way to ask about some images all at once."""

    async def run(scenario):
        batcher, decoder = (
            Batcher(Engine(watcher.predictor().gates, experts)),
            Decoder(experts.workload, Recorder(), cores=2),
        )

        async def ask(*images, among=()):
            prepared = [await decoder.decode(encoded(image)) for image in images]
            query = Query(watcher.predictor().snapshot, among)
            calls = [batcher.predict(each, query) for each in prepared]
            return list(map(asyncio.create_task, calls))

        async with batcher.running(), asyncio.timeout(60):
            return await scenario(ask)

    return lambda scenario: asyncio.run(run(scenario))


def test_waiting_inputs_share_one_pass_and_each_expert_answers_its_share(drive, monkeypatch):
    passes, shares, run, answer = [], [], ImageBackbone.encode, Classification.answer_batch
    monkeypatch.setattr(
        ImageBackbone, "encode", lambda self, x: passes.append(len(x)) or run(self, x)
    )
    monkeypatch.setattr(
        Classification,
        "answer_batch",
        lambda *given: shares.extend(Counter(e for _, e in given[-1]).values()) or answer(*given),
    )
    images, labels = zip(*shapes(2), *stripes(1), strict=True)

    async def scenario(ask):
        return await asyncio.gather(*await ask(*images))

    assert tuple(made.answer["label"] for made in drive(scenario)) == labels
    assert (passes, sorted(shares)) == ([7], [3, 4])


def test_an_expert_that_is_loading_holds_up_only_those_who_need_it(drive, store, monkeypatch):
    digits, disk, get = store.snapshot().task("digits"), threading.Event(), store.get
    monkeypatch.setattr(store, "get", lambda d: (d != digits.expert or disk.wait(60)) and get(d))

    async def scenario(ask):
        slow, beside = await ask(ZERO, TRIANGLE)
        assert (await beside).selection.task == "shapes"
        [later] = await ask(stripes(1)[0][0])
        assert (await later).selection.task == "stripes"
        assert not slow.done()
        disk.set()
        return await slow

    assert drive(scenario).answer["label"] == "0"


@pytest.mark.parametrize("part", ["expert", "gate"])
def test_a_damaged_file_fails_only_those_who_need_it(drive, store, part):
    file_of(store.root, store.snapshot().task("digits"), part).write_bytes(b"")

    async def scenario(ask):
        broken, beside = await ask(ZERO, TRIANGLE)
        with pytest.raises(ExpertGateError, match="checksum"):
            await broken
        return await asyncio.gather(beside, *await ask(TRIANGLE))

    assert [made.selection.task for made in drive(scenario)] == ["shapes", "shapes"]


def test_a_damaged_gate_does_not_fail_a_close_route_between_two_others(drive, store, watcher):
    learn_here(store.root, "twin", shapes(30, seed=3), agree, depth=0)
    watcher.refresh()
    file_of(store.root, store.snapshot().task("digits"), "gate").unlink()

    async def scenario(ask):
        return await asyncio.gather(*await ask(*(image for image, _ in shapes(10, seed=4))))

    assert {made.selection.task for made in drive(scenario)} == {"shapes", "twin"}


def test_a_caller_that_gives_up_does_not_disturb_its_batch(drive, monkeypatch):
    started, cancelled, run = threading.Event(), threading.Event(), ImageBackbone.encode
    monkeypatch.setattr(
        ImageBackbone,
        "encode",
        lambda self, x: started.set() or (cancelled.wait(60) and run(self, x)),
    )

    async def scenario(ask):
        gone, stays = await ask(ZERO, TRIANGLE)
        assert await asyncio.to_thread(started.wait, 60)
        gone.cancel()
        cancelled.set()
        return await asyncio.gather(stays, *await ask(ZERO, among=("stripes",)))

    assert [made.selection.task for made in drive(scenario)] == ["shapes", "stripes"]
