"""Asks the cluster for resources, and says what is awaited. Ray alone would wait in silence.

An autoscaler does not tell its limits. They are found by asking, and watching what it starts.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.progress import Progress, begin
from orchestrator.runtime.errors import raise_remote
from orchestrator.runtime.gpus import how_many_fit, rooms
from orchestrator.runtime.internals import autoscaler_report
from orchestrator.runtime.nodes import Node, alive_nodes, is_autoscaled, nodes_in_use
from workloads.errors import ExpertGateError

log = logging.getLogger(__name__)

WAIT_VARIABLE = "EXPERTGATE_WAIT_MINUTES"
WAIT_MINUTES = 30
POLL_SECONDS = 1
QUIET_ROUNDS = 3
"""The first report predates a request and the second may have begun before it. The third saw it."""
RETRY_SECONDS = 60
"""For this long after a node has failed to start, another try is expected."""
PROBE_SHARE = 0.001
PROBE_SECONDS = 300

idle_jobs: set[Callable[[], None]] = set()
"""Stops each of this process's jobs that holds resources only in case it is needed again."""


class Demand(NamedTuple):
    """Some processes that are wanted together, and what each reserves."""

    number: int
    cpus: int
    gpu: float

    @property
    def resources(self) -> dict[str, float]:
        """One process's reservation, as Ray takes it."""
        return {name: amount for name, amount in [("CPU", self.cpus), ("GPU", self.gpu)] if amount}

    def room_on(self, nodes: Sequence[Node]) -> int:
        """Return how many such processes the nodes could hold, once other jobs have ended."""

        def limits(node: Node) -> Iterator[int]:
            if self.cpus:
                yield node.cpus // self.cpus
            if self.gpu:
                yield sum(how_many_fit(self.gpu, room) for room in rooms(node))

        return sum(min(limits(node)) for node in nodes)


ANY_GPU = Demand(1, 0, PROBE_SHARE)


def scale_up(demands: Sequence[Demand], what: str, progress: Progress) -> None:
    """Wait until the autoscaler, if there is one, has made room for each demand that it can."""
    if not is_autoscaled():
        return
    with ExitStack() as stack:
        groups = [stack.enter_context(_requested(demand)) for demand in demands]
        watch = _AutoscalerWatch(what, progress)
        while not all(group.wait(POLL_SECONDS) for group in groups) and watch.expects_more():
            pass


@contextmanager
def reserved(demand: Demand, what: str, progress: Progress) -> Iterator[PlacementGroup]:
    """Hold resources for a block. Those that other jobs have are awaited with no limit."""
    for stop in list(idle_jobs):
        stop()
    with _requested(demand) as group:
        watch = None
        while not group.wait(POLL_SECONDS):
            if demand.room_on(nodes := nodes_in_use()) >= demand.number:
                watch = None
                begin(progress, f"waiting for {what}, until other jobs end ({_free()})")
                continue
            watch = watch or _AutoscalerWatch(what, progress)
            if not watch.expects_more():
                raise ExpertGateError(
                    f"There is no longer room for {what}. {describe(nodes)} "
                    "Bring back the nodes that were lost, or ask for less.",
                    "insufficient_resources",
                )
        yield group


def await_room(demand: Demand, what: str, progress: Progress) -> None:
    """Wait until resources are free, just before Ray Train, Data, Tune or Serve asks for them."""
    with reserved(demand, what, progress):
        pass


def probe_gpus(demand: Demand, what: str, progress: Progress) -> str | None:
    """Try torch on GPUs that are reserved for it. If it fails, warn and return the cause."""
    task: Any = ray.remote(_gpu_fault)
    with reserved(demand, what, progress) as group:
        calls = [
            task.options(
                num_cpus=0,
                num_gpus=demand.gpu,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            ).remote()
            for bundle in range(demand.number)
        ]
        try:
            fault: str | None = next(filter(None, ray.get(calls, timeout=PROBE_SECONDS)), None)
        except ray.exceptions.RayError as error:
            raise_remote(error, "A GPU node cannot run this job", "Check that node.")
    if fault:
        log.warning("A GPU that Ray declares cannot be used (%s). Its node's CPUs are used.", fault)
    return fault


def describe(nodes: Sequence[Node]) -> str:
    """Write a sentence on what the cluster has."""
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    served = sum(len(node.served) for node in nodes)
    return (
        f"The cluster has {counted(cpus, 'CPU')} and {counted(gpus, 'GPU')}"
        f"{f', with replicas on {served}' if served else ''}."
    )


def how_to_grow(autoscaled: bool) -> str:
    """Return the last remedy for a cluster that is too small."""
    return "raise the autoscaler's limit, which is too low" if autoscaled else "add nodes"


def counted(number: int, noun: str) -> str:
    """Write a number with its noun."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


class _AutoscalerWatch:
    """Follows the autoscaler's answer to a request that has just been made."""

    def __init__(self, what: str, progress: Progress) -> None:
        self._what, self._progress = what, progress
        self._start, self._minutes = time.time(), _wait_minutes()
        self._nodes, self._quiet_rounds = alive_nodes(), set[float]()
        self._failure = ""

    def expects_more(self) -> bool:
        """Whether more nodes may come. It raises once they have taken too long."""
        if not (report := autoscaler_report(max(self._start, time.time() - RETRY_SECONDS))):
            return False
        nodes, self._failure = alive_nodes(), report.failure or self._failure
        if report.starting or report.failure or nodes != self._nodes:
            self._nodes, self._quiet_rounds = nodes, set()
        else:
            self._quiet_rounds.add(report.round)
        if len(self._quiet_rounds) >= QUIET_ROUNDS:
            return False
        state = f"{counted(report.starting, 'node')} starting"
        state += f"; the last failure: {self._failure[:200]}" if self._failure else ""
        if time.time() > self._start + 60 * self._minutes:
            raise ExpertGateError(
                f"The autoscaler has not made room for {self._what} in {self._minutes:g} minutes "
                f"({state}). {describe(nodes)} Look at `ray status`, or raise {WAIT_VARIABLE}.",
                "insufficient_resources",
            )
        waiting = f"waiting up to {self._minutes:g} minutes for the autoscaler to make room for"
        begin(self._progress, f"{waiting} {self._what} ({state})")
        return True


@contextmanager
def _requested(demand: Demand) -> Iterator[PlacementGroup]:
    group = placement_group([demand.resources] * demand.number)
    try:
        yield group
    finally:
        remove_placement_group(group)


def _free() -> str:
    free = ray.available_resources()
    return f"free now: {free.get('CPU', 0):g} CPUs, {free.get('GPU', 0):.2g} GPUs"


def _wait_minutes() -> float:
    given = os.environ.get(WAIT_VARIABLE) or WAIT_MINUTES
    try:
        minutes = float(given)
    except ValueError:
        minutes = math.nan
    if not minutes > 0:
        raise ExpertGateError(
            f"{WAIT_VARIABLE} is {given!r}. Give a number above 0.", "invalid_option"
        )
    return minutes


def _gpu_fault() -> str | None:
    from workloads.hardware import gpu_fault

    return gpu_fault()
