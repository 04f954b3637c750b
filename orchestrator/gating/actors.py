"""Gates held in Ray actors, and the scatter-gather over them."""

import hashlib
import threading
import time
from pathlib import Path
from typing import Any

import ray
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.gating.routing import Score, gather
from orchestrator.gating.shard import GateShard
from orchestrator.runtime.faults import raise_remote
from orchestrator.store.records import Version

NAMESPACE = "expertgate"
IDLE_SECONDS = 600
TIMEOUT_SECONDS = 300


class GateActor:
    """A shard as an actor. It outlives the job that made it, and ends itself once idle."""

    def __init__(self, root: Path, index: int, count: int, idle_seconds: float) -> None:
        self._shard = GateShard(root, index, count)
        self.touch()
        handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._expire, args=(handle, idle_seconds), daemon=True).start()

    def touch(self) -> None:
        self._last_used = time.monotonic()

    def load(self, version: Version) -> None:
        self.touch()
        self._shard.load(version)

    def best(self, version: Version, features: NDArray[Any]) -> list[list[Score]]:
        self.touch()
        return self._shard.best(version, torch.tensor(features))

    def total_errors(self, version: Version, features: NDArray[Any]) -> dict[str, float]:
        self.touch()
        return self._shard.total_errors(version, torch.tensor(features))

    def _expire(self, handle: Any, idle_seconds: float) -> None:
        while (left := self._last_used + idle_seconds - time.monotonic()) > 0:
            time.sleep(left)
        ray.kill(handle)


class GatePool:
    """A store's gates, spread over actors: by default, one for each node of the cluster."""

    def __init__(
        self, root: Path, count: int | None = None, idle_seconds: float = IDLE_SECONDS
    ) -> None:
        self._root = root
        self._count = count or sum(node["Alive"] for node in ray.nodes())
        self._idle_seconds = idle_seconds
        self.actors = self._find_or_start()

    def best(self, version: Version, features: Tensor) -> list[list[Score]]:
        return gather(self._scatter("best", version, features.numpy()))

    def total_errors(self, version: Version, features: Tensor) -> dict[str, float]:
        shards = self._scatter("total_errors", version, features.numpy())
        return {task: error for shard in shards for task, error in shard.items()}

    def load(self, version: Version) -> None:
        self._scatter("load", version)

    def keep_alive(self) -> None:
        for actor in self.actors:
            actor.touch.remote()

    def _scatter(self, method: str, *arguments: Any) -> list[Any]:
        """Every actor's reply, or an error: nothing is decided from part of the gates."""

        def ask() -> list[Any]:
            calls = [getattr(actor, method).remote(*arguments) for actor in self.actors]
            return list(ray.get(calls, timeout=TIMEOUT_SECONDS))

        try:
            try:
                return ask()
            except ray.exceptions.RayActorError:  # released as idle, or lost for good
                self.actors = self._find_or_start()
                return ask()
        except ray.exceptions.RayError as error:
            raise_remote(
                error,
                "The gate actors did not answer",
                "Check that every node is up and has Expert Gate installed.",
            )

    def _find_or_start(self) -> list[Any]:
        store = hashlib.sha256(bytes(self._root)).hexdigest()[:16]
        return [
            ray.remote(GateActor)
            .options(
                name=f"gates-{store}-{index + 1}-of-{self._count}",
                namespace=NAMESPACE,
                lifetime="detached",
                get_if_exists=True,
                num_cpus=0,  # leaves every CPU free for training
                scheduling_strategy="SPREAD",
                max_restarts=-1,
                max_task_retries=2,
            )
            .remote(self._root, index, self._count, self._idle_seconds)
            for index in range(self._count)
        ]
