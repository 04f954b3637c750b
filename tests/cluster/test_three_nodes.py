"""A head, and two nodes that each declare a GPU. The last test kills one of them."""

import ipaddress
import os
import re
import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest
import ray
import requests
from ray.job_submission import JobSubmissionClient

from orchestrator import Ensemble, ExpertGateError
from orchestrator.data.scratch import cache_root
from orchestrator.data.shared_storage import check_shared
from orchestrator.gating.actors import GatePool
from orchestrator.runtime.cluster import connected
from orchestrator.runtime.launcher import private_ray
from orchestrator.store.bucket import Bucket
from orchestrator.store.store import Store
from tests.cluster.support import BIN, JOB_PATH, descendants, submit
from tests.support import eventually, glyphs, json_lines, learn_here, upload

pytestmark = [pytest.mark.ray, pytest.mark.multinode]


@pytest.fixture(scope="module")
def three(s3):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", JOB_PATH)
        with private_ray(jobs=True) as cluster:
            for _ in range(2):
                cluster.add_node(cpus=1, gpus=1)
            yield cluster


def listening_hosts():
    for process in descendants(""):
        with suppress(psutil.Error):
            for link in process.net_connections("tcp"):
                host = ipaddress.ip_address(link.laddr.ip)
                yield getattr(host, "ipv4_mapped", None) or host


def test_a_job_passes_on_its_exit_status_and_needs_the_token(three, prefix):
    failed = submit(three, "tasks", "--store", prefix)
    assert failed.returncode == 1
    assert "There is no store at s3://" in failed.stdout, failed.stderr
    stranger = os.environ | {"RAY_AUTH_TOKEN": "wrong"}
    assert "token" in submit(three, "tasks", "--store", prefix, env=stranger).stderr


def test_a_job_joins_its_own_cluster_though_another_runs_on_the_machine(three):
    def joined(cluster):
        jobs = JobSubmissionClient(f"http://{cluster.dashboard}")
        job = jobs.submit_job(entrypoint="printenv RAY_ADDRESS")
        eventually(lambda: jobs.get_job_status(job).is_terminal())
        # Ray's own line about the entrypoint may come before the output, or after it.
        return re.search(r"127\.0\.0\.1:\d+", jobs.get_job_logs(job))[0]

    with private_ray(jobs=True) as other:
        assert (joined(three), joined(other)) == (three.address, other.address)


