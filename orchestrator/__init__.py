"""Expert Gate: lifelong learning on Ray."""

from typing import TYPE_CHECKING

from orchestrator.evaluation.flat import flat_metrics
from workloads.errors import ExpertGateError

if TYPE_CHECKING:
    from orchestrator.ensemble import Ensemble
else:

    def __getattr__(name):
        """Imports `Ensemble` on first use, so that the command can answer Ctrl-C at once."""
        if name != "Ensemble":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from orchestrator.ensemble import Ensemble

        return Ensemble


__all__ = ["Ensemble", "ExpertGateError", "flat_metrics"]
