"""The routes under /inbox, which the Review view calls."""

from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, HTTPException, Path, Request, Response
from pydantic import AfterValidator, Field, StringConstraints, ValidationError, model_validator

from orchestrator.data.naming import MAX_NAME_LENGTH
from orchestrator.discovery.inbox import ID, Decision, Inbox, Part, input_id
from orchestrator.schemas import InboxListing
from orchestrator.serving.fairness import FairPool
from orchestrator.serving.http.auth import check_same_origin
from orchestrator.serving.http.dependencies import Authenticated
from orchestrator.serving.http.uploads import BODY, read_uploads
from orchestrator.serving.inbox_writer import MAX_INPUTS, Candidate, InboxWriter
from orchestrator.serving.review import decide, list_inbox
from orchestrator.serving.service import Call, Service
from workloads.base import Json
from workloads.errors import ExpertGateError
from workloads.settings import Settings

FILE_THREADS = 4
MAX_COMPANIONS = 32
MAX_REVIEW_BYTES = 1 << 20
PRIVATE = {"Cache-Control": "no-store"}


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("it has a character that cannot be printed")
    return name


Id = Annotated[str, StringConstraints(pattern=f"^{ID}$")]
InputId = Annotated[Id, Path(alias="id")]
Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH),
    AfterValidator(_printable),
]


class Review(Settings):
    """What a reviewer says of some inputs. With `inputs` alone, it withdraws what was said."""

    inputs: list[Id] = Field(max_length=MAX_INPUTS, description="Their ids.")
    task: Name | None = Field(None, description="With `label`: their task, which may be new.")
    label: Name | None = Field(None, description="With `task`: their class, which may be new.")
    beside: list[Id] | None = Field(
        None, max_length=MAX_COMPANIONS, description="Move them to these inputs' group, or to none."
    )
    discard: bool = Field(False, description="Delete them, and do not keep them again.")

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        things = bool(self.task) + (self.beside is not None) + self.discard
        if bool(self.task) != bool(self.label) or things > 1:
            raise ValueError("give `task` and `label`, or `beside`, or `discard`")
        return self


REVIEW_BODY = {
    "required": True,
    "content": {"application/json": {"schema": Review.model_json_schema()}},
}


def router(service: Service) -> APIRouter:
    """Make the routes. Without an inbox, each gives a 404."""
    grouping, files = FairPool(1, "grouping"), FairPool(FILE_THREADS, "inbox-files")

    async def writer(call: Authenticated) -> InboxWriter:
        check_same_origin(call.request.headers)
        if not service.inbox:
            raise HTTPException(404, "This server keeps no inputs. Start it with an inbox.")
        return service.inbox

    async def own_inbox(
        call: Authenticated, kept: Annotated[InboxWriter, Depends(writer)]
    ) -> Inbox:
        return kept.inbox.in_namespace(call.caller.namespace)

    routes = APIRouter(prefix="/inbox")

    @routes.get("")
    async def listing(
        call: Authenticated, inbox: Annotated[Inbox, Depends(own_inbox)], response: Response
    ) -> InboxListing:
        """The inputs that are kept for review, and their groups."""
        response.headers.update(PRIVATE)
        async with service.admitted(call):
            store = service.watcher.store
            return await grouping.run(call.caller, list_inbox, inbox, store, call.predictor)

    @routes.post("", openapi_extra={"requestBody": BODY})
    async def report(
        call: Authenticated, kept: Annotated[InboxWriter, Depends(writer)]
    ) -> dict[str, str]:
        """Keep one input whose answer was wrong. The reply has its `id`."""
        _, caller, predictor = call
        async with service.admitted(call) as (request, reserve):
            uploads, _ = await read_uploads(request, predictor.workload.takes_text)
            if len(uploads) != 1:
                raise HTTPException(400, "Send one input, as the body or as a multipart file.")
            reserve("inputs", 1)
            [upload], made = uploads, None
            try:
                prepared = await service.decoder.decode(upload.content, caller)
            except ExpertGateError as error:
                raise HTTPException(400, str(error)) from None
            if predictor.snapshot.tasks:
                made = await service.batcher.predict(prepared, predictor.query(), caller)
            candidate = Candidate.of(*upload, "reported", prepared, made)
            if await files.run(caller, kept.write, caller.namespace, candidate) == "full":
                raise HTTPException(413, "The inbox has no room for it. Learn or discard some.")
        return {"id": input_id(upload.content)}

    @routes.post("/reviews", openapi_extra={"requestBody": REVIEW_BODY})
    async def review(
        call: Authenticated, inbox: Annotated[Inbox, Depends(own_inbox)]
    ) -> dict[str, int]:
        """Label, move or discard inputs. The reply says how many were there to be `changed`."""
        async with service.admitted(call) as (request, _):
            said = await _parse_review(request)
            decision = Decision(task=said.task, label=said.label, beside=said.beside)
            arguments = inbox, set(said.inputs), None if said.discard else decision
            return {"changed": await files.run(call.caller, decide, *arguments)}

    async def prepared_input(call: Call, inbox: Inbox, key: str) -> Any:
        if not (content := await files.run(call.caller, inbox.read, key, Part.CONTENT)):
            raise HTTPException(404, "The inbox has no such input.")
        return await service.decoder.decode(content, call.caller)

    @routes.get("/{id}/picture", response_class=Response)
    async def picture(
        call: Authenticated, inbox: Annotated[Inbox, Depends(own_inbox)], key: InputId
    ) -> Response:
        """A PNG thumbnail of one input. A file that a caller uploaded is never sent on."""
        async with service.admitted(call):
            prepared = await prepared_input(call, inbox, key)
            drawn = await files.run(call.caller, call.predictor.workload.picture, prepared)
        if not drawn:
            raise HTTPException(404, "This input has no picture.")
        return Response(drawn, 200, PRIVATE, "image/png")

    @routes.get("/{id}/text")
    async def text(
        call: Authenticated,
        inbox: Annotated[Inbox, Depends(own_inbox)],
        key: InputId,
        response: Response,
    ) -> Json:
        """One input's `text`, as far as it is read, and whether it is `truncated`."""
        response.headers.update(PRIVATE)
        async with service.admitted(call):
            return call.predictor.workload.describe(await prepared_input(call, inbox, key))

    return routes


async def _parse_review(request: Request) -> Review:
    if len(body := await request.body()) > MAX_REVIEW_BYTES:
        raise HTTPException(413, f"A review is at most {MAX_REVIEW_BYTES >> 20} MiB. Send less.")
    try:
        return Review.model_validate_json(body)
    except ValidationError as error:
        [fault, *_] = error.errors()
        where = ".".join(map(str, fault["loc"])) or "body"
        cause = fault["msg"].lower().removeprefix("value error, ")
        raise HTTPException(400, f"Wrong review ({where}: {cause}).") from None
