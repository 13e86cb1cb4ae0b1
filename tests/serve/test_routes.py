"""The server as a program sees it."""

import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from urllib.error import HTTPError
from urllib.request import urlopen

import httpx
import numpy as np
import pytest
from PIL import Image
from serving import serving
from tiny import noise_image

from hf_vit_igpt import Predictor
from hf_vit_igpt.serve.uploads import Limits


def encoded(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PHOTO = encoded(noise_image(16, 12))


def post(url, content=PHOTO, **options):
    return httpx.post(f"{url}/predict", content=content, timeout=60, trust_env=False, **options)


def test_each_task_answers_as_the_predictor_does(trained, shades):
    task = Predictor(trained).task
    options = {"reid": {"gallery": shades / "test"}, "restoration": {"restoration": "sr2"}}.get(task, {})
    expected = Predictor(trained, **options)(PHOTO)
    with serving(trained, **options) as url:
        assert httpx.get(f"{url}/health").json()["task"] == task
        answer = post(url).json()
    for key in {"segmentation": ["mask"], "restoration": ["image"], "masked-patch": ["image"]}.get(task, ()):
        image = Image.open(io.BytesIO(base64.b64decode(answer.pop(key))), formats=["PNG"])
        np.testing.assert_array_equal(image, getattr(expected, key))
    assert answer == expected.to_dict()


def test_files_are_read_as_they_came(classifier):
    exif, image, predictor = Image.Exif(), noise_image(16, 12), Predictor(classifier, top_k=1)
    exif[0x0112] = 6
    deep, clear = Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 200), image.convert("RGBA")
    clear.putalpha(image.convert("L"))
    with serving(classifier) as url:
        for content in (encoded(image, "jpeg", exif=exif), encoded(deep), encoded(clear)):
            as_form = post(url, None, files={"image": ("/etc/passwd", content)}, params={"top_k": 1})
            assert as_form.json() == post(url, content, params={"top_k": 1}).json() == predictor(content).to_dict()
        assert "/predict" in httpx.get(f"{url}/openapi.json").json()["paths"]


def test_bad_requests_get_a_reason_and_the_server_goes_on(classifier, shades):
    with serving(classifier, limits=Limits(max_bytes=5000, max_pixels=1000)) as url:
        for status, reason, reply in (
            (400, "no image", post(url, b"")),
            (400, "no image", post(url, str(shades / "test/dark/0.png").encode())),
            (400, "cannot read", post(url, PHOTO[:200])),
            (400, "named image", post(url, None, files={"photo": PHOTO})),
            (400, "top_k", post(url, params={"top_k": "many"})),
            (400, "threshold does not apply", post(url, params={"threshold": 0.5})),
            (400, "gallery is no option", post(url, params={"gallery": str(shades)})),
            (413, "5,000 bytes", post(url, bytes(5001))),
            (413, "5,000 bytes", post(url, iter([bytes(10_000)] * 3))),
            (413, "1,000 pixels", post(url, encoded(Image.new("L", (40, 40)))[:60])),  # too short to decode
        ):
            assert (reply.status_code, reason in reply.json()["error"]) == (status, True), reply.text
        with pytest.raises(HTTPError, match="413"):  # this client sends all before it reads
            urlopen(f"{url}/predict", bytes(50_000_000))
        assert post(url).status_code == 200


def test_the_key_guards_all_but_health(classifier):
    with serving(classifier, api_key="sésame") as url:
        assert httpx.get(f"{url}/health").json()["classes"] == ["bright", "dark"]
        for path in ("", "docs", "openapi.json", "config", "gradio_api/info"):
            assert httpx.get(f"{url}/{path}").status_code == 401
            assert httpx.get(f"{url}/{path}", auth=("anyone", "sésame")).status_code == 200
        assert post(url, headers={"Authorization": "Bearer sesame"}).status_code == 401
        assert post(url, headers={"Authorization": "Bearer sésame".encode()}).status_code == 200


def test_no_request_reads_a_path_or_fetches_a_url(classifier, shades):
    with socket.create_server(("127.0.0.1", 0)) as decoy, serving(classifier) as url:
        for target in (shades / "test/dark/0.png", f"http://127.0.0.1:{decoy.getsockname()[1]}/a.png"):
            call = {"data": [[{"image": {"path": str(target), "meta": {"_type": "gradio.FileData"}}}]], "fn_index": 0}
            assert httpx.post(f"{url}/gradio_api/queue/join", json=call).status_code == 403
            assert httpx.post(f"{url}/gradio_api/run/handle", json=call).status_code == 404
            assert httpx.get(f"{url}/gradio_api/file={target}").status_code == 403
            assert httpx.get(f"{url}/gradio_api/proxy={target}").status_code == 404
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()


def test_waiting_requests_share_a_pass_and_a_full_queue_refuses(classifier):
    predictor, sizes, release = Predictor(classifier), [], Event()
    photos = [encoded(noise_image(8, 8, seed).point(lambda value, by=seed: value / (1 + by))) for seed in range(6)]
    expected = [each.score for each in predictor(photos)]

    def hold(model, inputs, outputs):
        sizes.append(len(outputs.logits))
        release.wait(30)

    predictor.model.register_forward_hook(hold)
    with serving(classifier, limits=Limits(max_queue=4), predictor=predictor) as url, ThreadPoolExecutor(6) as clients:
        replies = [clients.submit(post, url, photos[0])]
        while not sizes:
            time.sleep(0.01)
        replies += [clients.submit(post, url, each) for each in photos[1:]]
        while not any(each.done() for each in replies):
            time.sleep(0.01)
        release.set()
        replies = [each.result() for each in replies]
    (refused,) = (each for each in replies if each.status_code != 200)
    assert (refused.status_code, refused.headers["Retry-After"], sizes) == (503, "1", [1, 4])
    for reply, score in zip(replies, expected, strict=True):
        assert reply is refused or reply.json()["score"] == pytest.approx(score, abs=1e-5)


def test_a_space_starts_from_its_own_files_and_sigterm_lets_a_request_finish(cli, hub, classifier):
    assert (
        cli("push", classifier, "owner/demo", "--space", "--private").result["space_url"].endswith("spaces/owner/demo")
    )
    space = hub.spaces["owner/demo"]
    assert space.private
    for name, content in space.files().items():
        Path("space", name).parent.mkdir(parents=True, exist_ok=True)
        Path("space", name).write_bytes(content)
    needed = Path("space/requirements.txt").read_text()
    assert ("gradio" in needed, "transformers" in needed, "pytest" in needed) == (True, True, False)
    Path("space/hf_vit_igpt/extras.py").write_text(Path("space/hf_vit_igpt/extras.py").read_text() + "print('carried')")
    environment = os.environ | {"GRADIO_SERVER_PORT": "0", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([sys.executable, "space/app.py"], stdout=subprocess.PIPE, text=True, env=environment) as app:
        try:
            assert app.stdout.readline() == "carried\n"
            url = app.stdout.readline().split()[-1]
            assert "test accuracy" in json.dumps(httpx.get(f"{url}/config", timeout=30).json())

            def slowly():
                yield PHOTO[:10]
                httpx.get(f"{url}/health")  # by now the server has this request too
                app.send_signal(signal.SIGTERM)
                time.sleep(0.5)
                yield PHOTO[10:]

            assert post(url, slowly()).json()["label"] == Predictor(classifier)(PHOTO).label
            assert app.wait(30) == 0
        finally:
            app.kill()


def test_without_the_extra_one_line_says_what_to_install(cli, classifier, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[serve] extra" in cli("serve", classifier, fails=True).error
