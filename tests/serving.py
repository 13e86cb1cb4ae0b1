"""A real server on loopback, in a thread of this process."""

import socket
import time
from contextlib import contextmanager
from threading import Thread
from unittest.mock import patch

import uvicorn

from hf_vit_igpt import Predictor
from hf_vit_igpt.serve.limits import Limits
from hf_vit_igpt.serve.running import create_app


@contextmanager
def serving(folder, api_key=None, limits=None, predictor=None, **options):
    predictor = predictor or Predictor(folder, **options)
    with (
        patch.dict("os.environ"),
        create_app(predictor, "my-model", None, api_key, limits or Limits()) as app,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
