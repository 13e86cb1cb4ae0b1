"""`serve`: a model behind the routes and the page, until a signal stops it."""

import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from ..api.predictor import Predictor
from ..extras import import_extra
from ..hub.model_card import measured_score
from ..models.errors import InputError, as_input_error
from .limits import Limits

logger = logging.getLogger(__name__)

KEY_VARIABLE = "HF_VIT_IGPT_API_KEY"
_SHUTDOWN_SECONDS = 8  # for the requests in flight; Docker kills a container ten seconds after its SIGTERM


def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    api_key: str | None = None,
    name: str | None = None,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Yield the address, and then serve. `options` are the fields of `Limits` and the arguments of `Predictor`."""
    uvicorn = import_extra("uvicorn", "serve")
    import_extra("fastapi", "serve")
    limit_names = [field.name for field in fields(Limits) if field.name in options]
    limits = Limits(**{name: options.pop(name) for name in limit_names})
    if api_key is None:
        api_key = os.environ.get(KEY_VARIABLE)
    if api_key == "":
        raise InputError("the API key is empty")

    predictor = Predictor(model, **options)
    _warm_up(predictor)
    Image.MAX_IMAGE_PIXELS = (limits.max_pixels + 1) // 2  # Pillow refuses to decode twice this many
    if name is None:
        name = Path(model).resolve().name if Path(model).is_dir() else model
    metric = predictor.describe().main_metric
    score = None if metric is None else measured_score(model, metric)

    with create_app(predictor, name, score, api_key, limits) as app, _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            logger.warning(f"Anyone who reaches {host} can use this model. Set --api_key or {KEY_VARIABLE}.")
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has finished the requests, which would skip the clean-up.
        signal.signal(signal.SIGTERM, server.handle_exit)
        url_host = f"[{host}]" if ":" in host else host
        yield {"url": f"http://{url_host}:{port}"}
        server.run([listener])


@contextmanager
def create_app(
    predictor: Predictor, name: str, score: str | None, api_key: str | None, limits: Limits
) -> Iterator[Any]:
    """The ASGI application. Its files and its waiting work are dropped on leaving."""
    with TemporaryDirectory() as folder:
        # Gradio reads these from the environment only.
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=folder)
        # The modules below import the libraries of the extra.
        import_extra("gradio", "serve")
        from .batching import Batcher
        from .guard import Guard
        from .page import Page
        from .routes import add_file_routes, create_api
        from .store import FileStore

        batcher = Batcher(predictor, limits.max_queue)
        store = FileStore(Path(folder))
        app = create_api(name, batcher, limits)
        add_file_routes(app, predictor, limits, store)
        Page(batcher, store).mount(app, name, score)
        try:
            yield Guard(app, api_key, limits)
        finally:
            batcher.close()


def _warm_up(predictor: Predictor) -> None:
    """Predict one image, so that the first request need not wait for an engine to be built or a gallery to be read."""
    unset = [option for option in predictor.describe().predict_options if option.default is None]
    if any(option.is_required for option in unset):  # each visitor will give it
        return
    first_choices = {option.name: option.choices[0] for option in unset if option.choices}
    predictor(Image.new("RGB", (64, 64)), **first_choices)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with as_input_error(f"cannot listen on {host}, port {port}", OSError, OverflowError):
        listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits for an acknowledgement
    return listener
