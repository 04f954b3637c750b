"""Every use of Ray's private parts, for things that Ray has no public setting for.

These were tested with the versions of Ray that pyproject.toml allows. Check each one before raising
that cap; tests/orchestrator/runtime/test_launcher.py watches the result from outside. Imports are
local, so that a process loads only the Ray libraries that it uses.
"""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import ray


@contextmanager
def _patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute for a block. If Ray has renamed it, this fails and nothing starts."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


# Starting a head


def without_usage_reporting(jobs: bool) -> AbstractContextManager[None]:
    """Keep `ray.init` from starting the dashboard module that reports usage.

    That module probes cloud metadata addresses and posts a report, even with the dashboard and
    usage statistics off. So the API server is not started or, for `jobs`, loads only other modules.
    """
    from ray._private import node, services

    if not jobs:
        return _patched(node.Node, "start_api_server", lambda *_, **__: None)
    start = services.start_ray_process

    def start_process(command: list[str], kind: str, *rest: Any, **options: Any) -> Any:
        if kind == "dashboard":
            command = [*command, "--modules-to-load=JobHead,NodeHead,ServeHead,StateHead"]
        # The agent that runs jobs has a fixed port, which another Ray here may have taken.
        command = [re.sub(r"--listen-port=\d+", "--listen-port=0", part) for part in command]
        return start(command, kind, *rest, **options)

    return _patched(services, "start_ray_process", start_process)


def with_autoscaler(config: dict[str, Any] | None, folder: str) -> AbstractContextManager[None]:
    """Have `ray.init` start an autoscaler on this config or, without one, none at all."""
    from ray._private import node, services

    if config is None:
        return _patched(node.Node, "start_monitor", lambda _: None)
    start: Any = services.start_monitor

    def start_monitor(address: str, *rest: Any, **options: Any) -> Any:
        provider = config["provider"] | {"gcs_address": address}
        (file := Path(folder, "autoscaler.json")).write_text(
            json.dumps(config | {"provider": provider})
        )
        return start(address, *rest, **options | {"autoscaling_config": str(file)})

    return _patched(services, "start_monitor", start_monitor)


def start_head(folder: str, dashboard: bool, cpus: int | None) -> str:
    """Start a head that keeps its files in `folder`, and return its address."""
    ray.init(
        "local",
        num_cpus=cpus,
        include_dashboard=dashboard,
        log_to_driver=False,
        _temp_dir=folder,
        dashboard_port=0,
    )
    address: str = ray.get_runtime_context().gcs_address
    # As `ray start` does. Without it, a job joins whichever Ray it finds on the machine.
    ray._private.utils.write_ray_address(address, folder)
    return address


def start_node(address: str, folder: str, resources: dict[str, Any]) -> int:
    """Add a node on this machine to a cluster, and return the process id of its raylet."""
    from ray._private import node, parameter

    options: dict[str, Any] = {
        "gcs_address": address,
        "temp_dir": folder,
        "object_store_memory": 256 << 20,
        "include_log_monitor": False,
        "dashboard_agent_listen_port": 0,
        # Each node unpacks a job's code afresh, and would delete it from under another.
        "runtime_env_dir_name": f"code-{uuid.uuid4().hex}",
    }
    added = node.Node(parameter.RayParams(**options, **resources), shutdown_at_exit=False)
    return int(added.all_processes["raylet"][0].process.pid)


# The driver


