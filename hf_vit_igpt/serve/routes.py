"""The HTTP routes: `/predict` and `/health` for programs, and two that carry the page's files."""

import asyncio
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from PIL import Image
from starlette.exceptions import HTTPException

from .. import __version__
from ..api.predictor import Predictor
from ..data.decoding import NamedBytes
from ..models.errors import InputError
from ..models.images import read_image, to_pil
from ..plots.page import THUMBNAIL_SIDE, thumbnail, to_base64
from ..tasks.base.results import Result
from .batching import Batcher
from .guard import error_response
from .limits import Limits, Refusal
from .options import describe_errors, options_model, value_options
from .store import FileStore
from .views import image_url

_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"image": _FILE_SCHEMA}, "required": ["image"]}
_IMAGE_BODY = {
    "required": True,
    "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}, "application/octet-stream": {"schema": _FILE_SCHEMA}},
}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "No image, or an option that is wrong or does not apply"},
    401: {"description": "No API key, or a wrong one"},
    408: {"description": "The upload stalled"},
    413: {"description": "Too many bytes or pixels"},
    503: {"description": "The queue is full"},
}


def create_api(name: str, batcher: Batcher, limits: Limits) -> FastAPI:
    info = batcher.predictor.describe()
    app = FastAPI(title=name, version=__version__, redoc_url=None)
    for error_type in (Refusal, InputError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, lambda _, error: error_response(_as_refusal(error)))
    Options: Any = options_model(value_options(info.predict_options))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Answers once the model is ready."""
        return {"status": "ok", "task": info.task, "classes": info.class_names}

    @app.post("/predict", responses=_REFUSALS, openapi_extra={"requestBody": _IMAGE_BODY})
    async def predict(request: Request, options: Annotated[Options, Query()]) -> JSONResponse:
        """The result for one image. Any image in the result, such as a `mask`, is a PNG file in base64."""
        image = await _read_upload(request)
        limits.check_image(image)
        result = await asyncio.wrap_future(batcher.submit(image, options.model_dump(exclude_unset=True)))
        return JSONResponse(await run_in_threadpool(_encode_result, result))

    return app


def add_file_routes(app: FastAPI, predictor: Predictor, limits: Limits, store: FileStore) -> None:
    """The page sends each image in a request of its own, so that the limits apply to it before anything decodes it."""
    decoding = asyncio.Lock()  # one large image at a time

    @app.post("/uploads", include_in_schema=False)
    async def upload(request: Request, name: str, model_view: bool = False) -> dict[str, str]:
        """Store an image, and return its id and a preview: a thumbnail, or else the pixels that the model reads."""
        image = NamedBytes.of(await request.body(), name)
        limits.check_image(image)
        async with decoding:
            preview = await run_in_threadpool(_preview, image, predictor if model_view else None)
        file_id = await run_in_threadpool(store.add, image, name)
        return {"id": file_id, "preview": image_url(preview)}

    @app.get("/downloads/{file_id}", include_in_schema=False)
    def download(file_id: str) -> Response:
        content = store.get(file_id)
        if content is None:
            raise Refusal(404, "this file has expired; run the model again")
        # A browser must never show a stored file as a page of this site.
        headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
        return Response(content, media_type="application/octet-stream", headers=headers)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        return Refusal(400, describe_errors(error.errors()))
    if isinstance(error, InputError):
        return Refusal(400, str(error))
    return Refusal(500, "see the server's log")


async def _read_upload(request: Request) -> bytes:
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await request.body()
    async with request.form() as form:
        files = form.getlist("image")
        if len(files) != 1 or isinstance(files[0], str):
            raise Refusal(400, "the form must hold one file, named image")
        return NamedBytes.of(await files[0].read(), files[0].filename)


def _encode_result(result: Result) -> dict[str, Any]:
    images = {key: to_base64(image) for key, image in result.files().items()}
    return result.to_dict() | images


def _preview(image: NamedBytes, predictor: Predictor | None) -> Image.Image:
    if predictor is None:
        return thumbnail(to_pil(read_image(image, min_side=THUMBNAIL_SIDE)))
    processor = predictor.processor
    return processor.to_pil(processor.resize_and_crop(processor.read(image)))
