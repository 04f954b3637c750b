"""What every wire format has in common: from a request's inputs to their records."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fastapi import HTTPException, Request
from pydantic import Field

from orchestrator.gating.routing import Candidates, candidates
from orchestrator.prediction import Predictor
from orchestrator.serving.engine import Engine
from orchestrator.serving.limits import Capacity, check_inputs, metered
from orchestrator.serving.live import Live
from orchestrator.serving.metrics import Tally
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import Names, Settings


class Options(Settings):
    task: Names = Field((), description="Route among these tasks only. It may be repeated.")
    reject: bool = Field(True, description="Call an input unknown if no gate recognises it.")


class Order(NamedTuple):
    inputs: Sequence[tuple[str, bytes]]
    """Each with its name."""
    options: Options


@dataclass(frozen=True)
class Service:
    live: Live
    engine: Engine
    tally: Tally
    timeout: float
    capacity: Capacity = field(default_factory=Capacity)

    async def answer(
        self,
        request: Request,
        read: Callable[[Request], Awaitable[Order]],
        predictor: Predictor | None = None,
    ) -> list[Json]:
        """A record for each input that `read` finds in the request, all from one version."""
        predictor = predictor or self.live.predictor
        try:
            with self.capacity.share() as claim:
                claim("requests", 1)
                async with asyncio.timeout(self.timeout):
                    inputs, options = await read(metered(request, claim))
                    check_inputs(len(inputs))
                    claim("inputs", len(inputs))
                    among, reject = _candidates(predictor, options.task), options.reject
                    outcomes = await asyncio.gather(
                        *(self._record(predictor, content, among, reject) for _, content in inputs)
                    )
        except TimeoutError:
            raise HTTPException(
                504, f"The request took more than {self.timeout:g} s. Send less, or try again."
            ) from None
        if isinstance(outcomes[0], Exception) and all(isinstance(o, Exception) for o in outcomes):
            raise outcomes[0]
        records = [{"error": str(own)} if isinstance(own, Exception) else own for own in outcomes]
        version = predictor.snapshot.version.number
        return [
            {"input": name, **record, "version": version}
            for (name, _), record in zip(inputs, records, strict=True)
        ]

    async def _record(
        self, predictor: Predictor, content: bytes, among: Candidates, reject: bool
    ) -> Json | ExpertGateError:
        """Gives an error if the server is at fault, and a record with one if the input is."""
        try:
            prepared = await self.engine.prepare(content)
        except ExpertGateError as error:
            self.tally.note("inputs", outcome="unreadable")
            return {"error": str(error)}
        decision = None
        if predictor.snapshot.tasks:
            try:
                decision = await self.engine.decide(predictor, prepared, among)
            except ExpertGateError as error:
                self.live.damage.report(error)
                return error
        # The gates' verdict counts, whether or not the caller wants to hear it.
        self.tally.note("inputs", outcome="known" if decision and decision.known else "unknown")
        if (record := predictor.record(decision, reject)).get("known"):
            self.tally.note("routes", task=record["task"])
        return record


def _candidates(predictor: Predictor, named: Sequence[str]) -> Candidates:
    for task in named:
        if task not in predictor.snapshot.tasks:
            raise HTTPException(
                404, f"The ensemble has no task named {task!r}. GET /tasks lists those that it has."
            )
    try:
        return candidates(named)
    except ExpertGateError as error:
        raise HTTPException(400, str(error)) from None
