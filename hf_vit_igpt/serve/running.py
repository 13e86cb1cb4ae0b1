"""`serve`: a model behind the routes and the page, until a signal stops it."""

import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from ..api.predictor import Predictor
from ..extras import import_extra
from ..hub.model_card import measured_score
from ..models.errors import InputError, as_input_error
from .batching import Batcher
from .uploads import Limits

logger = logging.getLogger(__name__)

KEY_VARIABLE = "HF_VIT_IGPT_API_KEY"


def _application(
    predictor: Predictor, model: str, name: str, api_key: str | None, limits: Limits, uploads: Path
) -> Any:
    # Gradio reads these, and not arguments.
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=str(uploads))
    gradio = import_extra("gradio", "serve")
    from .guard import Guard
    from .page import Page
    from .routes import api
    from .views import STYLE, heading

    task, batcher = predictor._loaded.trained_task(), Batcher(predictor, limits.max_queue)
    classes = predictor._inference.choices().get("label", [])
    about = heading(name, task.name, classes, measured_score(model, task.main_metric))
    app = gradio.mount_gradio_app(
        api(batcher, limits, name, classes),
        Page(batcher, limits).blocks("hf-vit-igpt", about),
        "/",
        css=STYLE.read_text(),
        footer_links=[],
        **dict.fromkeys(("show_error", "ssr_mode", "mcp_server", "run_history", "enable_monitoring", "pwa"), False),
    )
    return Guard(app, api_key, limits, uploads)


def _warm_up(predictor: Predictor) -> None:
    """Build any engine and read any gallery now, so that the first request need not wait."""
    if "gallery" in predictor.options or not any(each.is_required for each in predictor.describe().predict_options):
        first = {name: values[0] for name, values in predictor._inference.choices().items() if name == "restoration"}
        predictor(Image.new("RGB", (64, 64)), **first | predictor.options)


def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    api_key: str | None = None,
    name: str | None = None,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Yields the address, and then serves. `options` are `Limits` and those of `Predictor`."""
    uvicorn, _ = import_extra("uvicorn", "serve"), import_extra("fastapi", "serve")
    limits = Limits(**{key: options.pop(key) for key in Limits._fields if key in options})
    if min(limits) < 1:
        raise InputError("max_bytes, max_pixels and max_queue must be at least 1")
    if (api_key := os.environ.get(KEY_VARIABLE) if api_key is None else api_key) == "":
        raise InputError("the API key is empty")
    predictor = Predictor(model, **options)
    _warm_up(predictor)
    Image.MAX_IMAGE_PIXELS = (limits.max_pixels + 1) // 2  # Pillow refuses twice this, also where Gradio decodes
    with TemporaryDirectory() as uploads:
        name = name or (Path(model).resolve().name if Path(model).is_dir() else model)
        app = _application(predictor, model, name, api_key, limits, Path(uploads).resolve())
        with as_input_error(f"cannot listen on {host}, port {port}", OSError, OverflowError):
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits for an acknowledgement
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            logger.warning(f"Anyone who reaches {host} can use this model. Set --api_key or {KEY_VARIABLE}.")
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
        # uvicorn raises the signal again once it has finished the requests, which would skip the clean-up.
        signal.signal(signal.SIGTERM, server.handle_exit)
        yield {"url": f"http://{f'[{host}]' if ':' in host else host}:{port}"}
        server.run([listener])
