"""Inference: encodes a state's factors, predicts the effects of actions, and infers actions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.base import Encoding, Json, SavedExpert
from workloads.errors import ExpertGateError, about
from workloads.factors.autoencoder import Autoencoder
from workloads.factors.queries import MAX_ACTIONS, Query
from workloads.factors.states import describe
from workloads.pictures import encode_png, image_grid, to_base64, to_uint8

TOLERANCE = 0.25
"""Two latent changes count as equal if they differ by less than this fraction of an effect."""
TRAVERSAL_STEPS = 7
TRAVERSAL_RANGE = 1.5
"""A latent traversal spans this many standard deviations on each side of the mean."""
TILE_SIZE = 66


class FactorsExpert:
    """One environment's model, loaded for inference.

    Beside the autoencoder, it has `directions` [factors, latents], which project a code onto the
    factors, and `effects` [actions, latents], the change that each action adds to the code.
    """

    def __init__(self, saved: SavedExpert) -> None:
        self._model = Autoencoder.load(saved.weights)
        self._directions, self._effects = saved.weights["directions"], saved.weights["effects"]
        self._actions: list[str] = saved.details["actions"]
        self._basis = self._independent_actions()

    @torch.inference_mode()
    def answer(self, encoding: Encoding, rows: Tensor) -> list[Json]:
        """Answer the query in each of these rows. A bad query gets an `error` of its own."""
        answers = []
        for row in rows.tolist():
            try:
                answers.append(self._answer(encoding.state[row]))
            except ExpertGateError as error:
                answers.append({"error": str(error)})
        return answers

    @torch.inference_mode()
    def traversals(self) -> bytes:
        """Draw latent traversals as a PNG: each row sweeps one factor, with the rest at zero."""
        values = torch.linspace(-TRAVERSAL_RANGE, TRAVERSAL_RANGE, TRAVERSAL_STEPS)[:, None]
        rows = [
            self._model.decode(values * direction) for direction in self._directions.pinverse().T
        ]
        if self._model.mean.dim() == 1:
            shades = ((row - self._model.mean) / self._model.scale / 4 + 0.5 for row in rows)
            rows = [row[:, None, :, None].expand(-1, 1, -1, 3) for row in shades]
        return image_grid([list(to_uint8(row)) for row in rows], (TILE_SIZE, TILE_SIZE))

    def _answer(self, query: Query) -> Json:
        code = self._encode(query.state)
        answer: Json = {"factors": self._factors(code)}
        sentences = [f"The factors are {_format_values(answer['factors'])}."]
        if query.actions:
            after = code + self._effects[list(map(self._action_index, query.actions))].sum(0)
            answer["factors_after"], [state] = self._factors(after), self._model.decode(after[None])
            sentences.append(
                f"The actions will make them {_format_values(answer['factors_after'])}."
            )
            if state.dim() == 1:
                answer["state_after"] = state.tolist()
            else:
                answer["pictures"] = {"after": to_base64(encode_png(to_uint8(state)))}
        if query.next_state is not None:
            with about("next_state"):
                answer["actions"] = inferred = self._infer_actions(
                    self._encode(query.next_state) - code
                )
            taken = ", ".join(f"{name} x{count}" for name, count in (inferred or {}).items())
            outcome = (
                "cannot be reached" if inferred is None else f"is reached by {taken or 'no action'}"
            )
            sentences.append(f"The next state {outcome}.")
        return answer | {"statement": " ".join(sentences)}

    def _encode(self, state: Tensor) -> Tensor:
        if state.shape != (shape := self._model.mean.shape):
            raise ExpertGateError(f"Its state is {describe(shape)}, not {describe(state.shape)}.")
        return self._model.encode(state[None])[0]

    def _factors(self, code: Tensor) -> list[float]:
        return [round(value, 4) for value in (self._directions @ code).tolist()]

    def _action_index(self, action: str) -> int:
        if action not in self._actions:
            raise ExpertGateError(
                f"It has no action {action[:40]!r}. Choose from {', '.join(self._actions)}."
            )
        return self._actions.index(action)

    def _infer_actions(self, change: Tensor) -> dict[str, int] | None:
        """Infer the net action counts behind a latent change, or None if they are too large.

        The order of the actions, and pairs that cancel, cannot be inferred.
        """
        if (single := matching_action(self._effects, change)) is not None:
            return {self._actions[single]: 1}
        counts = (change @ self._effects[self._basis].pinverse()).round().long().tolist()
        if max(map(abs, counts), default=0) > MAX_ACTIONS:
            return None
        inferred = {}
        for action, count in zip(self._basis, counts, strict=True):
            opposite = matching_action(self._effects, -self._effects[action])
            if count < 0 and opposite is not None:
                inferred[self._actions[opposite]] = -count
            elif count:
                inferred[self._actions[action]] = count
        return inferred

    def _independent_actions(self) -> list[int]:
        """Choose actions with linearly independent effects, preferring single-factor ones."""
        units = F.normalize(self._effects, dim=1)
        alignment = (units @ self._directions.T).abs().amax(1)
        basis: list[int] = []
        for action in alignment.argsort(descending=True).tolist():
            projection = units[action] @ units[basis].pinverse() @ units[basis]
            if (units[action] - projection).norm() > TOLERANCE:
                basis.append(matching_action(self._effects, self._effects[action]) or 0)
        return basis


def matching_action(effects: Tensor, change: Tensor) -> int | None:
    """Return the first action with about this effect, so that duplicate actions share one name."""
    matches = (effects - change).norm(dim=1) < TOLERANCE * effects.norm(dim=1)
    return int(matches.nonzero()[0]) if matches.any() else None


def _format_values(values: list[float]) -> str:
    return ", ".join(f"{value:.2f}" for value in values)
