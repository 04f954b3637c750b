"""Turns a request's uploads into records, whatever its wire format."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fastapi import HTTPException, Request

from orchestrator.inference.options import PredictOptions
from orchestrator.inference.pending import Query
from orchestrator.inference.predictor import Predictor, error_record
from orchestrator.progress import Recorder
from orchestrator.schemas import PredictionRecord
from orchestrator.serving.batcher import Batcher, Decoder
from orchestrator.serving.fairness import FairPool
from orchestrator.serving.http.auth import Access, Caller
from orchestrator.serving.http.limits import Capacity, Reserve, check_inputs, metered
from orchestrator.serving.inbox_writer import Candidate, InboxWriter, reason_to_keep
from orchestrator.serving.watcher import VersionWatcher
from orchestrator.store.records import DEFAULT_NAMESPACE
from workloads.errors import ExpertGateError


class Upload(NamedTuple):
    """One input, as it was sent."""

    name: str
    content: bytes


class ParsedRequest(NamedTuple):
    """A request, once its wire format has been read."""

    uploads: Sequence[Upload]
    options: PredictOptions


class Call(NamedTuple):
    """A request that has been authenticated, with the version that answers it."""

    request: Request
    caller: Caller
    predictor: Predictor


@dataclass(frozen=True)
class Service:
    """What the HTTP routes of one replica call."""

    access: Access
    watcher: VersionWatcher
    decoder: Decoder
    batcher: Batcher
    recorder: Recorder
    timeout: float
    inbox: InboxWriter | None = None
    capacity: Capacity = field(default_factory=Capacity)
    drawing: FairPool = field(default_factory=lambda: FairPool(1, "drawing"))
    """Pictures take many passes, so they are drawn one at a time, beside the batches."""

    def namespaces(self) -> set[str]:
        """Return the names that a request may give."""
        return {
            self.access.namespace,
            *self.access.keys.namespaces,
            *self.watcher.store.log.namespaces,
        }

    def authenticate(self, request: Request) -> Call:
        """Identify the caller and its namespace's version, or raise the refusal."""
        caller = self.access.caller(request)
        is_served = caller.key_id or caller.namespace in self.watcher.snapshots
        if not is_served and caller.namespace not in self.namespaces():
            raise HTTPException(
                404, f"There is no namespace {caller.namespace!r}. GET /namespaces lists them."
            )
        return Call(request, caller, self.watcher.predictor(caller.namespace))

    @asynccontextmanager
    async def admitted(self, call: Call) -> AsyncIterator[tuple[Request, Reserve]]:
        """Hold a block to the limits and the timeout. Read the body from its request."""
        try:
            with self.capacity.reservation(call.caller) as reserve:
                async with asyncio.timeout(self.timeout):
                    yield metered(call.request, reserve), reserve
        except TimeoutError:
            raise HTTPException(
                504, f"The request took more than {self.timeout:g} s. Send less, or try again."
            ) from None

    async def answer(
        self, call: Call, parse: Callable[[Request], Awaitable[ParsedRequest]]
    ) -> list[PredictionRecord]:
        """Return a record for each upload that `parse` finds.

        If no upload is answered and the server is at fault for any, that error is raised instead.
        """
        async with self.admitted(call) as (request, reserve):
            uploads, options = await parse(request)
            check_inputs(len(uploads))
            reserve("inputs", len(uploads))
            query = _checked(call.predictor, options)
            results = await asyncio.gather(
                *(self._record(call, upload, query, options) for upload in uploads)
            )
        faults = [result for result in results if isinstance(result, Exception)]
        records = [error_record(each) if isinstance(each, Exception) else each for each in results]
        if faults and all("error" in record for record in records):
            raise faults[0]
        version = call.predictor.snapshot.version.number
        return [
            {"input": upload.name, **record, "version": version}
            for upload, record in zip(uploads, records, strict=True)
        ]

    async def _record(
        self, call: Call, upload: Upload, query: Query, options: PredictOptions
    ) -> PredictionRecord | ExpertGateError:
        """Return an error if the server is at fault, and a record with one if the upload is."""
        _, caller, predictor = call
        count = partial(self.recorder.record, "inputs", namespace=caller.namespace)
        try:
            prepared = await self.decoder.decode(upload.content, caller)
        except ExpertGateError as error:
            count(outcome="unreadable")
            return error_record(error)
        made = None
        if predictor.snapshot.tasks:
            try:
                made = await self.batcher.predict(prepared, query, caller)
            except ExpertGateError as error:
                self.watcher.damage.report(error)
                return error
        # Metrics and the inbox go by the gates' own thresholds, whatever callers ask.
        outcome = "known" if made and made.known else "unknown"
        count(outcome=outcome, nearest=made.selection.task if made else "")
        if self.inbox and (reason := reason_to_keep(made)):
            self.inbox.offer(caller.namespace, Candidate.of(*upload, reason, prepared, made))
        to_record = partial(predictor.to_record, prepared, made, options)
        record = await self.drawing.run(caller, to_record) if options.pictures else to_record()
        if caller.namespace == DEFAULT_NAMESPACE and (task := record.get("task")):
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
    return predictor.query(options)
