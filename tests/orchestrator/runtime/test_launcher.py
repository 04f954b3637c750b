"""The command with no address, watched from outside."""

import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import ray
import requests

from orchestrator import Ensemble
from orchestrator.runtime.cluster import connected
from tests.support import (
    EXPERTGATE,
    contents,
    encoded,
    eventually,
    glyphs,
    run,
    shapes,
    stripes,
    write_folders,
)

pytestmark = [pytest.mark.ray, pytest.mark.system]


@contextmanager
def started(*arguments, **environment):
    """Gives the process, and a function that lists all that it started, orphans included."""
    mark = f"{os.getpid()} {time.time()}"

    def family():
        # Workers overwrite the start of their environment with their title, but not its end.
        marked = [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get("STARTED_BY_TEST") == mark
        ]
        with suppress(psutil.NoSuchProcess):
            seen.update(marked, psutil.Process(command.pid).children(recursive=True))
        return [process for process in seen if alive(process)]

    seen = set()
    with subprocess.Popen(
        [EXPERTGATE, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment | {"STARTED_BY_TEST": mark},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        try:
            yield command, family
        finally:
            command.kill()


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(text, stream):
    assert any(text in line for line in stream), f"the command ended before {text!r}"


def hosts(processes):
    """Every address that these processes listen on or are connected to."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for link in process.net_connections("inet"):
                host = ipaddress.ip_address((link.raddr or link.laddr).ip)
                yield getattr(host, "ipv4_mapped", None) or host


def test_serving_stays_on_loopback_calls_no_one_and_ends_when_told(learned):
    # Ray's probes and reports go through `requests`, so this proxy would receive any.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        trap = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
        with started("serve", "--port", 0, "--store", learned, "--json", **trap) as (serve, family):
            url = json.loads(serve.stdout.readline())["url"]
            reply = requests.post(f"{url}/predict", encoded(shapes(1)[0][0]), timeout=60)
            assert reply.json()["label"] == "triangle"
            assert {host.is_loopback for host in hosts(family())} == {True}

            serve.terminate()
            output, errors = serve.communicate(timeout=120)
            assert (serve.returncode, output, family()) == (0, "", [])
            assert set(errors.splitlines()) <= {
                "starting Ray",
                "starting Ray Serve",
                "Serving version 3.",
            }
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_ctrl_c_in_training_leaves_no_process_no_data_and_the_same_store(blank, tmp_path):
    folder, before = write_folders(tmp_path / "digits", glyphs("0123", 200)), contents(blank)
    cache = tmp_path / "cache"
    command = ["learn", folder, "--depth", 9, "--store", blank]
    with started(*command, EXPERTGATE_CACHE=str(cache)) as (learn, family):
        wait_for("fine-tuning", learn.stderr)
        assert any("RayTrainWorker" in " ".join(process.cmdline()) for process in family())
        assert {host.is_loopback for host in hosts(family())} == {True}

        os.killpg(learn.pid, signal.SIGINT)
        output, errors = learn.communicate(timeout=120)
        assert (learn.returncode, output, family()) == (130, "", []), errors
    assert all(line.startswith("digits: ") for line in errors.splitlines())
    assert {p: c for p, c in contents(blank).items() if p.parent.name != "checkpoints"} == before
    assert not list(cache.iterdir())


def test_ray_ends_even_when_the_command_is_killed(learned):
    with started("serve", "--port", 0, "--store", learned) as (serve, family):
        wait_for("starting Ray Serve", serve.stderr)
        [raylet] = (process for process in family() if process.name() == "raylet")
        folder = Path(re.search("/tmp/expertgate-[^/ ]+", " ".join(raylet.cmdline()))[0])
        assert folder.is_dir()
        serve.kill()
        deadline = time.monotonic() + 120
        while family():
            assert time.monotonic() < deadline, f"still running: {family()}"
            time.sleep(0.2)
    assert not folder.exists()


def test_one_job_trains_every_task_of_a_command_and_a_head_needs_none(blank, tmp_path):
    def learn(depth, **tasks):
        folders = [write_folders(tmp_path / name, pairs) for name, pairs in tasks.items()]
        seen = set()
        with started("learn", *folders, "--depth", depth, "--store", blank) as (command, family):
            while command.poll() is None:
                for process in family():
                    with suppress(psutil.NoSuchProcess):
                        seen.add((process.pid, " ".join(process.cmdline())[:19]))
                time.sleep(0.5)
            assert command.returncode == 0, command.stderr.read()
        return [title for _, title in seen if title.startswith("ray::")]

    assert learn(0, letters=glyphs("KW", 6)) == []
    assert learn(1, shapes=shapes(6), stripes=stripes(4)).count("ray::RayTrainWorker") == 1


def test_a_killed_learn_resumes_when_it_is_run_again(blank, cluster, tmp_path):
    folder = write_folders(tmp_path / "digits", glyphs("017", 40))
    command = ["learn", folder, "--depth", 4, "--store", blank, "--address", cluster]
    with started(*command) as (learn, _):
        eventually(lambda: list(blank.glob("checkpoints/*.pt")), pause=0.05)
        learn.kill()
    again = run(*command)
    assert again.returncode == 0, again.stderr
    assert "fine-tuning 4 blocks, resumed after epoch" in again.stderr
    assert not list(blank.glob("checkpoints/*"))


def test_a_cancelled_search_frees_its_resources(blank, cluster, tmp_path):
    def free():
        return ray.available_resources().get("CPU", 0)

    folder = write_folders(tmp_path / "digits", glyphs("017", 40))
    command = ["learn", folder, "--tune", 8, "--store", blank, "--address", cluster]
    with connected(cluster), started(*command) as (learn, _):
        wait_for("searching", learn.stderr)
        eventually(lambda: free() == 0)
        os.killpg(learn.pid, signal.SIGINT)
        assert learn.wait(120) == 130
        eventually(lambda: free() == ray.cluster_resources()["CPU"])


def test_a_job_that_waits_for_its_next_task_makes_way_for_other_work(blank):
    ensemble = Ensemble.open(blank)
    for _ in ensemble.iter_learn({"shapes": shapes(6)}, depth=1):
        [record] = ensemble.predict(shapes(1)[0][0], workers=1, reject=False)
    assert record["label"] == "triangle"
