"""Lets the only replica listen on the port itself. Serve's proxy would add a third to a request's
cost.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.types import ASGIApp

from orchestrator.runtime.addresses import family

Address = tuple[str, int]

GRACE_SECONDS = 5
"""How long requests in flight may take to finish when the server stops."""


@asynccontextmanager
async def listening(app: ASGIApp, address: Address) -> AsyncIterator[None]:
    """Serve an application for a block, on a port that is shared by SO_REUSEPORT.

    The others that hold it are the command that claimed it, and any replica that is being replaced.
    """
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=90,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    with socket.create_server(address, family=family(address[0]), reuse_port=True) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving
