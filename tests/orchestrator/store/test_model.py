"""Any series of operations, through two open stores, does what a list of dictionaries does."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from orchestrator import ExpertGateError
from orchestrator.store import log, log_snapshots
from orchestrator.store.check import check
from orchestrator.store.store import Store
from tests.orchestrator.store.operations import age, create, gc, held, put_task

NAMES = st.sampled_from("abc")
WRITER = st.integers(0, 1)


class Operations(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.stores = [create(self.root), Store(self.root)]
        self.versions, self.lost = [{}], set()
        self.learning, self.stale, self.deleted = [], set(), set()
        self.begun = 0

    def teardown(self):
        shutil.rmtree(self.root)

    @rule(name=NAMES, writer=WRITER)
    def begin_learning(self, name, writer):
        store, self.begun = self.stores[writer], self.begun + 1
        task = put_task(store, name, content := f"{name}{self.begun}")
        seen = store.snapshot().tasks.get(name), self.versions[-1].get(name)
        self.learning.append((store, task, content, *seen))

    @precondition(lambda self: self.learning)
    @rule()
    def finish_learning(self):
        store, task, content, replacing, seen = self.learning.pop(0)
        others = dict(self.versions[-1])
        if content in self.deleted or others.pop(task.name, seen) != seen:
            with pytest.raises(ExpertGateError):
                store.commit(task, replacing)
        else:
            store.commit(task, replacing)
            self.versions.append(others | {task.name: content})

    @rule(name=NAMES, writer=WRITER)
    def learn(self, name, writer):
        waiting, self.learning = self.learning, []
        self.begin_learning(name, writer)
        self.finish_learning()
        self.learning = waiting

    @rule(name=NAMES, writer=WRITER)
    def remove(self, name, writer):
        if name in self.versions[-1]:
            self.stores[writer].remove(name)
            self.versions.append({n: c for n, c in self.versions[-1].items() if n != name})
        else:
            with pytest.raises(ExpertGateError, match="no task named"):
                self.stores[writer].remove(name)

    @rule(back=st.integers(0, 5), writer=WRITER)
    def rollback(self, back, writer):
        if (number := max(0, len(self.versions) - 1 - back)) in self.lost:
            with pytest.raises(ExpertGateError, match="lost to `gc`"):
                self.stores[writer].rollback(number)
        else:
            self.stores[writer].rollback(number)
            self.versions.append(self.versions[number])

    @rule()
    def a_day_passes(self):
        age(self.root)
        self.stale = {f"{name}{n}" for name in "abc" for n in range(self.begun + 1)}

    @rule(keep=st.integers(1, 3), writer=WRITER)
    def collect(self, keep, writer):
        kept = {content for n in self.left()[-keep:] for content in self.versions[n].values()}
        lost = [n for n in self.left() if set(self.versions[n].values()) - kept]
        named = {content for version in self.versions for content in version.values()}
        outcome = gc(self.stores[writer], keep)
        assert outcome["versions"] == lost
        self.lost.update(lost)
        self.deleted |= (named | self.stale) - kept
        self.versions += self.versions[-1:] * outcome["deleted"]
        on_disk = {path.read_text().split()[0] for path in self.root.glob("files/*")}
        assert not on_disk & self.deleted

    def left(self):
        return [number for number in range(len(self.versions)) if number not in self.lost]

    @invariant()
    def every_version_that_is_left_is_whole(self):
        store = Store(self.root)
        assert store.snapshot().version.number == len(self.versions) - 1
        for number in self.left():
            assert list(held(store, number).items()) == list(self.versions[number].items())
        assert check(store)["faults"] == []


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    for module in (log, log_snapshots):
        monkeypatch.setattr(module, "SIZES", (3, 6, 12))


TestOperations = Operations.TestCase
TestOperations.settings = settings(max_examples=25, stateful_step_count=30)