def test_a_plain_ray_job_will_not_write_in_its_temporary_folder(three, data, tmp_path):
    (tmp_path / "note").write_text("so that there is something to upload")
    command = [BIN / "ray", "job", "submit", "--address", f"http://{three.dashboard}"]
    command += ["--working-dir", tmp_path, "--", "expertgate", "learn", data / "shapes"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert "ensemble would be written in the job's temporary folder" in result.stdout


def test_what_the_cluster_cannot_do_is_refused(three, blank, data):
    with connected(three.address):
        with pytest.raises(ExpertGateError, match="room for 2 GPU workers, not 3"):
            Ensemble.open(blank).learn(data / "shapes", workers=3)
        for actor in GatePool(blank).actors.values():
            ray.kill(actor)
        store = Store(blank)
        shutil.rmtree(blank)  # as another machine would find it
        with pytest.raises(ExpertGateError, match=r"node at 127\.0\.0\.1 cannot see the store"):
            check_shared(store)


def test_two_workers_outlive_a_killing_and_learn_and_predict_as_one_does(
    three, blank, tmp_path, prefix, monkeypatch
):
    def kill_once(step):
        activities.append(step.activity)
        if not killed and step.done and Bucket(prefix).walk("checkpoints"):
            assert {host.is_loopback for host in listening_hosts()} == {True}
            assert Bucket(prefix).walk().keys() > Bucket(prefix).walk("checkpoints").keys()
            killed.append(descendants("RayTrainWorker")[-1].kill())

    train, test = glyphs("B8S5", 30), glyphs("B8S5", 25, seed=1)
    alone = shutil.copytree(blank, tmp_path / "alone")
    one = learn_here(alone, "task", train, depth=3)

    monkeypatch.setenv("EXPERTGATE_CACHE", prefix)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    activities, killed = [], []
    with Ensemble.open(blank, address=three.address, progress=kill_once).connect() as ensemble:
        [two] = ensemble.learn({"task": train}, depth=3, workers=2)
        inputs = [[image for image, _ in test], b"junk"]
        records = ensemble.predict(*inputs, workers=2, reject=False)
        for actor in GatePool(blank).actors.values():
            ray.kill(actor)
    assert killed
    assert any("resumed after epoch" in activity for activity in activities)
    assert not Bucket(prefix).walk()

    assert two["losses"]["task"] == pytest.approx(one.losses["task"], abs=0.1)
    accuracy = Ensemble.open(blank).evaluate({"task": test})["accuracy"]
    assert accuracy == pytest.approx(
        Ensemble.open(alone).evaluate({"task": test})["accuracy"], abs=0.05
    )
    here = Ensemble.open(blank).predict(*inputs, reject=False)
    assert [(r["input"], r.get("label"), r.get("error")) for r in records] == [
        (r["input"], r.get("label"), r.get("error")) for r in here
    ]


def test_two_jobs_land_and_their_answers_outlive_a_node(three, learned, data, prefix, tmp_path):
    def answers():
        replies = [requests.post(f"{url}/predict", image, timeout=600).json() for image in images]
        return [(reply["task"], reply["label"]) for reply in replies]

    def holders():
        actors = ray._private.state.actors().values()
        alive = [a for a in actors if a["Name"].startswith("gates-") and a["State"] == "ALIVE"]
        return {actor["Address"]["NodeID"]: actor["Pid"] for actor in alive}

    store = upload(learned, f"{prefix}/store")
    Ensemble.open(store).rollback(1)
    for task in ("stripes", "digits"):
        upload(data / task / "train", f"{prefix}/{task}")
    options = ["--depth", 0, "--store", store]
    detached = submit(three, "learn", f"{prefix}/stripes", *options, flags=["--detach", "--json"])
    followed = submit(three, "learn", f"{prefix}/digits", *options)
    [job], jobs = json_lines(detached), JobSubmissionClient(f"http://{three.dashboard}")
    eventually(lambda: jobs.get_job_status(job["job"]).is_terminal())
    logs = followed.stdout + followed.stderr + jobs.get_job_logs(job["job"])
    assert (followed.returncode, jobs.get_job_status(job["job"])) == (0, "SUCCEEDED"), logs
    assert "digits: fitting the gate" in followed.stdout
    ensemble = Ensemble.open(store, address=three.address)
    assert {task["name"] for task in ensemble.tasks()} == {"shapes", "stripes", "digits"}
    assert {path.name for path in cache_root().iterdir() if path.is_dir()} <= {"checkpoints"}

    files = [min(data.glob(f"{task}/test/*/*")) for task in ("shapes", "stripes", "digits")]
    images = [file.read_bytes() for file in files]
    with ensemble.serve(port=0, max_replicas=1, timeout=600) as url:
        before = answers()
        assert before == [(file.parents[2].name, file.parent.name) for file in files]
        eventually(lambda: ray.available_resources()["GPU"] == pytest.approx(2 - 0.501 - 2 * 0.01))

        [replica] = descendants("ServeReplica")
        doomed = next(
            p
            for pid in holders().values()
            if (p := psutil.Process(pid).parent()) != replica.parent()
        )
        for process in [doomed, *doomed.children(recursive=True)]:
            process.kill()
        assert answers() == before
        assert len(holders()) == 1

        three.add_node(cpus=1, gpus=1)
        eventually(lambda: len(holders()) == 2)
        assert answers() == before
