"""Reads a state's factors, predicts what actions do, and recovers the actions behind a change."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.base import Encoding, Json, SavedExpert
from workloads.errors import ExpertGateError, about
from workloads.factors.autoencoder import Autoencoder
from workloads.factors.queries import MAX_ACTIONS, Query
from workloads.factors.states import describe
from workloads.pictures import as_text, png, strip, to_bytes

SAME = 0.25
"""Two changes are one if they differ by less than this share of an action's effect."""
STOPS = 7
REACH = 1.5
"""Of a traversal, in standard deviations to either side of the mean."""
TILE = 66


class Controls:
    def __init__(self, saved: SavedExpert) -> None:
        self._model = Autoencoder.load(saved.weights)
        self._directions, self._effects = saved.weights["directions"], saved.weights["effects"]
        self._actions: list[str] = saved.details["actions"]
        self._basis = self._independent_actions()

    @torch.inference_mode()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        answers = []
        for row in rows.tolist():
            try:
                answers.append(self._answer(encoding.state[row]))
            except ExpertGateError as error:
                answers.append({"error": str(error)})
        return answers

    @torch.inference_mode()
    def traversals(self) -> bytes:
        """A row for each factor, from low to high, with the others at their means."""
        stops = torch.linspace(-REACH, REACH, STOPS)[:, None]
        rows = [self._model.decode(stops * way) for way in self._directions.pinverse().T]
        if self._model.mean.dim() == 1:
            shades = ((row - self._model.mean) / self._model.scale / 4 + 0.5 for row in rows)
            rows = [row[:, None, :, None].expand(-1, 1, -1, 3) for row in shades]
        return strip([list(to_bytes(row)) for row in rows], (TILE, TILE))

    def _answer(self, query: Query) -> Json:
        code = self._encode(query.state)
        answer: Json = {"factors": self._factors(code)}
        said = [f"The factors are {_listed(answer['factors'])}."]
        if query.actions:
            after = code + self._effects[list(map(self._number, query.actions))].sum(0)
            answer["factors_after"], [state] = self._factors(after), self._model.decode(after[None])
            said.append(f"The actions will make them {_listed(answer['factors_after'])}.")
            if state.dim() == 1:
                answer["state_after"] = state.tolist()
            else:
                answer["pictures"] = {"after": as_text(png(to_bytes(state)))}
        if query.next_state is not None:
            with about("next_state"):
                answer["actions"] = found = self._recover(self._encode(query.next_state) - code)
            taken = ", ".join(f"{name} x{count}" for name, count in (found or {}).items())
            way = "cannot be reached" if found is None else f"is reached by {taken or 'no action'}"
            said.append(f"The next state {way}.")
        return answer | {"statement": " ".join(said)}

    def _encode(self, state: Tensor) -> Tensor:
        if state.shape != (shape := self._model.mean.shape):
            raise ExpertGateError(f"Its state is {describe(shape)}, not {describe(state.shape)}.")
        return self._model.encode(state[None])[0]

    def _factors(self, code: Tensor) -> list[float]:
        return [round(value, 4) for value in (self._directions @ code).tolist()]

    def _number(self, action: str) -> int:
        if action not in self._actions:
            raise ExpertGateError(
                f"It has no action {action[:40]!r}. Choose from {', '.join(self._actions)}."
            )
        return self._actions.index(action)

    def _recover(self, change: Tensor) -> dict[str, int] | None:
        """Net counts. Their order, and pairs that cancel, leave no trace."""
        if (single := action_with(self._effects, change)) is not None:
            return {self._actions[single]: 1}
        counts = (change @ self._effects[self._basis].pinverse()).round().long().tolist()
        if max(map(abs, counts), default=0) > MAX_ACTIONS:
            return None
        found = {}
        for action, count in zip(self._basis, counts, strict=True):
            opposite = action_with(self._effects, -self._effects[action])
            if count < 0 and opposite is not None:
                found[self._actions[opposite]] = -count
            elif count:
                found[self._actions[action]] = count
        return found

    def _independent_actions(self) -> list[int]:
        """Those that change one factor come first."""
        units = F.normalize(self._effects, dim=1)
        purity = (units @ self._directions.T).abs().amax(1)
        basis: list[int] = []
        for action in purity.argsort(descending=True).tolist():
            spanned = units[action] @ units[basis].pinverse() @ units[basis]
            if (units[action] - spanned).norm() > SAME:
                basis.append(action_with(self._effects, self._effects[action]) or 0)
        return basis


def action_with(effects: Tensor, change: Tensor) -> int | None:
    """The first action that has about this effect, so that duplicates go by one name."""
    alike = (effects - change).norm(dim=1) < SAME * effects.norm(dim=1)
    return int(alike.nonzero()[0]) if alike.any() else None


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:.2f}" for value in values)
