"""The routes, and the limits that a request meets before the model does."""

import asyncio
import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from uqtool.options.commands import ServeOptions
from uqtool.server.rows import MOST_ROWS, Refusal
from uqtool.server.worker import Worker

TOKEN_VARIABLE = "UQTOOL_TOKEN"
BODY_SECONDS = 30  # in which a request must arrive
COMPRESSIONS = ("gzip", "deflate", "br", "zstd")
STATUSES = {
    200: "`predictions`: an object for each row, in order, with the columns of `uqtool predict`.",
    400: "The body is not JSON with a list of `rows`.",
    401: "The bearer token is missing or wrong.",
    408: f"The body took over {BODY_SECONDS} seconds to arrive.",
    413: "The body is too large, or has too many rows.",
    415: "The body is compressed. Send it as it is.",
    422: "`errors`: the `row`, the `field` and a `message` for each row that cannot be read.",
    503: "The queue is full. Try again after Retry-After seconds.",
}

Handler = Callable[[Request], Awaitable[Response]]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Service:
    def __init__(self, worker: Worker, options: ServeOptions, token: str | None) -> None:
        self.worker, self.options, self.token, self.queued = worker, options, token, 0
        worker.monitor.queue.set_function(lambda: self.queued)

    def app(self) -> Starlette:
        return Starlette(
            routes=[
                Route("/predict", self.counted(self.guarded(self.predict)), methods=["POST"]),
                Route("/metrics", self.guarded(self.metrics)),
                Route("/openapi.json", self.guarded(self.openapi)),
                Route("/health", lambda _: JSONResponse({"status": "ok"})),
            ]
        )

    def guarded(self, handler: Handler) -> Handler:
        async def handle(request: Request) -> Response:
            try:
                self._authorise(request)
                return await handler(request)
            except Refusal as refusal:
                more = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
                status = refusal.status
                return JSONResponse({"errors": refusal.problems}, status, more.get(status))

        return handle

    def counted(self, handler: Handler) -> Handler:
        async def handle(request: Request) -> Response:
            with self.worker.monitor.seconds.time():
                response = await handler(request)
            self.worker.monitor.requests.labels(response.status_code).inc()
            return response

        return handle

    async def predict(self, request: Request) -> Response:
        if self.queued >= self.options.max_queue:
            raise Refusal(503, f"{self.queued} requests are waiting (--max-queue). Try again.")
        self.queued += 1
        try:
            reply = await self.worker.reply(await self._body(request))
        finally:
            self.queued -= 1
        if isinstance(reply, Refusal):
            raise reply
        return Response(reply, media_type="application/json")

    async def metrics(self, _: Request) -> Response:
        text = await asyncio.to_thread(generate_latest, self.worker.monitor.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def openapi(self, _: Request) -> Response:
        manifest, row = self.worker.manifest, self.worker.rows.row.model_json_schema()
        rows = {"type": "array", "items": row, "minItems": 1, "maxItems": MOST_ROWS}
        body = {"type": "object", "properties": {"rows": rows}, "required": ["rows"]}
        predict = {
            "requestBody": {"required": True, "content": {"application/json": {"schema": body}}},
            "responses": {str(code): {"description": text} for code, text in STATUSES.items()},
        }
        plain = {"/health": "It is running.", "/metrics": "Prometheus's text format."}
        paths: dict[str, Any] = {
            path: {"get": {"responses": {"200": {"description": x}}}} for path, x in plain.items()
        }
        info = {"title": f"uqtool: {manifest.task}", "version": manifest.versions["uqtool"]}
        found: dict[str, Any] = {"openapi": "3.1.0", "info": info | {"x-labels": manifest.labels}}
        found["paths"] = {"/predict": {"post": predict}} | paths
        if self.token:
            paths["/health"]["get"]["security"] = []
            schemes = {"token": {"type": "http", "scheme": "bearer"}}
            found |= {"components": {"securitySchemes": schemes}, "security": [{"token": []}]}
        return JSONResponse(found)

    def _authorise(self, request: Request) -> None:
        if self.token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self.token.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, "Send the header Authorization: Bearer TOKEN.")
        # A web page could otherwise reach a loopback server, under a name that it controls.
        elif not is_loopback(request.url.hostname or ""):
            raise Refusal(403, f"Call it as localhost, or start it with {TOKEN_VARIABLE} set.")

    async def _body(self, request: Request) -> bytes:
        size, body = self.options.max_request_mb, bytearray()
        too_large = Refusal(413, f"A request may have {size} MB (--max-request-mb).")
        if int(request.headers.get("content-length", 0)) > size * 10**6:
            raise too_large
        if request.headers.get("content-encoding", "").lower() in COMPRESSIONS:
            raise Refusal(415, STATUSES[415])
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > size * 10**6:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, STATUSES[408]) from None
        return bytes(body)
