"""Where Ray really puts what we plan, on a node with 1, 2 or 4 declared GPUs."""

import itertools
import math
import os
from collections import Counter
from contextlib import ExitStack
from logging.handlers import BufferingHandler

import pytest
import ray
import requests
from ray._private.accelerators.apple_gpu import AppleGPUAcceleratorManager

from orchestrator import Ensemble, ExpertGateError
from orchestrator.gating.actors import GatePool
from orchestrator.progress import silent
from orchestrator.runtime import reservations
from orchestrator.runtime.cluster import connected
from orchestrator.runtime.launcher import private_ray
from orchestrator.runtime.nodes import ACCELERATOR_LABEL, alive_nodes, nodes_in_use
from orchestrator.runtime.ray_data import map_batches
from orchestrator.runtime.reservations import Demand, await_room, reserved
from orchestrator.runtime.workers import acquire_workers, plan_workers
from orchestrator.serving.settings import ServeSettings
from orchestrator.serving.sizing import plan_replicas
from tests.cluster.support import placements
from tests.support import encoded, eventually, shapes, stars, waves

pytestmark = [pytest.mark.ray, pytest.mark.multinode]

VISIBLE = "CUDA_VISIBLE_DEVICES"
REPLICAS, GPUS = (1, 2, 3, 4, 5), (None, 0.25, 0.5, 1)


@pytest.fixture(scope="class", params=[1, 2, 4])
def cards(request):
    with private_ray(cpus=0) as cluster:
        cluster.add_node(cpus=4, gpus=request.param)
        with connected(cluster.address):
            yield request.param


def gpus_of(class_name):
    return Counter({gpu: count for (_, gpu), count in placements(class_name).items()})


def idle():
    return ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"]


class TestEveryMix:
    def test_what_is_planned_fits_beside_the_gates_and_the_rest_is_refused(self, cards, blank):
        gate_actors = {1: 2, 2: 1, 4: 1}[cards]
        gates = GatePool(blank, gate_actors).actors.values()
        ray.get([actor.keep_alive.remote() for actor in gates])
        assert gpus_of("GateActor") == {0: gate_actors}
        for replicas, grow, gpus in itertools.product(REPLICAS, (0, 2), GPUS):
            most = replicas + grow
            settings = ServeSettings(store="any", replicas=replicas, max_replicas=most, gpus=gpus)
            if gpus and most > (room := round(cards / gpus)):
                with pytest.raises(
                    ExpertGateError, match=f"room for {room} replicas? .*not {most}"
                ):
                    plan_replicas(settings, nodes_in_use())
                continue
            group = ray.util.placement_group(
                [{"GPU": plan_replicas(settings, nodes_in_use()).gpus}] * most
            )
            assert group.wait(30), settings
            ray.util.remove_placement_group(group)
        for actor in gates:
            ray.kill(actor)
        eventually(idle)

    @pytest.mark.parametrize("replicas", [1, 3, 5])
    def test_replicas_spread_and_every_gpu_can_still_learn(self, cards, replicas):
        class Holder:
            def gpu(self):
                return int(ray.get_gpu_ids()[0])

        def start(name, number, share):
            kind = ray.remote(type(name, (Holder,), {})).options(num_cpus=0, num_gpus=share)
            actors.extend(started := [kind.remote() for _ in range(number)])
            return Counter(ray.get([actor.gpu.remote() for actor in started], timeout=120))

        actors, settings = [], ServeSettings(store="any", replicas=replicas)
        share = plan_replicas(settings, nodes_in_use()).gpus
        serving = start("ServeReplica:other", replicas, share)
        assert max(serving.values()) == math.ceil(replicas / cards)

        workers = plan_workers(cards, None, nodes_in_use())
        with workers.available(silent):
            learning = start("Worker", cards, workers.gpu_share)
        assert learning.total() == cards
        if replicas <= cards:
            assert set(learning.values()) == {1}
        for actor in actors:
            ray.kill(actor)
        eventually(idle)


