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
import tifffile
from PIL import Image
from serving import serving
from tiny import noise_image

from hf_vit_igpt import Predictor
from hf_vit_igpt.serve.limits import Limits
from hf_vit_igpt.serve.store import FileStore


def encoded(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PHOTO = encoded(noise_image(16, 12))


def post(url, content=PHOTO, **options):
    return httpx.post(f"{url}/predict", content=content, timeout=60, trust_env=False, **options)


def stalled_upload(url):
    client = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)
    client.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\nthe start")
    return client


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
    if task == "anomaly":
        heatmap = Image.open(io.BytesIO(base64.b64decode(answer.pop("heatmap"))), formats=["PNG"])
        np.testing.assert_allclose(heatmap, (100 * expected.heatmap).clip(max=255), atol=0.51)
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


def test_the_query_and_its_spec_follow_the_tasks_options(detector):
    with serving(detector, threshold=0.0) as url:
        (parameter,) = httpx.get(f"{url}/openapi.json").json()["paths"]["/predict"]["post"]["parameters"]
        assert parameter["name"] == "threshold"
        assert parameter["schema"].items() >= {"type": "number", "minimum": 0, "maximum": 1, "default": 0}.items()
        assert post(url).json() == Predictor(detector)(PHOTO, threshold=0).to_dict()
        assert post(url, params={"threshold": 1}).json() == Predictor(detector)(PHOTO, threshold=1).to_dict()
        for value in ("2", "nan", ""):
            assert post(url, params={"threshold": value}).status_code == 400


def test_an_igpt_without_classes_offers_no_option_for_them(next_pixel_model):
    predictor = Predictor(next_pixel_model)
    with_classes = {option.name for option in predictor.describe().sample_options}
    predictor.model.config.class_conditional = False
    assert with_classes - {option.name for option in predictor.describe().sample_options} == {"label", "guidance_scale"}


def test_bad_requests_get_a_reason_and_the_server_goes_on(classifier, shades):
    with serving(classifier, limits=Limits(max_bytes=5000, max_pixels=1000)) as url:
        for status, reason, reply in (
            (400, "empty", post(url, b"")),
            (400, "not in a format", post(url, str(shades / "test/dark/0.png").encode())),
            (400, "cannot read", post(url, PHOTO[:200])),
            (400, "named image", post(url, None, files={"photo": PHOTO})),
            (400, "top_k", post(url, params={"top_k": "many"})),
            (400, "threshold does not apply", post(url, params={"threshold": 0.5})),
            (400, "gallery does not apply", post(url, params={"gallery": str(shades)})),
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
        assert httpx.head(f"{url}/health").status_code == 200
        assert httpx.get(f"{url}/health").json()["classes"] == ["bright", "dark"]
        for path in ("", "docs", "openapi.json", "config", "gradio_api/info"):
            assert httpx.get(f"{url}/{path}").status_code == 401
            assert httpx.get(f"{url}/{path}", auth=("anyone", "sésame")).status_code == 200
        assert httpx.post(f"{url}/uploads?name=a.png", content=PHOTO).status_code == 401
        assert post(url, headers={"Authorization": "Bearer sesame"}).status_code == 401
        assert post(url, headers={"Authorization": "Bearer sésame".encode()}).status_code == 200


def test_no_request_reads_a_path_or_fetches_a_url(classifier, shades):
    with socket.create_server(("127.0.0.1", 0)) as decoy, serving(classifier) as url:
        for target in (shades / "test/dark/0.png", f"http://127.0.0.1:{decoy.getsockname()[1]}/a.png"):
            call = {"data": [[{"image": {"path": str(target), "meta": {"_type": "gradio.FileData"}}}]], "fn_index": 0}
            assert httpx.post(f"{url}/gradio_api/queue/join", json=call).status_code == 403
            assert httpx.post(f"{url}/gradio_api/run/handle", json=call).status_code == 404
            assert httpx.get(f"{url}/gradio_api/file={target}").status_code == 404
            assert httpx.get(f"{url}/gradio_api/proxy={target}").status_code == 404
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()


def test_the_page_takes_no_image_past_the_limits(masked_pixel_model):
    postscript = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n%%Page: 1 1\n"
    with serving(masked_pixel_model, limits=Limits(max_bytes=5000, max_pixels=1000)) as url:
        for content, status in ((PHOTO, 200), (encoded(Image.new("L", (40, 40))), 413), (postscript, 400)):
            reply = httpx.post(f"{url}/uploads", params={"name": "a.png", "model_view": True}, content=content)
            assert reply.status_code == status, reply.text
        # Gradio's own ways in, of which the second made a list as long as the request's `index`.
        for route in ("upload", "component_server"):
            assert httpx.post(f"{url}/gradio_api/{route}", files={"files": PHOTO}).status_code == 404
        assert httpx.post(f"{url}/gradio_api/queue/join", json={"data": ["x" * 2_000_000]}).status_code == 413


def test_a_stalled_upload_is_refused(classifier, monkeypatch):
    monkeypatch.setattr("hf_vit_igpt.serve.guard._MAX_STALL_SECONDS", 0.05)
    with serving(classifier) as url, stalled_upload(url) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 408")


def test_the_store_deletes_its_oldest_files_when_it_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_vit_igpt.serve.store._MAX_TOTAL_BYTES", 10)
    store = FileStore(tmp_path)
    ids = [store.add(bytes([index] * 4), "../name") for index in range(3)]
    assert [store.get(file_id) for file_id in ids] == [None, bytes([1] * 4), bytes([2] * 4)]
    assert {file.name for file in tmp_path.iterdir()} == set(ids[1:])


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


@pytest.mark.slow
def test_a_space_starts_from_its_own_files_and_sigterm_waits_only_for_live_requests(cli, hub, classifier):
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
    # The Space's own copy of the package, with a short wait at shutdown and no other end to a stalled upload.
    for name, old, new in (("running", "_SECONDS = 8", "_SECONDS = 3"), ("guard", "_SECONDS = 20", "_SECONDS = 900")):
        module = Path(f"space/hf_vit_igpt/serve/{name}.py")
        module.write_text(module.read_text().replace(old, new))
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
                time.sleep(0.3)
                yield PHOTO[10:]

            with stalled_upload(url):
                assert post(url, slowly()).json()["label"] == Predictor(classifier)(PHOTO).label
                assert app.wait(60) == 0
        finally:
            app.kill()


def test_without_the_extra_one_line_says_what_to_install(cli, classifier, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[serve] extra" in cli("serve", classifier, fails=True).error


def test_a_tiff_that_pillow_cannot_open_is_served_and_its_bands_are_limited(classifier):
    planes = np.array(noise_image(16, 12), np.float32).transpose(2, 0, 1) / 255
    tifffile.imwrite("float.tif", planes, photometric="rgb", planarconfig="separate")
    tifffile.imwrite("bands.tif", np.zeros((40, 16, 12), np.uint8), photometric="minisblack", planarconfig="separate")
    with serving(classifier, limits=Limits(max_pixels=200)) as url:
        assert post(url, Path("float.tif").read_bytes()).json()["top_k"] == Predictor(classifier)("float.tif").top_k
        assert post(url, Path("bands.tif").read_bytes()).status_code == 413