def on_loopback() -> AbstractContextManager[None]:
    """Keep Ray from rewriting a loopback address to the outward one, where no one listens.

    Its environment variable for this is read on import, which may have happened already.
    """
    return _patched(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_raylet_notices() -> AbstractContextManager[None]:
    """Keep the raylet's notices off standard output, where they go despite `log_to_driver`."""
    return _patched(ray._private.worker, "_worker_logs_enabled", False)


# The cluster's state


def dashboard_url() -> str:
    """Return the dashboard's HOST:PORT, or "" if there is none."""
    return ray._private.worker.get_dashboard_url() or ""


class AutoscalerReport(NamedTuple):
    """What the autoscaler said after its last round."""

    round: float
    """It differs for each round."""
    starting: int
    """How many nodes it has asked for, and does not have yet."""
    failure: str = ""
    """Why the provider did not give one."""


def autoscaler_report(since: float = 0) -> AutoscalerReport | None:
    """Return its report, with any failure since that time, or None if no autoscaler runs.

    It never reports its limits. Version 2 is what `ray up` and KubeRay run. Version 1 also runs on
    a cluster that was started by hand, where it only watches.
    """
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    client = internal_kv_get_gcs_client()
    if is_autoscaler_v2(fetch_from_server=True):
        state = GetClusterStatusReply.FromString(client.get_cluster_status()).autoscaling_state
        requested = sum(request.count for request in state.pending_instance_requests)
        failures = [
            each.reason or f"the provider gave no {each.ray_node_type_name} node"
            for each in state.failed_instance_requests
            if each.failed_ts >= int(since)
        ]
        return AutoscalerReport(
            state.last_seen_cluster_resource_state_version,
            requested + len(state.pending_instances),
            *failures[:1],
        )
    key = ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS.encode()
    status = json.loads(client.internal_kv_get(key, None) or "{}")
    report = status.get("autoscaler_report")
    if not report or all(kind.startswith("node_") for kind in report["active_nodes"]):
        return None
    failures = [
        kind["unavailable_node_information"]["description"]
        for kind in report["node_availability_summary"]["node_availabilities"].values()
        if not kind["is_available"] and kind["last_checked_timestamp"] >= since
    ]
    starting = len(report["pending_nodes"]) + sum(report["pending_launches"].values())
    return AutoscalerReport(status["time"], starting, *failures[:1])


class ServeReplica(NamedTuple):
    """A running replica of any Ray Serve deployment."""

    deployment: str
    node: str
    gpus: dict[int, float]
    """Its share of each of the node's GPUs, by index."""


def serve_replicas() -> list[ServeReplica]:
    """Return the cluster's replicas. Ray's public calls give only a node's total of GPUs."""
    from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]

    table = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    return [
        ServeReplica(
            actor.class_name.rpartition(":")[2],
            actor.address.node_id.hex(),
            {
                gpu.index: gpu.quantity
                for resource in actor.resource_mapping
                if resource.name == "GPU"
                for gpu in resource.resource_ids
            },
        )
        for actor in map(ActorTableData.FromString, table)
        if actor.class_name.startswith("ServeReplica:")
    ]


def free_gpus() -> dict[str, float]:
    """Return the unreserved GPUs of each node, by its id."""
    free = ray._private.state.available_resources_per_node()
    return {node: resources.get("GPU", 0) for node, resources in free.items()}


def local_cpus() -> int:
    """Return this node's CPUs, within any container limit."""
    return int(ray._private.utils.get_num_cpus())


# Ray Train and Ray Serve


class TrainRun:
    """A Ray Train run that does not block, forms no process group and needs no dashboard."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Start it, with the arguments of TorchTrainer.

        It uses that class's base, whose controller need not import torch.
        """
        from ray.train.v2._internal.constants import get_env_vars_to_propagate
        from ray.train.v2._internal.execution.controller import TrainController
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        class Trainer(DataParallelTrainer):
            def _create_default_callbacks(self) -> list[Any]:
                """The cleaner would take 12 s to find no dashboard, and no job has data sets."""
                unused = [
                    "DatasetsCallback",
                    *["PlacementGroupCleanerCallback"] * (not dashboard_url()),
                ]
                callbacks: list[Any] = super()._create_default_callbacks()
                return [each for each in callbacks if type(each).__name__ not in unused]

            def _initialize_and_run_controller(self, **settings: Any) -> Any:
                """Train's own waits for the end, and takes over Ctrl-C."""
                return SimpleNamespace(error=None, settings=settings)

        trainer: Any = Trainer(*arguments, **options)
        self._settings = trainer.fit().settings  # they own the objects that the workers will fetch
        controller: Any = ray.remote(TrainController)
        self._controller = controller.options(
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            runtime_env={"env_vars": get_env_vars_to_propagate()},
        ).remote(**self._settings)
        self.ended = self._controller.run.remote()
        """An object that is ready once the run is over."""

    def error(self) -> Exception:
        """Return the reason why the run is over."""
        try:
            ray.get(self.ended)
            error: Exception = ray.get(self._controller.get_result.remote()).error
        except ray.exceptions.RayError as lost:
            return lost
        return error

    def stop(self, seconds: float) -> None:
        """End the workers, and wait up to this long for their resources to be freed."""
        with suppress(ray.exceptions.RayError):  # the controller exits in this call
            ray.get(self._controller.abort.remote(), timeout=seconds)
        ray.kill(self._controller)


def could_not_start_workers(error: Exception) -> bool:
    """Whether Train failed because its workers' resources were not free in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)


def serve_http_host() -> str:
    """Return the host that Serve's proxy listens on, from inside a replica."""
    from ray import serve

    client: Any = serve.context._get_global_client()
    return str(client.http_config.host)


def bind_replica_port_to(host: str) -> None:
    """Keep this replica's internal gRPC port on one interface. Serve opens it on all of them."""
    from ray.serve._private import replica

    listen: Any = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: listen(server, f"{host}:0")
