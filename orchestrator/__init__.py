"""Expert Gate: lifelong learning on Ray."""

from orchestrator.ensemble import Ensemble
from workloads.errors import ExpertGateError

__all__ = ["Ensemble", "ExpertGateError"]
