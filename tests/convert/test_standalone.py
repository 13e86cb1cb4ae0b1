"""The `predict.py` of an export, beside our own `predict`."""

import contextlib
import io
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
import torch
from cases import CASES
from PIL import Image
from tiny import detr_config, noise_image, save_image, scrambled, smooth_image, vit_config, vit_processor

import hf_vit_igpt as ours
from hf_vit_igpt import Predictor
from hf_vit_igpt.convert import standalone_predict
from hf_vit_igpt.convert.standalone import Exported
from hf_vit_igpt.convert.to_openvino import to_openvino
from hf_vit_igpt.models.base_processor import resize
from hf_vit_igpt.models.images import read_image

pytestmark = pytest.mark.usefixtures("one_openvino_core")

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
    """The lines that the script prints."""
    main = runpy.run_path("exported/predict.py")["main"]
    printed = io.StringIO()
    with mock.patch.object(sys, "argv", ["predict.py", *map(str, words)]), contextlib.redirect_stdout(printed):
        assert main() == status, printed.getvalue()
    return [json.loads(line) for line in printed.getvalue().splitlines()]


def run_alone(*words):
    return subprocess.run([sys.executable, "-c", ALONE, *map(str, words)], capture_output=True, text=True)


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
    planes = np.asarray(noise_image(9, 14), np.uint16).transpose(2, 0, 1) * 257
    tifffile.imwrite(folder / "planar.tif", planes, photometric="rgb", planarconfig="separate")
    return folder


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_the_script_prints_our_lines_with_only_numpy_pillow_and_the_runtime(cli, classifier, photos, target):
    cli("convert", classifier, "--to", target, "--output_dir", "exported")
    expected = cli("predict", classifier, photos).records
    assert_near(script(photos), expected)

    done = run_alone("exported/predict.py", photos)
    found = [json.loads(line) for line in done.stdout.splitlines()]
    planar = [each["path"] for each in expected].index(str(photos / "planar.tif"))
    assert "pip install tifffile" in found.pop(planar)["error"]
    del expected[planar]
    assert_near(found, expected)


def test_the_script_has_no_torch_to_fall_back_on():
    Path("other.py").write_text("import torch")
    assert "No module named 'torch'" in run_alone("other.py").stderr


def test_a_detectors_boxes_are_ours(cli, detector, photos):
    cli("convert", detector, "--to", "openvino", "--output_dir", "exported")
    assert_near(script(photos, "--threshold", 0.01), cli("predict", detector, photos, "--threshold", 0.01).records)


def test_anomaly_scores_and_heat_maps_are_ours(cli, anomaly_detector, parts):
    cli("convert", anomaly_detector, "--to", "onnx", "--output_dir", "exported")
    found = script(parts / "test")
    heatmaps = [np.asarray(Image.open(record["heatmap"]), float) for record in found]
    expected = cli("predict", anomaly_detector, parts / "test").records
    for record, own, heatmap in zip(found, expected, heatmaps, strict=True):
        assert (record["score"], record["is_anomalous"]) == (pytest.approx(own["score"], rel=0.02), own["is_anomalous"])
        np.testing.assert_allclose(heatmap, Image.open(own["heatmap"]), atol=3)


def test_a_tiled_segmenters_masks_and_overlays_are_ours(cli):
    config = vit_config(segmentation_head="unet", image_size=[12, 16], id2label={0: "background", 1: "a", 2: "b"})
    scrambled(ours.PatchViTForSemanticSegmentation(config)).save_pretrained("model")
    ours.PatchViTImageProcessor((12, 16), scale=1, max_pixels=900).save_pretrained("model")
    for height, width in ((7, 40), (25, 31), (50, 70)):  # padded, tiled, and shrunk to the budget
        save_image(Path(f"scans/{height}.png"), noise_image(height, width))
    cli("convert", "model", "--to", "onnx", "--output_dir", "exported")
    for found, expected in zip(script("scans"), Predictor("model")("scans"), strict=True):
        is_same = np.asarray(Image.open(found["mask"])) == expected.mask
        assert is_same.mean() > 0.995
        overlay = np.asarray(expected.plot())[: is_same.shape[0], : is_same.shape[1]]
        assert np.array_equal(np.asarray(Image.open(found["overlay"]))[is_same], overlay[is_same])


