"""The result for one input, and the forms in which users see it."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from orchestrator.gating.routes import Route, Selection
from orchestrator.schemas import RankedAnswer
from workloads.base import Encoding, Json


class Prediction(NamedTuple):
    """The result for one input."""

    selection: Selection
    answers: Mapping[str, Json]
    """By task, as its expert gave it: the selected task's, and any others that were needed."""
    route: Route
    encoding: Encoding
    """The input's whole batch, so that evaluation can ask another expert without a second pass."""
    row: int

    @property
    def features(self) -> Tensor:
        """The input's [width] gate features."""
        return self.encoding.features[self.row]

    @property
    def known(self) -> bool:
        """By the gate's own threshold."""
        return self.route.known

    @property
    def novelty(self) -> float | None:
        """The share of the nearest task's own inputs that are more familiar."""
        return self.route.novelty

    @property
    def answer(self) -> Json:
        """The selected expert's answer."""
        return self.answers[self.selection.task]

    def is_known(self, reject_rate: float | None) -> bool:
        """Whether the input is known, if this share of familiar ones may be called unknown."""
        if reject_rate is None or self.novelty is None:
            return self.known
        return self.novelty <= 1 - reject_rate

    def task_and_answer(self) -> Json:
        """Return the answer as users see it: with its task, and the joint `confidence`."""
        shown = {"task": self.selection.task, **self.answer}
        shown.pop("ranking", None)
        if (given_task := shown.get("confidence")) is None:
            return shown
        joint = round(self.selection.task_confidence * given_task, 4)
        return shown | {"confidence": joint, "label_confidence": given_task}

    def top(self, count: int) -> list[RankedAnswer]:
        """List the answer, then the likeliest others. The answer is the likeliest task's best."""
        winner, probabilities, task_confidence = self.selection
        others = sum(probabilities.values()) - probabilities[winner]
        scale = (1 - task_confidence) / others if others > 0 else 0
        shares = {task: p * scale for task, p in probabilities.items()} | {winner: task_confidence}
        ranked: list[RankedAnswer] = [
            {"task": task, "label": label, "confidence": round(shares[task] * round(p, 4), 4)}
            for task in sorted(
                shares.keys() & self.answers, key=lambda task: (task != winner, task)
            )
            for label, p in self.answers[task].get("ranking", ())
        ]
        return [*ranked[:1], *sorted(ranked[1:], key=lambda each: -each["confidence"])][:count]
