"""The kinds of gate."""

from orchestrator.gating.gaussian import GaussianGates
from orchestrator.gating.linear import LinearGates
from orchestrator.gating.sigmoid import SigmoidGates
from orchestrator.gating.stack import GateStack

KINDS: dict[str, type[GateStack]] = {
    "linear": LinearGates,
    "sigmoid": SigmoidGates,
    "gaussian": GaussianGates,
}