@pytest.fixture(scope="module")
def segmenter_export(segmenter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    ours.export(segmenter, folder, to="openvino")
    return folder


@pytest.fixture
def exported_segmenter(segmenter_export):
    shutil.copytree(segmenter_export, "exported")


@pytest.mark.usefixtures("exported_segmenter")
def test_masks_are_ours_and_either_command_replaces_the_others(cli, segmenter, photos):
    found = script(photos)
    masks = {each["mask"]: np.asarray(Image.open(each["mask"])) for each in found}
    assert_near(found, cli("predict", segmenter, photos).records)
    for file, mask in masks.items():
        assert (np.asarray(Image.open(file)) == mask).mean() > 0.98
    cli("predict", segmenter, photos, "--output_dir", "ours")
    script(photos, "--output_dir", "ours")


@pytest.mark.usefixtures("exported_segmenter")
@pytest.mark.parametrize("kind", ["file", "link", "dangling link"])
def test_a_users_file_is_never_replaced(photos, kind):
    script(photos / "deep.png")
    theirs = Path("predictions/small.overlay.png")
    if kind == "file":
        theirs.write_text("mine")
    else:
        theirs.symlink_to(Path("elsewhere.png").absolute())
    if kind == "link":
        theirs.write_text("mine")
    refused, replaced = script(photos / "small.png", photos / "deep.png", status=1)
    assert str(theirs) in refused["error"]
    assert "mask" in replaced
    assert not Path("predictions/small.mask.png").exists()
    assert not theirs.exists() if kind == "dangling link" else theirs.read_text() == "mine"


@pytest.mark.usefixtures("exported_segmenter")
def test_results_beside_the_inputs_are_no_inputs_unless_they_are_named(photos):
    first = script(photos, "--output_dir", photos)
    assert script(photos, "--output_dir", photos) == first
    refused, _ = script(photos / "small.png", photos / "small.mask.png", "--output_dir", photos, status=1)
    assert "replace the input" in refused["error"]


def test_a_task_that_names_no_kind_of_output_gets_the_graphs_outputs(tmp_path):
    model, processor = scrambled(ours.PatchViTForImageClassification(vit_config()), 0.1), vit_processor()
    (folder := tmp_path / "exported").mkdir()
    with torch.no_grad():
        exported = Exported(model, processor, []).eval()
        to_openvino(exported, folder)
        exported.write_settings(folder, "openvino", "counting", {"suffixes": {}})
        expected = model(**processor(save_image(tmp_path / "a.png"))).logits[0].tolist()
    assert script("a.png") == [{"path": "a.png", "logits": pytest.approx(expected, abs=1e-4)}]


def test_a_restoration_is_chosen_and_tiled(cli, restorer, photos):
    assert "--restoration" in cli("convert", restorer, "--to", "openvino", "--output_dir", "exported", fails=True).error
    flags = "--restoration", ours.IPTConfig.from_pretrained(restorer).restorations[0]
    cli("convert", restorer, "--to", "openvino", "--output_dir", "exported", *flags)
    expected = cli("predict", restorer, photos, *flags).records
    images = {each["output"]: np.asarray(Image.open(each["output"]), int) for each in expected}
    assert script(photos) == expected
    assert all(abs(np.asarray(Image.open(file)) - image).max() <= 2 for file, image in images.items())


def test_a_detector_keeps_each_images_shape(photos):
    model, processor = scrambled(ours.QueryDETRForObjectDetection(detr_config()), 0.1), ours.QueryDETRImageProcessor(48)
    ours.export(model, "exported", to="openvino", processor=processor)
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
        ours.PatchViTImageProcessor(8, num_channels=1, rescale_first=True, pixel_ranges={"integer": [9000, 50000]}),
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


@pytest.mark.parametrize("kind", ["palette", "full_color"])
def test_an_igpt_reads_transparency_as_in_the_package(kind):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 11, 4), np.uint8)
    pixels[:4, :, 3] = 0
    Image.fromarray(pixels).save("sprite.png")
    if kind == "palette":
        processor = ours.IGPTImageProcessor.fit([pixels], num_colors=5, size=4)
    else:
        processor = ours.IGPTImageProcessor(color_channels=4, size=4)
    settings = processor.to_dict() | {"has_alpha": True, "graph_size": None}
    with mock.patch.object(standalone_predict, "load_settings", return_value=settings):
        found = standalone_predict.encode(
            standalone_predict.resize_and_crop(standalone_predict.read_image("sprite.png"))
        )
    assert found["input_ids"].tolist() == processor("sprite.png")["input_ids"][0].tolist()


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
    assert result["relative_error"] > 1e-5  # the export itself refuses a large one
    assert [each["label"] for each in script(shades / "test")] == [
        each.label for each in Predictor(classifier)(shades / "test")
    ]


def test_a_users_own_script_stays(cli, classifier):
    Path("exported").mkdir()
    Path("exported/predict.py").write_text("# mine")
    assert "your own" in cli("convert", classifier, "--to", "openvino", "--output_dir", "exported").log
    assert Path("exported/predict.py").read_text() == "# mine"


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("size", [(20, 33), (90, 200), (61, 7)])
def test_the_script_resizes_bytes_as_pytorch_does(resample, size):
    pixels = read_image(noise_image(61, 150))
    np.testing.assert_array_equal(
        standalone_predict.resize(pixels.numpy(), *size, resample), resize(pixels, size, resample)
    )
