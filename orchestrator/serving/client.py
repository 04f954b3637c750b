"""An HTTP client for a server that this process started."""

import time
from collections.abc import Iterator
from contextlib import suppress

import requests

from orchestrator.serving.http.auth import process_key
from workloads.base import Json

WATCH_SECONDS = 2


def session() -> requests.Session:
    """Make a session that has the operator's rights, and ignores any proxy."""
    client = requests.Session()
    client.trust_env = False  # a proxy could not reach our loopback, and must not see the key
    client.headers["Authorization"] = f"Bearer {process_key().get_secret_value()}"
    return client


def watch(url: str) -> Iterator[Json]:
    """Poll the server for ever, and yield its health each time that it changes."""
    last: Json = {"version": -1}
    with session() as client:
        while True:
            with suppress(requests.RequestException):  # a replica is restarting
                (reply := client.get(f"{url}/healthz", timeout=10)).raise_for_status()
                # One replica may be a moment behind another.
                if (health := reply.json()) != last and health["version"] >= last["version"]:
                    yield (last := health)
            time.sleep(WATCH_SECONDS)
