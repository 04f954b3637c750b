"""The route /healthz, which needs no key, and tells each caller only what it may know."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from orchestrator.serving.http.auth import Caller
from orchestrator.serving.service import Service

NAMED_FAULTS = 5


class Health(BaseModel):
    """A replica's health. If the store has keys, a caller with none gets only the status 'ok'."""

    status: Literal["ok", "degraded"] = Field(
        description="Degraded if a file of a served version is damaged. What needs it fails."
    )
    version: int | None = Field(None, description="The version being served in the namespace.")
    stale: bool | None = Field(None, description="Whether a newer version failed to load.")
    pinned: int | None = Field(None, description="The version at which `pin` holds the servers.")
    inbox: bool | None = Field(None, description="True if the server keeps inputs for review.")
    problem: str | None = Field(None, description="What is wrong. Only the operator sees this.")


def router(service: Service) -> APIRouter:
    """Make the route."""
    routes, access, watcher = APIRouter(), service.access, service.watcher

    @routes.get("/healthz", response_model_exclude_none=True)
    async def healthz(request: Request) -> Health:
        """The version being served, and whether it or a later one is damaged."""
        is_refused = access.is_refused(request)
        if is_refused and access.keys.is_required:
            return Health(status="ok")
        caller = Caller(access.namespace) if is_refused else service.authenticate(request).caller
        snapshot = watcher.predictor(caller.namespace).snapshot
        problems, faults = watcher.problems, watcher.damage.faults
        causes = [*problems.values(), *faults.values()][:NAMED_FAULTS]
        if caller.key_id:
            is_stale, is_damaged = caller.namespace in problems, watcher.damage.affects(snapshot)
        else:
            is_stale, is_damaged = bool(problems), bool(faults)
        return Health(
            status="degraded" if is_damaged else "ok",
            version=snapshot.version.number,
            stale=is_stale,
            pinned=watcher.store.log.timeline(caller.namespace).pinned,
            inbox=True if service.inbox else None,
            problem=None if is_refused or caller.key_id else " ".join(causes) or None,
        )

    return routes
