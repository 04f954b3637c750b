"""A real S3 server, on loopback."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

from orchestrator import ExpertGateError
from orchestrator.store.bucket import Bucket
from tests.support import eventually, program

BUCKET = "tests"
PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


@contextmanager
def seaweed(folder):
    """Gives the environment in which to reach it."""
    with ExitStack() as stack:
        doors = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
        ports = {name: door.getsockname()[1] for name, door in zip(PORTS, doors, strict=True)}
    environment = {
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": "tests",
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [program("weed"), "server", "-s3", f"-dir={folder}", "-master.telemetry=false"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=100"]
    command += [f"-{name}={port}" for name, port in ports.items()]

    def takes_a_file():
        """The first one makes the bucket."""
        with suppress(ExpertGateError), mock.patch.dict(os.environ, environment):
            return Bucket(f"s3://{BUCKET}").create("ready", b"yes")
        assert server.poll() is None, (folder / "log").read_text()
        return False

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log) as server,
    ):
        try:
            eventually(takes_a_file, 120)
            yield environment
        finally:
            server.kill()
