"""The server's options."""

from pydantic import Field

from workloads.settings import Settings

CACHE_MB = 2048
TIMEOUT = 60.0


class ServeSettings(Settings):
    """What a user may ask of a server, by command or in a Serve config file."""

    store: str
    at: int | None = Field(None, ge=0)
    """The version to stay at; by default, the server follows the latest."""
    gate_actors: int | None = Field(None, ge=1)
    replicas: int = Field(1, ge=1)
    """The fewest replicas."""
    max_replicas: int | None = Field(None, ge=1)
    """The most, under load; by default, one for each GPU or, with none, each node."""
    gpus: float | None = Field(None, ge=0, le=1)
    """Each replica's share of a GPU; by default a quarter, if the cluster has any."""
    cache_mb: int = Field(CACHE_MB, ge=1)
    """Each replica's memory for experts, in MiB."""
    timeout: float = Field(TIMEOUT, gt=0)
    """Seconds for a request, its upload included."""
