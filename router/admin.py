"""The routes under `/admin`. Each answers with the whole cluster's status."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from twinpool.router.control_plane import Apply, Drain, GetOverview
from twinpool.router.errors import ApiError
from twinpool.router.http import json_response, read_body
from twinpool.router.router import Router

_LONGEST_NAME = 200


class _DrainBody(BaseModel, strict=True, extra="forbid"):
    target: str
    undo: bool = False


def admin_routes(router: Router) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    @routes.get("/status")
    async def status() -> Response:
        return json_response(await router.status(GetOverview()))

    @routes.post("/apply")
    async def apply(request: Request) -> Response:
        name = request.query_params.get("name", "the request")[:_LONGEST_NAME]
        printable = "".join(each if each.isprintable() else "?" for each in name)
        return json_response(await router.status(Apply(await read_body(request), printable)))

    @routes.post("/drain")
    async def drain(request: Request) -> Response:
        try:
            body = _DrainBody.model_validate_json(await read_body(request))
        except ValidationError:
            raise ApiError(400, 'the body should be {"target": "a worker or a node"}') from None
        return json_response(await router.status(Drain(body.target[:_LONGEST_NAME], body.undo)))

    return routes
