"""The Ray Serve application."""

import logging
from functools import lru_cache
from typing import Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig, DeploymentActorConfig

from orchestrator.data.shared_storage import check_shared
from orchestrator.discovery.inbox import prepare_inbox
from orchestrator.progress import Progress
from orchestrator.runtime.nodes import DEPLOYMENT, HEAD_RESOURCE
from orchestrator.runtime.relay import Relay
from orchestrator.serving.http.auth import OperatorKeys, api_key
from orchestrator.serving.http.limits import AT_ONCE, RETRY_SECONDS
from orchestrator.serving.http.listener import Address
from orchestrator.serving.metrics import MetricsActor
from orchestrator.serving.replica import METRICS_ACTOR, Replica
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.sizing import ReplicaPlan, acquire_replicas
from orchestrator.store.store import Store
from workloads.batching import BATCH_SIZE

SCALE_UP_SECONDS = 5


def build(settings: ServeSettings) -> serve.Application:
    """Build the application for a Serve config file. The API key comes from the environment."""
    prepare(settings)
    plan = acquire_replicas(settings, _log_progress())
    return application(settings, plan, OperatorKeys(api_key()))


def prepare(settings: ServeSettings) -> Store:
    """Open the store, check the settings against it, and make the inbox if there is to be one."""
    (store := Store(settings.store, settings.namespace)).snapshot(settings.at)
    if settings.inbox:
        prepare_inbox(settings.inbox, store)
    return store


def application(
    settings: ServeSettings,
    plan: ReplicaPlan,
    keys: OperatorKeys,
    address: Address | None = None,
    relay: Relay | None = None,
) -> serve.Application:
    """Build the application. Given an address, its one replica listens there itself."""
    check_shared(Store(settings.store))
    metrics: Any = ray.remote(MetricsActor)
    on_head = {
        "num_cpus": 0,
        "resources": {HEAD_RESOURCE: 0.001},
    }  # any other node would be kept up
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=DEPLOYMENT,
        # Replicas reserve no CPU, so that a small machine can learn while it serves.
        ray_actor_options={"num_cpus": 0, "num_gpus": plan.gpus},
        autoscaling_config={
            "min_replicas": settings.replicas,
            "max_replicas": plan.max_replicas,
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
            DeploymentActorConfig(name=METRICS_ACTOR, actor_class=metrics, actor_options=on_head)
        ],
        logging_config={"enable_access_log": False},
    )
    bound: serve.Application = deployment.bind(settings, keys, plan, address, relay)
    return bound


def _log_progress() -> Progress:
    """Put each new activity in Serve's log, since a config file has no terminal."""
    say = lru_cache(1)(logging.getLogger("ray.serve").warning)
    return lambda step: say(step.activity)
