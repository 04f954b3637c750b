"""Holds a store's gates in Ray actors, and searches them by scatter-gather.

Each actor holds one shard. A caller sends a batch to one actor, on its own node if it can. That
actor scatters the batch over all the shards, gathers their best gates, and replies with finished
routes. So a caller makes one call for each batch, and never reads a gate itself.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import torch
from numpy.typing import NDArray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from torch import Tensor

from orchestrator.gating.index import GateIndex, Shard
from orchestrator.gating.mean_index import MeanIndex
from orchestrator.gating.router import Found, Router, ShardSearch
from orchestrator.gating.routes import Estimate, Route, Scope, Score
from orchestrator.runtime.code import code_digest
from orchestrator.runtime.errors import raise_remote
from orchestrator.runtime.gpus import POOL_SHARE, UNITS, rounded_down, use_reserved_gpu
from orchestrator.runtime.internals import free_gpus, local_cpus
from orchestrator.runtime.nodes import Node, alive_nodes, current_node, lasting_nodes, node_affinity
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.versions import Version
from workloads.errors import ExpertGateError

log = logging.getLogger(__name__)

NAMESPACE = "expertgate"
MAX_THREADS = 8
IDLE_SECONDS = 600
TIMEOUT_SECONDS = 600
RETRY_SECONDS = 0.5
SETUP_TRIES = 10
AVOID_SECONDS = 600
"""How long a node is avoided after it fails to set up an environment. Ray caches the failure."""

# Ray concurrency groups. Each has threads of its own in an actor, so that a server's batch never
# queues behind a `learn` or a load, and two actors that call each other cannot deadlock.
SERVING, PEERS = "serving", "peers"
CONCURRENCY = {SERVING: 2, PEERS: 2}

_ACTOR_LOST = (
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    RuntimeEnvSetupError,
)

Actors = Mapping[str, Any]
"""Actor handles, by name."""


class GateActor:
    """Holds one shard of the gates. It outlives the job that made it, and exits once idle."""

    def __init__(self, root: PathOrUrl, on_node: int, idle_seconds: float) -> None:
        """It is one of `on_node` actors that share this node's cores."""
        use_reserved_gpu()
        self._threads = max(1, min(MAX_THREADS, local_cpus() // on_node))
        self._router = Router(root)
        self.keep_alive()
        handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._expire, args=(handle, idle_seconds), daemon=True).start()

    def keep_alive(self) -> None:
        """Restart the idle timer."""
        self._last_used = time.monotonic()

    def route(
        self, shard: Shard, peers: Actors, features: NDArray[Any], scopes: Sequence[Scope]
    ) -> list[Route | ExpertGateError]:
        """Route a batch over this actor's shard and its peers'."""
        self.keep_alive()
        search = _ScatterGather(self, peers, shard)
        return self._router.route(torch.tensor(features), scopes, search)

    def total_errors(
        self,
        shard: Shard,
        peers: Actors,
        features: NDArray[Any],
        version: Version,
        include: str | None,
    ) -> dict[str, float]:
        """Sum the nearest gates' errors over the rows, from this actor's shard and its peers'."""
        search = _ScatterGather(self, peers, shard)
        return self._router.total_errors(version, torch.tensor(features), include, search)

    def load(self, shard: Shard, version: Version) -> int:
        """Index the shard ahead of use, and return its number of gates."""
        return len(self._index(version, shard).tasks)

    def shard_top_k(
        self, shard: Shard, features: NDArray[Any], versions: Sequence[Version]
    ) -> Found:
        """Return the shard's best gates for each row."""
        search = ShardSearch(partial(self._index, shard=shard))
        return search.top_k(torch.tensor(features), versions)

    def shard_totals(
        self, shard: Shard, version: Version, features: NDArray[Any]
    ) -> dict[str, float]:
        """Sum each of the shard's nearest gates' errors over the rows."""
        return self._index(version, shard).total_errors(torch.tensor(features))

    def _index(self, version: Version, shard: Shard) -> GateIndex:
        self.keep_alive()
        index = self._router.index(version, shard)
        torch.set_num_threads(self._threads if isinstance(index, MeanIndex) else 1)
        return index

    def _expire(self, handle: Any, idle_seconds: float) -> None:
        while (left := self._last_used + idle_seconds - time.monotonic()) > 0:
            time.sleep(left)
        ray.kill(handle)


@dataclass(frozen=True)
class _ScatterGather:
    """A `Search` over every shard, from inside one actor. It needs a reply from all of them."""

    actor: GateActor
    peers: Actors
    shard: Shard

    def top_k(self, features: Tensor, versions: Sequence[Version]) -> Found:
        shards = self._scatter("shard_top_k", features.numpy(), versions)
        return [_merged(list(row)) for row in zip(*shards, strict=True)]

    def total_errors(self, version: Version, features: Tensor) -> dict[str, float]:
        shards = self._scatter("shard_totals", version, features.numpy())
        return {task: error for shard in shards for task, error in shard.items()}

    def _scatter(self, method: str, *arguments: Any) -> list[Any]:
        calls = [
            getattr(peer, method)
            .options(concurrency_group=PEERS)
            .remote(self.shard._replace(name=name), *arguments)
            for name, peer in self.peers.items()
        ]
        own = getattr(self.actor, method)(self.shard, *arguments)
        try:
            return [own, *ray.get(calls, timeout=TIMEOUT_SECONDS)] if calls else [own]
        except RayTaskError as error:
            raise error.cause from None


class GatePool:
    """`Gates` in actors: by default one on each GPU node or, with none, one on each node.

    An actor keeps its node up, so under an autoscaler they go only on nodes that stay anyway.
    """

    def __init__(
        self,
        root: PathOrUrl,
        count: int | None = None,
        idle_seconds: float = IDLE_SECONDS,
        serving: bool = False,
        gpu: bool = True,
    ) -> None:
        """Find or start the actors. A `serving` pool's batches get the actors' reserved threads."""
        self._root, self._count, self._idle_seconds = root, count, idle_seconds
        self._group, self._gpu = SERVING if serving else None, gpu
        self._avoided_until: dict[str, float] = {}
        self.actors = self._find_or_start()

    def route(self, features: Tensor, scopes: Sequence[Scope]) -> list[Route | ExpertGateError]:
        """Route each row of [batch, width] features, in one call."""
        return list(self._ask("route", features.numpy(), scopes))

    def total_errors(
        self, version: Version, features: Tensor, include: str | None = None
    ) -> dict[str, float]:
        """Sum each gate's errors over the rows, for the nearest few dozen gates and `include`."""
        return dict(self._ask("total_errors", features.numpy(), version, include))

    def load(self, version: Version) -> None:
        """Have every actor index its shard of this version."""
        self._with_retries(lambda actors: _load(actors, version))

    def rebalance(self, versions: Iterable[Version]) -> None:
        """Keep the actors alive. If the nodes have changed, switch to new actors once they load."""
        for actor in self.actors.values():
            actor.keep_alive.remote()
        if self._placement().keys() != self.actors.keys():
            with suppress(RayError):  # the next call tries again
                actors = self._find_or_start()
                for version in versions:
                    with suppress(ExpertGateError):  # a damaged gate, which holds up no other
                        _load(actors, version)
                self.actors = actors

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Call the first actor, which is the nearest. It gathers what it needs from the others."""

        def call(actors: Actors) -> Any:
            (name, actor), *peers = actors.items()
            remote = getattr(actor, method).options(concurrency_group=self._group).remote
            reply = remote(Shard(name, tuple(sorted(actors))), dict(peers), *arguments)
            return ray.get(reply, timeout=TIMEOUT_SECONDS)

        return self._with_retries(call)

    def _with_retries[T](self, call: Callable[[Actors], T]) -> T:
        """Make a call, replacing any actors that are lost meanwhile."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        failed_setups = 0
        while True:
            try:
                return call(self.actors)
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error  # from a peer
                if isinstance(cause, RuntimeEnvSetupError):
                    failed_setups += 1
                    self._avoid_failed_nodes()
                gave_up = failed_setups == SETUP_TRIES or time.monotonic() > deadline
                if gave_up or not isinstance(cause, _ACTOR_LOST):
                    raise_remote(
                        error,
                        "The gate actors did not answer",
                        "Check that every node is up and has Expert Gate installed.",
                    )
            log.warning("A gate actor was lost. Replacing it.")
            time.sleep(RETRY_SECONDS)
            self.actors = self._find_or_start()

    def _avoid_failed_nodes(self) -> None:
        actors = self.actors
        for name, node in self._placement().items():
            if name in actors and _lacks_environment(actors[name]):
                self._avoided_until[node.id] = time.monotonic() + AVOID_SECONDS

    def _placement(self) -> dict[str, Node]:
        """Map actor names to nodes. Callers with the same store, code and count get the same."""
        is_lasting = self._group == SERVING or not self._count  # a command's actors soon expire
        nodes, now = lasting_nodes() if is_lasting else alive_nodes(), time.monotonic()
        # With no other node left, try the avoided ones: the failure may have been another job's.
        nodes = [node for node in nodes if self._avoided_until.get(node.id, 0) <= now] or nodes
        nodes = [node if self._gpu else node._replace(gpus=0) for node in nodes]
        nodes = [node for node in nodes if node.gpus] or nodes
        store = hashlib.sha256(str(self._root).encode()).hexdigest()[:16]
        prefix, count = f"gates-{store}-{code_digest()[:8]}", self._count or "each"
        placement = {}
        for number in range(self._count or len(nodes)):
            on_node, index = divmod(number, len(nodes))
            node = nodes[index]
            device = "gpu" if node.gpus else "cpu"
            placement[f"{prefix}-{node.id[-12:]}-{device}-{on_node + 1}-of-{count}"] = node
        return placement

    def _find_or_start(self) -> Actors:
        """Return the actors, with those on this node first."""
        placement, free, here, actors = self._placement(), free_gpus(), current_node(), {}
        remote: Any = ray.remote  # its annotations lack concurrency groups
        for name, node in sorted(placement.items(), key=lambda item: item[1].id != here):
            on_node = list(placement.values()).count(node)
            share = max(1 / UNITS, rounded_down(POOL_SHARE / on_node)) if node.gpus else 0
            if share > free.get(node.id, 0):  # a CPU is better than a wait that may never end
                log.warning("The GPUs at %s are full. A new gate actor there uses CPUs.", node.host)
                share = 0
            actors[name] = (
                remote(concurrency_groups=CONCURRENCY)(GateActor)
                .options(
                    name=name,
                    namespace=NAMESPACE,
                    lifetime="detached",
                    get_if_exists=True,
                    num_cpus=0,  # leaves every CPU free for training
                    num_gpus=share,
                    scheduling_strategy=node_affinity(node.id),
                )
                .remote(self._root, on_node, self._idle_seconds)
            )
        log.info("Using the gate actors %s", ", ".join(actors))
        return actors


def _load(actors: Actors, version: Version) -> None:
    names = tuple(sorted(actors))
    calls = [actor.load.remote(Shard(name, names), version) for name, actor in actors.items()]
    ray.get(calls, timeout=TIMEOUT_SECONDS)


def _merged(shards: Found) -> Sequence[Score | Estimate] | ExpertGateError:
    """Merge one row's best gates from every shard, unless any shard failed."""
    scores: list[Score | Estimate] = []
    for found in shards:
        if isinstance(found, ExpertGateError):
            return found
        scores += found
    return sorted(scores)


def _lacks_environment(actor: Any) -> bool:
    try:
        ray.get(actor.keep_alive.remote(), timeout=TIMEOUT_SECONDS)
    except RayError as error:
        return isinstance(error, RuntimeEnvSetupError)
    return False
