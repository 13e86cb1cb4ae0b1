"""The routes for programs."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from .. import __version__
from ..data.decoding import NamedBytes
from ..models.errors import InputError
from ..plots.page import to_base64
from .batching import Batcher
from .guard import refused
from .uploads import Limits, Refusal

_FILE = {"type": "string", "format": "binary"}
_BODIES = {
    "multipart/form-data": {"schema": {"type": "object", "properties": {"image": _FILE}, "required": ["image"]}},
    "application/octet-stream": {"schema": _FILE},
}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "No image, or an option that does not apply"},
    401: {"description": "No API key, or a wrong one"},
    413: {"description": "Too many bytes or pixels"},
    503: {"description": "The queue is full"},
}


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        return Refusal(400, "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()))
    return Refusal(400, str(error)) if isinstance(error, InputError) else Refusal(500, "see the server's log")


async def _upload(request: Request) -> bytes:
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await request.body()
    async with request.form() as form:
        files = form.getlist("image")
        if len(files) != 1 or isinstance(files[0], str):
            raise Refusal(400, "the form must hold one file, named image")
        return NamedBytes.of(await files[0].read(), files[0].filename)


def api(batcher: Batcher, limits: Limits, name: str, classes: list[str]) -> FastAPI:
    app = FastAPI(title=name, version=__version__, redoc_url=None)
    for kind in (Refusal, InputError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, lambda _, error: refused(_as_refusal(error)))

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Answers once the model is ready."""
        return {"status": "ok", "task": batcher.predictor.task, "classes": classes}

    @app.post("/predict", responses=_REFUSALS, openapi_extra={"requestBody": {"required": True, "content": _BODIES}})
    async def predict(
        request: Request, top_k: int | None = None, threshold: float | None = None, restoration: str | None = None
    ) -> JSONResponse:
        """The result for one image. A `mask` or an `image` in it is a PNG file in base64."""
        options = {"top_k": top_k, "threshold": threshold, "restoration": restoration}
        if unknown := sorted(request.query_params.keys() - options.keys()):
            raise Refusal(400, f"{unknown[0]} is no option; those are {', '.join(options)}")
        batcher.check_room()
        limits.check(image := await _upload(request))
        result = await asyncio.wrap_future(batcher.submit(image, options))
        files = await run_in_threadpool(lambda: {key: to_base64(each) for key, each in result.files().items()})
        return JSONResponse(result.to_dict() | files)

    return app
