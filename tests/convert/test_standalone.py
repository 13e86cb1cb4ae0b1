"""The `predict.py` of an export, beside our own `predict`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import CASES
from PIL import Image
from tiny import detr_config, noise_image, scrambled, smooth_image, vit_config

import hf_vit_igpt as ours
from hf_vit_igpt import Predictor
from hf_vit_igpt.convert import standalone_predict
from hf_vit_igpt.models.base_processor import resize
from hf_vit_igpt.models.images import read_image

# As if only the runtime, NumPy and Pillow were installed.
ALONE = """
import importlib.machinery, runpy, sys
class Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if path or name in {"numpy", "PIL", "onnxruntime", "openvino", *sys.stdlib_module_names} or name[0] == "_":
            return super().find_spec(name, path, target)
sys.meta_path[:] = [*(each for each in sys.meta_path if isinstance(each, type) and "Importer" in each.__name__), Finder]
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def script(*words, status=0):
    command = [sys.executable, "-c", ALONE, "exported/predict.py", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_near(found, expected, key=None):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for name in expected:
            assert_near(found[name], expected[name], name)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_near(*pair, key)
    else:
        assert found == pytest.approx(expected, abs=0.3 if key == "box" else 0.01)


@pytest.fixture
def photos():
    """As cameras and editors save them."""
    (folder := Path("photos")).mkdir()
    image, exif = smooth_image(0).convert("RGB").resize((37, 22)), Image.Exif()
    exif[0x0112] = 6
    image.save(folder / "turned.jpg", exif=exif)
    image.convert("P").save(folder / "palette.png")
    image.convert("CMYK").save(folder / "print.tif")
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(folder / "deep.png")
    image.putalpha(noise_image(22, 37).convert("L").resize(image.size))
    image.save(folder / "clear.png")
    noise_image(5, 6).save(folder / "small.png")
    return folder


@pytest.mark.parametrize(
    ("name", "target"),
    [("classifier", "onnx"), ("classifier", "openvino"), ("segmenter", "openvino"), ("detector", "openvino")],
)
def test_the_script_prints_our_lines(cli, request, photos, name, target):
    folder = request.getfixturevalue(name)
    cli("convert", folder, "--to", target, "--output_dir", "exported")
    flags = ["--threshold", 0.01] if name == "detector" else []
    expected = cli("predict", folder, photos, *flags).records
    masks = {each["mask"]: np.asarray(Image.open(each["mask"])) for each in expected if "mask" in each}
    assert_near(script(photos, *flags), expected)
    for file, mask in masks.items():
        assert (np.asarray(Image.open(file)) == mask).mean() > 0.98


def test_a_restoration_is_chosen_and_tiled(cli, restorer, photos):
    assert "--restoration" in cli("convert", restorer, "--to", "openvino", "--output_dir", "exported", fails=True).error
    flags = "--restoration", ours.IPTConfig.from_pretrained(restorer).restorations[0]
    cli("convert", restorer, "--to", "openvino", "--output_dir", "exported", *flags)
    expected = cli("predict", restorer, photos, *flags).records
    images = {each["output"]: np.asarray(Image.open(each["output"]), int) for each in expected}
    assert script(photos) == expected
    assert all(abs(np.asarray(Image.open(file)) - image).max() <= 2 for file, image in images.items())


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_a_detector_keeps_each_images_shape(photos, target):
    model, processor = scrambled(ours.QueryDETRForObjectDetection(detr_config()), 0.1), ours.QueryDETRImageProcessor(48)
    ours.export(model, "exported", to=target, processor=processor)
    expected = Predictor(model, processor=processor)(photos, threshold=0)
    for found, result in zip(script(photos, "--threshold", 0), expected, strict=True):
        assert [each["score"] for each in found["objects"]] == pytest.approx(result.scores.tolist(), abs=0.01)


@pytest.mark.parametrize(
    "processor",
    [
        ours.PatchViTImageProcessor(
            {"shortest_edge": 11}, do_center_crop=True, crop_size=8, round_crop=True, resample=3
        ),
        ours.PatchViTImageProcessor({"shortest_edge": 6}, do_center_crop=True, crop_size=8, image_mean=[0.1, 0.2, 0.3]),
        ours.PatchViTImageProcessor(8, num_channels=1, rescale_first=True),
    ],
)
def test_embeddings_follow_the_processor(photos, processor):
    model = scrambled(ours.PatchViTModel(vit_config(num_channels=processor.num_channels)), 0.1)
    ours.export(model, "exported", to="openvino", processor=processor)
    found = [each["embedding"] for each in script(photos)]
    np.testing.assert_allclose(found, Predictor(model, processor=processor).embed(photos), atol=0.01)


def test_an_igpt_classifier_gets_its_palette(photos):
    case = next(case for case in CASES if case.model_class is ours.IGPTForImageClassification)
    ours.export(model := scrambled(case.model(), 0.1), "exported", to="openvino", processor=case.processor())
    assert_near(script(photos), [each.to_dict() for each in Predictor(model, processor=case.processor())(photos)])


def test_a_gallery_is_ranked_and_a_bad_file_reported(cli, matcher, photos):
    cli("convert", matcher, "--to", "openvino", "--output_dir", "exported")
    Path("broken.jpg").write_text("no image")
    bad, good = script("broken.jpg", photos / "turned.jpg", "--gallery", photos, status=1)
    assert "broken.jpg" in bad["error"]
    expected = Predictor(matcher, gallery=photos)(photos / "turned.jpg").matches
    assert_near(*(sorted(each, key=lambda match: match["path"]) for each in (good["matches"], expected)))


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_int8_keeps_the_labels(cli, classifier, shades, target):
    result = cli("convert", classifier, "--to", target, "--output_dir", "exported", "--calibration_data", shades).result
    assert 1e-5 < result["relative_error"] < 0.1
    assert [each["label"] for each in script(shades / "test")] == [
        each.label for each in Predictor(classifier)(shades / "test")
    ]


def test_the_script_has_no_torch_to_fall_back_on():
    Path("exported").mkdir()
    Path("exported/predict.py").write_text("import torch")
    script(status=1)


def test_a_users_own_script_stays(cli, classifier):
    Path("exported").mkdir()
    Path("exported/predict.py").write_text("# mine")
    assert "your own" in cli("convert", classifier, "--to", "openvino", "--output_dir", "exported").log
    assert Path("exported/predict.py").read_text() == "# mine"


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("size", [(20, 33), (90, 200), (61, 7)])
def test_the_script_resizes_bytes_as_pytorch_does(monkeypatch, resample, size):
    monkeypatch.setattr(standalone_predict, "settings", lambda: {"resample": resample})
    pixels = read_image(noise_image(61, 150))
    np.testing.assert_array_equal(standalone_predict.resized(pixels.numpy(), *size), resize(pixels, size, resample))
