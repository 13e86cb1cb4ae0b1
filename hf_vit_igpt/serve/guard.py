"""The middleware before every route: the API key, the limits on a request's body, and the list of open routes."""

import asyncio
import base64
import json
import re
import secrets
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .limits import Limits, Refusal

_IMAGE_ROUTES = ("/predict", "/uploads")
_OWN_ROUTES = r"predict|health|docs|openapi\.json|uploads|downloads/\w+"
# Gradio has many more routes. They read files, fetch URLs or take uploads past our limits, so they stay closed.
_GRADIO_ROUTES = (
    r"|config|theme\.css|manifest\.json|favicon\.ico|(assets|static|svelte)/.+"
    r"|gradio_api/(info|queue/(join|data)|heartbeat/\w+)"
)
_OPEN_ROUTES = re.compile(f"/({_OWN_ROUTES}|{_GRADIO_ROUTES})")

_FORM_BYTES = 1 << 14  # a multipart form's own lines, around its file
_MAX_CALL_BYTES = 1 << 20  # of a body that is no image: the values of the page's controls
_MAX_STALL_SECONDS = 20
_MAX_UPLOAD_SECONDS = 300
_LINGER_SECONDS = 5


def error_response(refusal: Refusal) -> JSONResponse:
    return JSONResponse({"error": str(refusal)}, refusal.status, refusal.headers)


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, limits: Limits) -> None:
        self.app = app
        self.api_key = api_key
        self.limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                receive = await self._admit(scope, receive)
            except Refusal as refusal:
                await _send_refusal(refusal, receive, send)
                return
            except ClientDisconnect:
                return
        await self.app(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive) -> Receive:
        """Raise a `Refusal`, or return what the application should read the request's body from."""
        path = scope["path"]
        headers = Headers(scope=scope)
        if path != "/health":
            self._check_key(headers)
        if not _OPEN_ROUTES.fullmatch(path):
            raise Refusal(404, "no such route")
        if scope["method"] != "POST":
            return receive
        if path in _IMAGE_ROUTES:
            body = await _read_body(headers, receive, self.limits.max_bytes + _FORM_BYTES, self.limits.too_many_bytes())
        else:
            body = await _read_body(headers, receive, _MAX_CALL_BYTES, Refusal(413, "the request is too long"))
            _check_call(body)
        return _replay(body, receive)

    def _check_key(self, headers: Headers) -> None:
        if self.api_key and not secrets.compare_digest(_given_key(headers), self.api_key.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="The API key is the password", charset="UTF-8"'}
            raise Refusal(401, "send the API key as Authorization: Bearer KEY", challenge)


def _given_key(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials
    if scheme.lower() == b"basic":  # a browser asks for a user name and a password, and the key is the password
        with suppress(ValueError):
            _, _, password = base64.b64decode(credentials).partition(b":")
            return password
    return headers.get("x-api-key", "").encode("latin-1")


async def _read_body(headers: Headers, receive: Receive, max_bytes: int, too_long: Refusal) -> bytes:
    if int(headers.get("content-length", 0)) > max_bytes:
        raise too_long
    body = bytearray()
    try:
        async with asyncio.timeout(_MAX_UPLOAD_SECONDS):
            while True:
                message = await asyncio.wait_for(receive(), _MAX_STALL_SECONDS)
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                if len(body) > max_bytes:
                    raise too_long
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise Refusal(408, "the upload stalled, or took too long", {"Connection": "close"}) from None
    except asyncio.CancelledError:  # the server stops, and has waited long enough; uvicorn would log a traceback
        raise ClientDisconnect from None


def _check_call(body: bytes) -> None:
    """Gradio takes an object with a `path`, anywhere in a call, as a file to read or a URL to fetch."""

    def refuse_file(record: dict[str, Any]) -> dict[str, Any]:
        if "path" in record:
            raise Refusal(403, "a request cannot name a file")
        return record

    try:
        json.loads(body, object_hook=refuse_file)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "the request is not JSON") from error


def _replay(body: bytes, receive: Receive) -> Receive:
    """A `receive` that first gives the body that was read already."""
    unread = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


async def _send_refusal(refusal: Refusal, receive: Receive, send: Send) -> None:
    """Reply at once, and then discard the rest of the upload for a while.

    Many clients send all before they read. If the connection closed under them, they would never see the reason.
    """
    response = error_response(refusal)
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