@pytest.fixture(scope="class")
def two_gpus():
    with private_ray(cpus=0) as cluster:
        cluster.add_node(cpus=2, gpus=2)
        with connected(cluster.address):
            yield cluster.address


def named_actors(part):
    names = ray.util.list_named_actors(all_namespaces=True)
    return [ray.get_actor(**each) for each in names if part in each["name"]]


def visible_gpus(name):
    """What CUDA would show each actor so named. With no variable, it shows every GPU."""
    show = [
        actor.__ray_call__.remote(lambda _: os.environ.get(VISIBLE)) for actor in named_actors(name)
    ]
    return sorted(ray.get(show, timeout=120))


class TestTwoGpus:
    def test_a_server_on_both_learns_on_both_and_says_that_they_are_not_real(
        self, two_gpus, learned_copy, monkeypatch
    ):
        def watch(step):
            activities.append(step.activity)
            training.update(gpus_of("RayTrainWorker"))

        activities, training, warnings = [], set(), BufferingHandler(100)
        # Not caplog, whose handler pytest also gives to Ray's loggers, which we silence.
        monkeypatch.setattr(reservations.log, "handlers", [warnings])
        ensemble = Ensemble.open(learned_copy, address=two_gpus, progress=watch)
        with ensemble.serve(port=0, replicas=2) as url:
            assert visible_gpus("SERVE_REPLICA") == ["0", "1"]
            ensemble.learn({"stars": stars() + waves(["red"])}, workers=2, depth=1)
            reply = requests.post(f"{url}/predict", encoded(shapes(1)[0][0]), timeout=60)
        assert (training, reply.json()["label"]) == ({0, 1}, "triangle")
        assert [record.getMessage()[:39] for record in warnings.buffer] == [
            "A GPU that Ray declares cannot be used "
        ] * 2
        assert "stars: waiting for Ray Train to start 2 workers with 1 CPU each" in activities

    def test_a_server_that_is_told_to_use_no_gpu_sees_none(self, two_gpus, learned):
        for actor in named_actors("gates-"):
            ray.kill(actor)
        with Ensemble.open(learned, address=two_gpus).serve(port=0, gpus=0, max_replicas=1):
            assert set(visible_gpus("SERVE_REPLICA") + visible_gpus("gates-")) == {""}
            assert idle()

    def test_workers_that_are_told_to_use_no_gpu_see_none(self, two_gpus):
        workers = acquire_workers(1, False, silent)
        look = map_batches(workers, silent, int, lambda *_: os.environ.get(VISIBLE), [[]])
        assert list(look) == [""]

    def test_a_wait_for_another_job_says_so(self, two_gpus):
        def end_the_other_job(step):
            steps.append(step.activity)
            other.close()

        steps = []
        with ExitStack() as other:
            other.enter_context(reserved(Demand(2, 1, 0.6), "another job", silent))
            await_room(Demand(1, 1, 0.6), "1 worker", end_the_other_job)
        assert steps[0].startswith("waiting for 1 worker, until other jobs end (free now: 0 CPUs")

    def test_what_no_longer_fits_is_not_awaited(self, two_gpus):
        with pytest.raises(ExpertGateError, match=r"no longer room for 3 workers\. .* 2 GPUs"):
            await_room(Demand(3, 0, 0.6), "3 workers", silent)


def test_the_gpu_that_ray_declares_on_apple_silicon_is_not_counted():
    chip = AppleGPUAcceleratorManager._parse_apple_chip("Apple M2 Pro")
    with private_ray(cpus=0) as cluster:
        cluster.add_node(cpus=2, gpus=1, labels={ACCELERATOR_LABEL: chip})
        with connected(cluster.address):
            assert str(acquire_workers(2, None, silent)) == "2 workers with 1 CPU each"
            cluster.add_node(cpus=2, gpus=1, labels={ACCELERATOR_LABEL: "L4"})
            eventually(lambda: sum(node.gpus for node in alive_nodes()) == 1)
