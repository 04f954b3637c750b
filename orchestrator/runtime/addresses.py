"""Checks network addresses, without importing Ray."""

import ipaddress
import socket
from urllib.parse import urlsplit

from workloads.errors import ExpertGateError, first_line
from workloads.spelling import option


def is_loopback(host: str) -> bool:
    """Whether a host is this machine, by its loopback address or name."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def reachable_host(address: str) -> str:
    """Return the host of HOST:PORT after a test connection. Ray retries a dead one for minutes."""
    if "://" in address:
        raise unreachable(address, "that is the address of a dashboard or a client server")
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("the address is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise unreachable(address, first_line(error)) from None
    return parts.hostname


def unreachable(address: str, cause: str) -> ExpertGateError:
    """Make the error for a cluster that cannot be joined."""
    return ExpertGateError(
        f"Cannot join the Ray cluster at {address} ({cause}). Give the head's HOST:PORT with "
        f"{option('address')}, or leave out that and RAY_ADDRESS to use a private local Ray.",
        "cluster_error",
    )


def family(host: str) -> socket.AddressFamily:
    """Return the socket family of a host: IPv6 or IPv4."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET
