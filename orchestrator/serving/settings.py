"""The server's options."""

from pydantic import Field

from orchestrator.store.records import DEFAULT_NAMESPACE, NAMESPACE_NAME
from workloads.settings import Settings

CACHE_MB = 2048
TIMEOUT = 60.0
INBOX_MB = 500
INBOX_DAYS = 30.0


class ServeSettings(Settings):
    """What a user may ask of a server, by command or in a Serve config file."""

    store: str
    namespace: str = Field(DEFAULT_NAMESPACE, pattern=f"^{NAMESPACE_NAME}$")
    """The namespace that answers the operator's requests, unless they name another."""
    at: int | None = Field(None, ge=0)
    """The version for that namespace to stay at; by default, it follows the latest."""
    gate_actors: int | None = Field(None, ge=1)
    replicas: int = Field(1, ge=1)
    """The fewest replicas."""
    max_replicas: int | None = Field(None, ge=1)
    """The most, under load; by default, one for each GPU or, with none, each node."""
    gpus: float | None = Field(None, ge=0, le=1)
    """Each replica's share of a GPU; by default, one that spreads the replicas over any GPUs."""
    cache_mb: int = Field(CACHE_MB, ge=1)
    """Each replica's memory for experts, in MiB."""
    timeout: float = Field(TIMEOUT, gt=0)
    """Seconds for a request, its upload included."""
    inbox: str | None = None
    """Where to keep unknown and doubtful inputs; by default, none is kept."""
    inbox_mb: int = Field(INBOX_MB, ge=1)
    """The inbox's size for each namespace, in MiB."""
    inbox_days: float = Field(INBOX_DAYS, gt=0, le=36500)
    """How long an input is kept."""
