"""The kinds of gate. To add one, subclass `GateKind` in a file here and list it in `KINDS`."""

from orchestrator.gating.kinds.base import GateKind
from orchestrator.gating.kinds.gaussian import GaussianGate
from orchestrator.gating.kinds.linear.gate import LinearGate
from orchestrator.gating.kinds.sigmoid import SigmoidGate
from workloads.errors import ExpertGateError
from workloads.settings import GateSettings

KINDS: dict[str, type[GateKind]] = {
    "linear": LinearGate,
    "sigmoid": SigmoidGate,
    "gaussian": GaussianGate,
}


def gate_kind(settings: GateSettings) -> GateKind:
    """Instantiate the kind of gate that a store's settings name."""
    if settings.kind not in KINDS:
        raise ExpertGateError(
            f"There is no kind of gate named {settings.kind!r}. Choose from {', '.join(KINDS)}.",
            "invalid_option",
        )
    return KINDS[settings.kind](settings)
