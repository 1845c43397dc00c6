"""The runners' addresses. A token is checked before its body is read, which is parsed in a thread."""

from typing import Annotated, Any, TypeVar

from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from fastapi import APIRouter, Depends, Request
from pydantic import ValidationError

from gate.db.service.tokens import Token
from gate.engine.errors import UsageError
from gate.engine.leases import Heartbeat, JobResult, LeaseReply, Offer
from gate.engine.records import Record
from gate.service import access, leasing
from gate.service.context import Service

BODIES = (Offer, JobResult)  # which the OpenAPI description must be told of
Body = TypeVar("Body", bound=Record)


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/api", tags=["runners"], dependencies=[Depends(access.BEARER)])
    # Results take turns to be stored, and those that wait must leave threads for heartbeats and webhooks.
    brief, storing = CapacityLimiter(4), CapacityLimiter(2)

    async def runner(request: Request) -> Token:
        return await run_sync(access.require, service, request, "runner", limiter=brief)

    @routes.post("/runner/claim", openapi_extra=_takes(Offer))
    async def claim(request: Request, token: Annotated[Token, Depends(runner)]) -> LeaseReply:
        """Say which cards there are, and take a job for each that is free."""
        body = await request.body()
        return await run_sync(lambda: leasing.claim(service, token, _parsed(Offer, body)), limiter=brief)

    @routes.post("/runner/check", openapi_extra=_takes(Offer))
    async def check(request: Request, token: Annotated[Token, Depends(runner)]) -> LeaseReply:
        """Learn which repositories would get no jobs. Nothing is recorded."""
        body = await request.body()
        return await run_sync(lambda: leasing.check(service, token, _parsed(Offer, body)), limiter=brief)

    @routes.post("/leases/{lease}/heartbeat")
    async def heartbeat(lease: str, token: Annotated[Token, Depends(runner)]) -> Heartbeat:
        """Keep a lease. 409 means that it is not, or is no longer, this runner's."""
        return await run_sync(leasing.heartbeat, service, token, lease, limiter=brief)

    @routes.post("/leases/{lease}/result", status_code=204, openapi_extra=_takes(JobResult))
    async def result(lease: str, request: Request, token: Annotated[Token, Depends(runner)]) -> None:
        """Finish a job. Sending it again changes nothing. 422 means that it does not answer the order."""
        body = await request.body()
        await run_sync(
            lambda: leasing.report(service, token, lease, _parsed(JobResult, body)), limiter=storing
        )

    return routes


def _takes(model: type[Record]) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _parsed(model: type[Body], body: bytes) -> Body:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise UsageError(f"{'.'.join(map(str, problem['loc'])) or 'the body'}: {problem['msg']}") from None
