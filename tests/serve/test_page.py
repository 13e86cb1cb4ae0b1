"""The page in a real browser. With SCREENSHOTS set to a folder, each test leaves an image of it there."""

import io
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import serving
from tiny import noise_image

from hf_vit_igpt import Predictor

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def visit(browser, request):
    @contextmanager
    def opened(folder, api_key=None, **options):
        login = {"http_credentials": {"username": "", "password": api_key}} if api_key else {}
        size, asked = {"width": 390, "height": 800}, []
        with serving(folder, api_key, **options) as url, browser.new_context(viewport=size, **login) as context:
            context.on("request", lambda each: asked.append(each.url))
            (page := context.new_page()).goto(url)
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


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=name).first.click()
    return started.value.path()


def test_classes_and_files_keep_their_names_as_text(visit, classifier):
    name, file = "<img src=x onerror=document.title=1>${7*7}{{7}}", "<b>bold.png"
    predictor = Predictor(classifier)
    predictor.model.config.id2label[0] = name
    shutil.copy("photo.png", file)
    Path("broken.png").write_text("no image")
    with visit(classifier, api_key="secret", predictor=predictor) as page:
        expect(page.get_by_text("test accuracy")).to_be_visible()
        upload(page, "photo.png", file, "broken.png")
        expect(page.locator(".result")).to_have_count(3)
        expect(page.locator(".score-row").get_by_text(name, exact=True)).to_have_count(2)
        expect(page.get_by_role("alert").last).to_contain_text("no image")
        assert (
            json.loads(download(page, "result.json").read_text()) == predictor(Path("photo.png").read_bytes()).to_dict()
        )
        assert not page.locator("img[src=x], .result b").count()


def test_a_mask_can_be_downloaded(visit, segmenter):
    with visit(segmenter) as page:
        upload(page)
        assert Image.open(download(page, "mask.png")).tobytes() == Predictor(segmenter)("photo.png").mask.tobytes()


def test_the_threshold_decides_the_boxes(visit, detector):
    with visit(detector, threshold=1.0) as page:
        upload(page)
        expect(page.locator(".result")).to_contain_text("No object")
        page.get_by_role("slider").fill("0")
        expect(page.locator(".result")).not_to_contain_text("No object")


def test_a_restoration_shows_before_and_after(visit, restorer):
    with visit(restorer, restoration="sr2") as page:
        upload(page)
        expect(page.locator(".result figcaption")).to_have_text(["Before", "After"])
        assert (
            Image.open(download(page, "image.png")).size
            == Predictor(restorer)("photo.png", restoration="sr2").image.size
        )


def test_matches_come_from_an_uploaded_gallery(visit, matcher):
    noise_image(16, 24, 1).point(lambda value: value // 4).save("other.png")
    with visit(matcher) as page:
        upload(page, "other.png", "photo.png", place=1)
        upload(page)
        assert json.loads(download(page, "result.json").read_text())["matches"][0]["index"] == 1


def test_an_igpt_generates_by_class_and_completes(visit, next_pixel_model):
    with visit(next_pixel_model) as page:
        page.get_by_label("Class", exact=True).first.click()
        page.get_by_role("option", name="dark").click()
        page.get_by_role("button", name="Generate").last.click()
        expect(page.get_by_role("link", name="samples.png")).to_be_visible()
        page.get_by_role("tab", name="Complete").click()
        upload(page)
        expect(page.get_by_role("tabpanel").locator("img")).to_be_visible()
        page.get_by_role("tabpanel").get_by_role("button", name="Complete").click()
        expect(page.get_by_role("tabpanel").get_by_role("link", name="samples.png")).to_be_visible()


def test_a_painted_region_is_filled(visit, masked_pixel_model):
    noise_image(200, 200, high=60).save("photo.png")
    with visit(masked_pixel_model) as page:
        for _ in range(30):  # the canvas drops a file that comes before it is ready, and gives no sign of being so
            shown = Image.open(io.BytesIO(page.locator("canvas").first.screenshot())).convert("L")
            if shown.getpixel((shown.width // 2, shown.height // 3)) < 100:
                break
            upload(page)
            page.wait_for_timeout(1500)
        page.get_by_role("button", name="Brush", exact=True).click()
        box = page.locator("canvas").first.bounding_box()
        page.mouse.move(left := box["x"] + box["width"] / 2, top := box["y"] + box["height"] / 2)
        page.mouse.down()
        page.mouse.move(left + 40, top + 40, steps=4)
        page.mouse.up()
        page.get_by_role("tabpanel").get_by_role("button", name="Inpaint").click()
        expect(page.locator(".result h3")).to_have_text("Samples")
        assert Image.open(download(page, "samples.png")).convert("L").getpixel((20, 20)) < 100  # of the upload


def test_a_gan_generates(visit, gan):
    with visit(gan) as page:
        page.get_by_role("tabpanel").get_by_role("button", name="Generate").click()
        assert Image.open(download(page, "samples.png")).format == "PNG"
