"""Turns a request's uploads into records, whatever its wire format."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fastapi import HTTPException, Request

from orchestrator.inference.options import PredictOptions
from orchestrator.inference.pending import Query
from orchestrator.inference.predictor import Predictor, error_record, query_of
from orchestrator.progress import Recorder
from orchestrator.schemas import PredictionRecord
from orchestrator.serving.batcher import Batcher, Decoder
from orchestrator.serving.http.limits import Capacity, check_inputs, metered
from orchestrator.serving.watcher import VersionWatcher
from workloads.errors import ExpertGateError


class ParsedRequest(NamedTuple):
    """A request, once its wire format has been read."""

    uploads: Sequence[tuple[str, bytes]]
    """Each upload's name and content."""
    options: PredictOptions


@dataclass(frozen=True)
class Service:
    """What the HTTP routes of one replica call."""

    watcher: VersionWatcher
    decoder: Decoder
    batcher: Batcher
    recorder: Recorder
    timeout: float
    capacity: Capacity = field(default_factory=Capacity)

    async def answer(
        self,
        request: Request,
        parse: Callable[[Request], Awaitable[ParsedRequest]],
        predictor: Predictor,
    ) -> list[PredictionRecord]:
        """Return a record for each upload that `parse` finds, within the limits and the timeout.

        If no upload is answered and the server is at fault for any, that error is raised instead.
        """
        try:
            with self.capacity.reservation() as reserve:
                reserve("requests", 1)
                async with asyncio.timeout(self.timeout):
                    uploads, options = await parse(metered(request, reserve))
                    check_inputs(len(uploads))
                    reserve("inputs", len(uploads))
                    query = _checked(predictor, options)
                    results = await asyncio.gather(
                        *(self._record(predictor, body, query, options) for _, body in uploads)
                    )
        except TimeoutError:
            raise HTTPException(
                504, f"The request took more than {self.timeout:g} s. Send less, or try again."
            ) from None
        faults = [result for result in results if isinstance(result, Exception)]
        records = [error_record(each) if isinstance(each, Exception) else each for each in results]
        if faults and all("error" in record for record in records):
            raise faults[0]
        version = predictor.snapshot.version.number
        return [
            {"input": name, **record, "version": version}
            for (name, _), record in zip(uploads, records, strict=True)
        ]

    async def _record(
        self, predictor: Predictor, content: bytes, query: Query, options: PredictOptions
    ) -> PredictionRecord | ExpertGateError:
        """Return an error if the server is at fault, and a record with one if the upload is."""
        try:
            prepared = await self.decoder.decode(content)
        except ExpertGateError as error:
            self.recorder.record("inputs", outcome="unreadable")
            return error_record(error)
        prediction = None
        if predictor.snapshot.tasks:
            try:
                prediction = await self.batcher.predict(predictor, prepared, query)
            except ExpertGateError as error:
                self.watcher.damage.report(error)
                return error
        # The metric counts unknown inputs by the gates' own thresholds, whatever callers ask.
        known = prediction is not None and prediction.known
        self.recorder.record("inputs", outcome="known" if known else "unknown")
        if task := (record := predictor.to_record(prediction, options)).get("task"):
            self.recorder.record("routes", task=task)
        return record


def _checked(predictor: Predictor, options: PredictOptions) -> Query:
    options.check(predictor.snapshot)
    for task in options.task:
        if task not in predictor.snapshot.tasks:
            raise ExpertGateError(
                f"The ensemble has no task named {task!r}. GET /tasks lists those that it has.",
                "task_not_found",
            )
    return query_of(options)
