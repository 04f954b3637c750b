"""What can be told of a network address without Ray."""

import ipaddress
import socket
from urllib.parse import urlsplit

from workloads.errors import ExpertGateError, first_line


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def reachable_host(address: str) -> str:
    """Ray retries a dead address for minutes, so knock first."""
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
    return ExpertGateError(
        f"Cannot join the Ray cluster at {address} ({cause}). Give the head's HOST:PORT with "
        "--address, or leave out --address and RAY_ADDRESS to use a private local Ray."
    )


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
