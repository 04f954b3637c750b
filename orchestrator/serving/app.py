"""The Ray Serve application."""

from typing import Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig, DeploymentActorConfig

from orchestrator.runtime.nodes import attainable
from orchestrator.serving.direct import Address
from orchestrator.serving.guards import api_key
from orchestrator.serving.limits import AT_ONCE, RETRY_SECONDS
from orchestrator.serving.metrics import Board
from orchestrator.serving.replica import BOARD, Replica
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.sizing import size
from orchestrator.sharing import check_shared
from orchestrator.store.store import Store
from workloads.batching import BATCH_SIZE

SCALE_UP_SECONDS = 5


def build(settings: ServeSettings) -> serve.Application:
    """The builder that a Serve config file names. The key comes from the builder's environment."""
    return application(settings, None)


def application(settings: ServeSettings, direct: Address | None) -> serve.Application:
    (store := Store(settings.store)).snapshot(settings.at)
    check_shared(store)
    most, gpus, per_node = size(settings, attainable())
    board: Any = ray.remote(Board)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="ensemble",
        # Replicas reserve no CPU, so that a small machine can learn while it serves.
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        autoscaling_config={
            "min_replicas": settings.replicas,
            "max_replicas": most,
            "target_ongoing_requests": BATCH_SIZE // 2,
            "upscale_delay_s": SCALE_UP_SECONDS,
        },
        # A replica turns away what it cannot take, so that health checks still get through to it.
        # Serve's own queue fills only while no replica is up.
        max_ongoing_requests=4 * AT_ONCE["requests"],
        max_queued_requests=AT_ONCE["requests"],
        backpressure_config=BackpressureConfig(status_code=503, retry_after_s=RETRY_SECONDS),
        max_constructor_retry_count=2,
        deployment_actors=[
            DeploymentActorConfig(name=BOARD, actor_class=board, actor_options={"num_cpus": 0})
        ],
        logging_config={"enable_access_log": False},
    )
    bound: serve.Application = deployment.bind(settings, api_key(), per_node, direct)
    return bound
