"""The page in a real browser. With SCREENSHOTS set to a folder, each test leaves an image of it there."""

import base64
import csv
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import serving
from tiny import noise_image

from hf_vit_igpt import Predictor, sample
from hf_vit_igpt.serve.limits import Limits

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),  # a camera that needs no consent
]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def visit(browser, request):
    @contextmanager
    def opened(folder, api_key=None, **options):
        login = {"http_credentials": {"username": "", "password": api_key}} if api_key else {}
        size, asked = {"width": 390, "height": 800}, []
        with serving(folder, api_key, **options) as url, browser.new_context(viewport=size, **login) as context:
            context.on("request", lambda each: asked.append(each.url))
            page = context.new_page()
            page.goto(url)
            expect(page.get_by_role("heading", name="my-model")).to_be_visible()
            try:
                yield page
            finally:
                if place := os.environ.get("SCREENSHOTS"):
                    page.screenshot(path=Path(place, f"{request.node.name}.png"), full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
            assert not [each for each in asked if not each.startswith((url, "data:", "blob:"))]

    noise_image(16, 24).save("photo.png")
    return opened


def upload(page, *files, place=0):
    page.get_by_role("tabpanel").locator("input[type=file]").nth(place).set_input_files(files or "photo.png")


def drop(page, file):
    """Whether the page kept the browser from leaving it for the file."""
    return page.locator(".picker").first.evaluate(
        """(box, [name, content]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([Uint8Array.from(atob(content), (each) => each.charCodeAt(0))], name));
            return !box.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
        }""",
        [file, base64.b64encode(Path(file).read_bytes()).decode()],
    )


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("tabpanel").get_by_role("link", name=name, exact=True).click()
    assert started.value.suggested_filename == name
    return started.value.path()


def download_json(page, name):
    return json.loads(download(page, name).read_text())


def press(page, button):
    page.get_by_role("tabpanel").get_by_role("button", name=button, exact=True).click()


def test_classes_and_files_keep_their_names_as_text(visit, classifier):
    name, file = "<img src=x onerror=document.title=1>${7*7}{{7}}", "=<b>bold.png"
    predictor = Predictor(classifier)
    predictor.model.config.id2label[0] = name
    shutil.copy("photo.png", file)
    Path("<b>broken.png").write_text("no image")
    with visit(classifier, api_key="secret", predictor=predictor) as page:
        upload(page, "photo.png", "<b>broken.png", file)
        expect(page.locator(".result")).to_have_count(2)
        expect(page.locator(".score-row").get_by_text(name, exact=True)).to_have_count(2)
        expect(page.locator(".picker").get_by_role("alert")).to_contain_text("<b>broken.png")
        expected = predictor("photo.png").to_dict() | {"class_names": [name, "dark"]}
        found = download_json(page, "photo.json")
        assert found.keys() == expected.keys()
        assert (found["path"], found["label"], found["class_names"]) == ("photo.png", expected["label"], [name, "dark"])
        table = csv.DictReader(download(page, "results.csv").read_text().splitlines())
        assert [row["path"] for row in table] == ["photo.png", f"'{file}"]
        assert not page.locator("img[src=x], .result b, .picker b").count()


def test_images_arrive_in_every_way_and_each_has_the_whole_limit(visit, segmenter):
    noise_image(16, 24).save("photo.tiff")
    pillow_heif.from_pillow(noise_image(16, 24)).save("photo.heic")
    many = [shutil.copy("photo.png", f"copy-{index}.png") for index in range(13)]
    limit = max(Path(name).stat().st_size for name in ("photo.png", "photo.tiff", "photo.heic"))
    with visit(segmenter, limits=Limits(max_bytes=limit)) as page:
        upload(page, "photo.tiff", "photo.heic", *many)
        expect(page.locator(".result")).to_have_count(15)
        assert page.locator(".thumbnails img").evaluate_all("all => all.every((image) => image.naturalWidth > 0)")
        assert drop(page, shutil.copy("photo.png", "dropped.png"))
        assert drop(page, shutil.copy("photo.png", "one-too-many.png"))
        expect(page.locator(".result")).to_have_count(17)
        expect(page.get_by_role("alert")).to_contain_text("16 images at a time")

        expected = Predictor(segmenter)("photo.png")
        assert np.array_equal(Image.open(download(page, "dropped.mask.png")), expected.mask)
        expect(page.locator(".result").nth(15).locator(".legend span")).to_have_text(list(expected.fractions))
        page.get_by_role("button", name="Remove photo.tiff").click()
        expect(page.get_by_role("link", name="one-too-many.json")).to_be_visible()


def test_the_threshold_decides_the_boxes(visit, detector):
    with visit(detector, threshold=1.0) as page:
        press(page, "Use the camera")
        press(page, "Take the photo")
        expect(page.locator(".result")).to_contain_text("No object")
        page.get_by_role("slider").fill("0")
        expect(page.locator(".result")).not_to_contain_text("No object")
        assert download_json(page, "camera-1.json")["threshold"] == 0
        page.get_by_role("spinbutton").fill("")  # stands for the server's own threshold
        expect(page.locator(".result")).to_contain_text("No object")


def test_a_restoration_shows_before_and_after(visit, restorer):
    with visit(restorer, restoration="sr2") as page:
        upload(page)
        expect(page.locator(".result figcaption")).to_have_text(["Before", "After"])
        expected = Predictor(restorer)("photo.png", restoration="sr2").image
        assert Image.open(download(page, "photo.image.png")).size == expected.size


def test_matches_come_from_an_uploaded_gallery(visit, matcher):
    noise_image(16, 24, 1).point(lambda value: value // 4).save("other.png")
    with visit(matcher) as page:
        upload(page)
        expect(page.get_by_role("alert")).to_contain_text("Gallery to search")
        upload(page, "other.png", "photo.png", place=1)
        assert download_json(page, "photo.json")["matches"][0]["index"] == 1
        expect(page.locator("figcaption")).to_contain_text(["The query", "1.00, photo.png", "other.png"])


def test_a_gallery_takes_the_place_of_the_task(visit, classifier, shades):
    with visit(classifier, gallery=shades / "test", top_k=3) as page:
        upload(page)
        expect(page.locator(".result img")).to_have_count(4)
        expect(page.get_by_text("similar images")).to_be_visible()
    assert Predictor(classifier, gallery=shades / "test").describe().main_metric is None


def test_the_threshold_decides_what_is_anomalous(visit, anomaly_detector):
    with visit(anomaly_detector, threshold=1e6) as page:
        upload(page)
        expect(page.locator(".result")).to_contain_text("Result: good")
        page.get_by_label("Threshold").fill("0")
        expect(page.get_by_role("alert")).to_contain_text("over the threshold of 0")
        assert download_json(page, "photo.json")["is_anomalous"]


def test_an_igpt_generates_completes_and_scores(visit, next_pixel_model):
    captions = "[role=tabpanel]:visible .result figcaption"
    with visit(next_pixel_model) as page:
        press(page, "Generate")
        expect(page.locator(captions)).to_have_text(["bright", "dark"] * 2)
        first_title = page.locator(".result h3").inner_text()
        page.get_by_role("tabpanel").get_by_role("radio", name="dark").click()
        press(page, "Generate")
        expect(page.locator(captions)).to_have_text(["dark"] * 4)
        assert page.locator(".result h3").inner_text() != first_title  # which gives the seed

        page.get_by_role("tab", name="Complete").click()
        upload(page)
        expect(page.get_by_role("tabpanel").locator("img")).to_be_visible()
        press(page, "Complete")
        expect(page.locator(captions)).to_have_text(["Original", "Kept", *(f"Sample {n}" for n in range(1, 5))])

        page.get_by_role("tab", name="Predict").click()
        upload(page)
        bits = Predictor(next_pixel_model)("photo.png").to_dict()["bits_per_pixel"]
        expect(page.get_by_text("Bits per pixel:")).to_contain_text(f"{bits:.4g}")


def test_exactly_the_painted_pixels_are_filled(visit, masked_pixel_model):
    noise_image(900, 600).save("photo.png")
    Path("broken.png").write_text("no image")
    with visit(masked_pixel_model) as page:
        upload(page, "broken.png")
        expect(page.get_by_role("alert")).to_contain_text("broken.png")
        upload(page)
        canvas = page.locator("canvas")
        expect(canvas).to_be_visible()
        press(page, "Inpaint")
        expect(page.get_by_role("alert")).to_contain_text("paint over")

        canvas.scroll_into_view_if_needed()
        box = canvas.bounding_box()
        cell = box["width"] / 8  # the model reads 8 by 8 pixels
        page.mouse.move(box["x"] + 2.5 * cell, box["y"] + 5.5 * cell)
        page.mouse.down()
        page.mouse.move(box["x"] + 4.5 * cell, box["y"] + 5.5 * cell)
        page.mouse.up()
        page.get_by_role("tabpanel").get_by_label("Seed").fill("7")
        press(page, "Inpaint")
        mask = np.zeros((8, 8), bool)
        mask[5, 2:5] = True
        expected = sample(masked_pixel_model, complete="photo.png", mask=mask, seed=7, num_images=4)
        assert np.array_equal(Image.open(download(page, "photo.samples.png")), expected.plot())


def test_a_gan_generates(visit, gan):
    with visit(gan) as page:
        press(page, "Generate")
        seed = download_json(page, "samples.json")["seed"]
        assert np.array_equal(Image.open(download(page, "samples.png")), sample(gan, seed=seed, num_images=4).plot())
