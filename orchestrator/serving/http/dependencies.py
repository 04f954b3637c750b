"""The FastAPI dependency that every route but the health checks has."""

from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from orchestrator.serving.service import Call, Service

_bearer = HTTPBearer(auto_error=False, description="Needed if the server or its store has a key.")


async def authenticate(request: Request, _: Annotated[Any, Depends(_bearer)]) -> Call:
    """Identify the caller, or refuse the request."""
    service: Service = request.app.state.service
    return service.authenticate(request)


Authenticated = Annotated[Call, Depends(authenticate)]
