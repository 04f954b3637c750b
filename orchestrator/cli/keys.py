"""The commands that manage API keys."""

from typing import Annotated

from typer import Argument

from orchestrator.cli import display, terminal
from orchestrator.cli.options import DEFAULT_STORE, AsJson, Namespace, OnlyNamespace, StorePath
from orchestrator.ensemble import Ensemble


def add(
    store: StorePath = DEFAULT_STORE, namespace: Namespace = None, as_json: AsJson = False
) -> None:
    """Make a key that reaches one namespace, and show it once."""
    (terminal.json if as_json else display.key_added)(Ensemble.open(store).keys.add(namespace))


def list_keys(
    store: StorePath = DEFAULT_STORE, namespace: OnlyNamespace = None, as_json: AsJson = False
) -> None:
    """List the keys' ids and namespaces."""
    ensemble = Ensemble.open(store, namespace=namespace)
    (terminal.json if as_json else display.keys)(ensemble.keys.list())


def revoke(
    key_id: Annotated[str, Argument(metavar="ID", help="An id that `keys list` gives.")],
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Stop a key for good, on every server, within seconds."""
    (terminal.json if as_json else display.key_revoked)(Ensemble.open(store).keys.revoke(key_id))
