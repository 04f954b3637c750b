"""Gates held in Ray actors, and the scatter-gather over them."""

import hashlib
import threading
import time
from contextlib import suppress
from typing import Any

import ray
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.gating.holding import Holding
from orchestrator.gating.routing import Score, gather
from orchestrator.gating.shard import GateShard
from orchestrator.gating.share import Share
from orchestrator.runtime.code import code_digest
from orchestrator.runtime.faults import raise_remote
from orchestrator.runtime.nodes import Node, free_gpus, living, pinned
from orchestrator.store.places import Place
from orchestrator.store.records import Version

NAMESPACE = "expertgate"
GPU_SHARE = 0.05
MOST_THREADS = 8
IDLE_SECONDS = 600
TIMEOUT_SECONDS = 600
RETRY_SECONDS = 0.5
SETUP_TRIES = 10
SHUN_SECONDS = 600
"""For so long, a node that failed to set up an environment repeats the failure without trying."""
REQUESTS = "requests"
"""The concurrency group of a server's calls, which must not queue behind a `learn` or a load."""

_REPLACEABLE = (
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.RuntimeEnvSetupError,
)

Crew = dict[str, Any]
"""Actors, by their names."""


class GateActor:
    """A shard as an actor. It outlives the job that made it, and ends itself once idle."""

    def __init__(self, root: Place, threads: int, idle_seconds: float) -> None:
        self._threads, self._shard = threads, GateShard(root)
        self.touch()
        handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._expire, args=(handle, idle_seconds), daemon=True).start()

    def touch(self) -> None:
        self._last_used = time.monotonic()

    def load(self, version: Version, share: Share) -> int:
        return len(self._holding(version, share).tasks)

    def best(self, version: Version, share: Share, features: NDArray[Any]) -> list[list[Score]]:
        return self._holding(version, share).best(torch.tensor(features))

    def total_errors(
        self, version: Version, share: Share, features: NDArray[Any], also: str | None
    ) -> dict[str, float]:
        return self._holding(version, share).total_errors(torch.tensor(features), also)

    def _holding(self, version: Version, share: Share) -> Holding:
        self.touch()
        holding = self._shard.holding(version, share)
        torch.set_num_threads(self._threads if holding.rough else 1)
        return holding

    def _expire(self, handle: Any, idle_seconds: float) -> None:
        while (left := self._last_used + idle_seconds - time.monotonic()) > 0:
            time.sleep(left)
        ray.kill(handle)


class GatePool:
    """A store's gates, spread over actors: by default one on each GPU node, or else each node."""

    def __init__(
        self,
        root: Place,
        count: int | None = None,
        idle_seconds: float = IDLE_SECONDS,
        serving: bool = False,
    ) -> None:
        """A server's pool is `serving`: the actors score its inputs on a thread of their own."""
        self._group = REQUESTS if serving else None
        self._root, self._count, self._idle_seconds = root, count, idle_seconds
        self._shunned_until: dict[str, float] = {}
        self.actors = self._find_or_start()

    def best(self, version: Version, features: Tensor) -> list[list[Score]]:
        return gather(self._scatter("best", self._group, version, features.numpy()))

    def total_errors(
        self, version: Version, features: Tensor, also: str | None = None
    ) -> dict[str, float]:
        shards = self._scatter("total_errors", self._group, version, features.numpy(), also)
        return {task: error for shard in shards for task, error in shard.items()}

    def load(self, version: Version) -> None:
        self._scatter("load", None, version)

    def rebalance(self, version: Version) -> None:
        """Keep the actors alive, and move to the nodes that there are now once they are ready."""
        for actor in self.actors.values():
            actor.touch.remote()
        if self._places().keys() != self.actors.keys():
            with suppress(ray.exceptions.RayError):  # the next call tries again
                _ask(crew := self._find_or_start(), "load", None, version)
                self.actors = crew

    def _scatter(
        self, method: str, group: str | None, version: Version, *arguments: Any
    ) -> list[Any]:
        """Every actor's reply, or an error: nothing is decided from part of the gates."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        failed_setups = 0
        while True:
            try:
                return _ask(self.actors, method, group, version, *arguments)
            except ray.exceptions.RayError as error:
                if isinstance(error, ray.exceptions.RuntimeEnvSetupError):
                    failed_setups += 1
                    self._shun_failed_nodes()
                spent = failed_setups == SETUP_TRIES or time.monotonic() > deadline
                if spent or not isinstance(error, _REPLACEABLE):
                    raise_remote(
                        error,
                        "The gate actors did not answer",
                        "Check that every node is up and has Expert Gate installed.",
                    )
            time.sleep(RETRY_SECONDS)
            self.actors = self._find_or_start()

    def _shun_failed_nodes(self) -> None:
        crew = self.actors
        for name, node in self._places().items():
            if name in crew and _lacks_environment(crew[name]):
                self._shunned_until[node.id] = time.monotonic() + SHUN_SECONDS

    def _places(self) -> dict[str, Node]:
        """Each actor's name and node. The same code, asking for as many, finds the same."""
        nodes, now = living(), time.monotonic()
        # With no other node left, try them again: the failed actor may have been another job's.
        nodes = [node for node in nodes if self._shunned_until.get(node.id, 0) <= now] or nodes
        nodes = [node for node in nodes if node.gpus] or nodes
        prefix = (
            f"gates-{hashlib.sha256(str(self._root).encode()).hexdigest()[:16]}-{code_digest()[:8]}"
        )
        places = {}
        for number in range(self._count or len(nodes)):
            turn, place = divmod(number, len(nodes))
            name = f"{prefix}-{nodes[place].id[:12]}-{turn + 1}-of-{self._count or 'each'}"
            places[name] = nodes[place]
        return places

    def _find_or_start(self) -> Crew:
        places, free, crew = self._places(), free_gpus(), {}
        remote: Any = ray.remote  # its annotations lack concurrency groups
        for name, node in places.items():
            # With no share of a GPU left, a CPU is better than a wait that may never end.
            gpus = GPU_SHARE if free.get(node.id, 0) >= GPU_SHARE else 0
            free[node.id] = free.get(node.id, 0) - gpus
            threads = min(MOST_THREADS, node.cpus // list(places.values()).count(node))
            crew[name] = (
                remote(concurrency_groups={REQUESTS: 1})(GateActor)
                .options(
                    name=name,
                    namespace=NAMESPACE,
                    lifetime="detached",
                    get_if_exists=True,
                    num_cpus=0,  # leaves every CPU free for training
                    num_gpus=gpus,
                    scheduling_strategy=pinned(node.id),
                )
                .remote(self._root, max(1, threads), self._idle_seconds)
            )
        return crew


def _lacks_environment(actor: Any) -> bool:
    try:
        ray.get(actor.touch.remote(), timeout=TIMEOUT_SECONDS)
    except ray.exceptions.RayError as error:
        return isinstance(error, ray.exceptions.RuntimeEnvSetupError)
    return False


def _ask(
    crew: Crew, method: str, group: str | None, version: Version, *arguments: Any
) -> list[Any]:
    calls = [
        getattr(actor, method)
        .options(concurrency_group=group)
        .remote(version, Share(name, tuple(crew)), *arguments)
        for name, actor in crew.items()
    ]
    return list(ray.get(calls, timeout=TIMEOUT_SECONDS))
