"""A lone replica listens for itself: Serve's proxy would add a third to each request's cost."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.types import ASGIApp

from orchestrator.runtime.addresses import family

Address = tuple[str, int]

GRACE_SECONDS = 5
"""For the requests in hand when the server stops."""


@asynccontextmanager
async def listening(app: ASGIApp, address: Address) -> AsyncIterator[None]:
    """The port is shared with the command that claimed it, and with a replica on its way out."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=90,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    with socket.create_server(address, family=family(address[0]), reuse_port=True) as door:
        serving = asyncio.create_task(server.serve([door]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving
