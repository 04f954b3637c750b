"""Changes to a store of make-believe tasks, and a way to break in on each of their writes."""

import errno
import os
import signal
import sys
from contextlib import contextmanager

from orchestrator.store.garbage import collect
from orchestrator.store.records import Family, Task
from orchestrator.store.store import Store
from workloads.settings import GateSettings

WRITES = {"mkdir", "write", "flush", "fsync", "link", "unlink", "rename", "replace"}


def create(root):
    return Store.create(root, "any", {}, b"backbone", GateSettings())


def put_task(store, name, content=None):
    content = (content or name).encode()
    files = {"gate": store.put(content + b" gate"), "expert": store.put(content)}
    story = {"relatives": {}, "takes_from": {}, "parent": None, "transfer": "head", "reason": ""}
    return Task(name=name, **files, **story, losses={}, details={})


def add(store, name):
    return store.commit(put_task(store, name))


def replace(store, name, content):
    old = store.snapshot().tasks.get(name)
    return store.commit(put_task(store, name, content), old)


def join(store, name, *others):
    """Add a task, in one family with those of the others that exist. Its file lists them."""
    task, committed = put_task(store, name), None
    while not committed:
        latest = store.snapshot()
        members = (*filter(latest.tasks.__contains__, others), name)
        family = Family(number=1, file=store.put("".join(members).encode()), members=members)
        committed = store.commit_after(latest, task, None, family)
    return committed


def amend(store, name, action):
    """Change a task in place, as an extension or an edit of its classes does."""
    old, committed = store.snapshot().task(name), None
    task = put_task(store, name, f"{held(store)[name]} {action}")
    task = task.model_copy(update={"fingerprints": store.put(b"fingerprints")})
    while not committed:
        (latest := store.snapshot()).check_unchanged(old)
        committed = store.amend(latest, task, None, action, "")
    return committed


def gc(store, keep=1):
    return collect(store, keep, lambda _: True)


def held(store, at=None):
    """Each task's content, which both of its files must agree on."""
    found = {}
    for name, task in store.snapshot(at).tasks.items():
        found[name] = store.get(task.expert).decode()
        assert store.get(task.gate).decode() == f"{found[name]} gate"
    for family in store.snapshot(at).families.values():
        assert set(family.members) <= set(store.get(family.file).decode()) & found.keys()
    return found


def age(root):
    for path in root.rglob("*"):
        os.utime(path, (0, 0))


def prepared(root):
    """It holds a and b, and version 3 holds a removed task too."""
    store = create(root)
    for name in "abx":
        add(store, name)
    store.remove("x")
    return root


OPERATIONS = {
    "learn": lambda root: add(Store(root), "c"),
    "join": lambda root: join(Store(root), "c", "a"),
    "replace": lambda root: replace(Store(root), "a", "new"),
    "extend": lambda root: amend(Store(root), "a", "extend"),
    "drop": lambda root: amend(Store(root), "a", "drop"),
    "pin": lambda root: Store(root).pin(3),
    "remove": lambda root: Store(root).remove("a"),
    "rollback": lambda root: Store(root).rollback(3),
    "gc": lambda root: gc(Store(root)),
}


@contextmanager
def breaking_in(number, fault):
    """Calls `fault` just before this call of the system's, counting those that change a disk."""
    calls = []

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in WRITES:
            owner = function.__module__ or type(function.__self__).__module__
            if owner in ("posix", "_io"):
                calls.append(function.__name__)
                if len(calls) == number + 1:
                    fault()

    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def be_killed(operation, root, number):
    with breaking_in(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        (OPERATIONS | {"create": create})[operation](root)
