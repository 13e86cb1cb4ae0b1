"""What stands before every route: the API key, the limit on bytes, and the parts of Gradio that stay closed."""

import asyncio
import base64
import json
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .uploads import Limits, Refusal

_FORM_BYTES = 1 << 14  # a form's own lines, around its file
_LINGER_SECONDS = 5
# Gradio has many more routes, and some read files or fetch URLs for the caller.
_OPEN = re.compile(
    r"/(|predict|health|docs|openapi\.json|config|theme\.css|manifest\.json|favicon\.ico|(assets|static|svelte)/.+"
    r"|gradio_api/(info|upload|upload_progress|queue/(join|data)|heartbeat/\w+|component_server/?|file=(?P<file>.+)))"
)


def refused(refusal: Refusal) -> JSONResponse:
    return JSONResponse({"error": str(refusal)}, refusal.status, refusal.headers)


async def _refuse(refusal: Refusal, receive: Receive, send: Send) -> None:
    """The reply goes at once. The upload is then passed over, as a client that is cut off never reads the reason."""
    reply = refused(refusal)
    await send({"type": "http.response.start", "status": reply.status_code, "headers": reply.raw_headers})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})


def _given_key(headers: Headers) -> bytes:
    """A browser asks its user for a password, and sends that as `Basic`."""
    scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(key).partition(b":")[2]
    return key if scheme.lower() == b"bearer" else headers.get("x-api-key", "").encode("latin-1")


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, limits: Limits, uploads: Path) -> None:
        self.app, self.api_key, self.limits, self.uploads = app, api_key, limits, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                self._check(scope["path"], headers := Headers(scope=scope))
                if scope["method"] == "POST":
                    receive = self._replayed(body := await self._body(headers, receive), receive)
                    if scope["path"].endswith("/queue/join"):
                        self._check_call(body)
            except Refusal as refusal:
                return await _refuse(refusal, receive, send)
        await self.app(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> None:
        if (
            self.api_key
            and path != "/health"
            and not secrets.compare_digest(_given_key(headers), self.api_key.encode())
        ):
            challenge = 'Basic realm="The API key is the password", charset="UTF-8"'
            raise Refusal(401, "send the API key as Authorization: Bearer KEY", WWW_Authenticate=challenge)
        if not (route := _OPEN.fullmatch(path)):
            raise Refusal(404, "no such route")
        if route["file"]:
            self._check_file({"path": route["file"]})

    def _check_file(self, record: dict[str, Any]) -> dict[str, Any]:
        if "path" in record and not Path(os.path.normpath(str(record["path"]))).is_relative_to(self.uploads):
            raise Refusal(403, "only uploaded files can be read")
        return record

    async def _body(self, headers: Headers, receive: Receive) -> bytes:
        most, body, message = self.limits.max_bytes + _FORM_BYTES, bytearray(), {"more_body": True}
        if int(headers.get("content-length", 0)) > most:
            raise self.limits.too_long()
        while message.get("more_body"):
            message = dict(await receive())
            body += message.get("body", b"")  # type: ignore[arg-type]
            if len(body) > most:
                raise self.limits.too_long()
        return bytes(body)

    def _check_call(self, body: bytes) -> None:
        try:
            json.loads(body, object_hook=self._check_file)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, "the request is not JSON") from error

    @staticmethod
    def _replayed(body: bytes, receive: Receive) -> Receive:
        first = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return first.pop() if first else await receive()

        return replay
