"""The default detector: its resolution, its tiles, its threshold and its report."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import vit_config
from torchvision.ops import box_convert, box_iou, masks_to_boxes
from transformers import pipeline

from hf_vit_igpt import (
    PatchViTForObjectDetection,
    PatchViTImageProcessor,
    PatchViTModel,
    Predictor,
    evaluate,
    export,
    load_images,
    optimize,
    train,
)
from hf_vit_igpt.data.augmentation import Augmentation
from hf_vit_igpt.data.rows import TrainingRow
from hf_vit_igpt.tasks.base import patch_budget
from hf_vit_igpt.tasks.detection import resolution
from hf_vit_igpt.tasks.detection.data import DetectionData
from hf_vit_igpt.training.token_cache import TokenCache


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    PatchViTModel(vit_config(image_size=16, patch_size=8)).save_pretrained(folder)
    PatchViTImageProcessor({"shortest_edge": 20}, do_center_crop=True, crop_size=16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vit_detector(tmp_path_factory, backbone, squares):
    folder = tmp_path_factory.mktemp("vit-detector")
    train("detection", squares, folder, model=backbone, image_size=[48, 64], max_steps=60, eval_steps=60)
    return folder


@pytest.fixture
def mosaic(squares):
    """Four of the images, and their squares' boxes."""
    images = [np.array(Image.open(squares / f"images/val/{number}.png")) for number in range(1, 5)]
    Image.fromarray(np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])).save("mosaic.png")
    boxes = masks_to_boxes(torch.tensor(np.stack(images).max(-1) > 128))
    return "mosaic.png", boxes + torch.tensor([[0, 0], [64, 0], [0, 48], [64, 48]]).repeat(1, 2)


def box_sizes(image_size, sides):
    image_side = np.sqrt(np.prod(image_size))
    return resolution.BoxSizes(
        image_sizes=np.array([image_size], float),
        sides=np.array(sides, float),
        image_sides=np.full(len(sides), image_side),
        labels=np.zeros(len(sides)),
    )


@pytest.mark.parametrize(
    ("image_size", "sides", "view_size", "has_tiles"),
    [
        ((480, 640), [38, 100], (378, 504), False),
        ((1920, 2560), [38, 100], (378, 504), True),
        ((3000, 4000), [2400, 2800], (182, 238), False),  # large objects need few patches
        ((480, 640), [6, 8], (378, 504), False),  # tiles would show little more
    ],
)
def test_the_boxes_decide_the_resolution(image_size, sides, view_size, has_tiles):
    sizes = box_sizes(image_size, sides)
    assert resolution.choose_view_size(sizes, patch_size=14, num_images=200) == view_size
    assert resolution.needs_tiles(sizes, view_size, patch_size=14) == has_tiles


def test_a_large_dataset_gets_fewer_patches_unless_its_boxes_are_small():
    assert resolution.choose_view_size(box_sizes((480, 640), [150, 200]), 14, num_images=1000) == (238, 322)
    assert resolution.choose_view_size(box_sizes((480, 640), [30, 40]), 14, num_images=1000) == (378, 504)


def test_a_time_limit_shrinks_the_view_and_adds_no_tiles(backbone, squares, monkeypatch):
    monkeypatch.setattr(patch_budget, "_time_backbone", lambda model, size: 1000)
    monkeypatch.setattr(patch_budget, "_MIN_PATCHES", 6)
    run = train("detection", squares, model=backbone, time_limit=100, max_steps=1)
    assert np.prod(run.model.config.patch_grid(*run.model.config.tile_size)) <= 9
    assert run.model.config.detection_tiles == "auto"


@pytest.mark.parametrize("is_cached", [False, True])
def test_boxes_and_tokens_follow_tiles_and_flips(squares, is_cached):
    config = vit_config(image_size=[24, 32], id2label={0: "red", 1: "green"}, num_labels=2, detection_tiles="always")
    model, processor = PatchViTForObjectDetection(config).eval(), PatchViTImageProcessor([24, 32], scale=0.75)
    data = DetectionData(config, processor, Augmentation(horizontal_flip=0.5, vertical_flip=0.5))
    if is_cached:
        data.token_cache = TokenCache(model.vit, processor, config.dense_layers)
    rows = data.rows(load_images(squares)["train"])
    batch = data.collate([rows[TrainingRow(seed=0, epoch=0, row=row, weight=1)] for row in range(8)])
    seen = set()
    for pixels, labels in zip(batch["pixel_values"], batch["labels"], strict=True):
        for label, *box in labels[labels[:, 0] >= 0].tolist():
            expected = masks_to_boxes(pixels[None, int(label)] > 0)[0] + torch.tensor([0, 0, 1, 1])
            found = box_convert(torch.tensor(box), "cxcywh", "xyxy") * torch.tensor([32, 24, 32, 24])
            torch.testing.assert_close(found, expected, atol=1, rtol=0)
            seen.add(tuple(box))
    assert len(seen) > 4
    if is_cached:
        from_pixels = model(batch["pixel_values"], batch["labels"])
        torch.testing.assert_close(model(**batch).logits, from_pixels.logits, atol=0.02, rtol=0)


def test_only_the_head_trains_and_its_threshold_is_saved(vit_detector, backbone, squares):
    results = json.loads((vit_detector / "results.json").read_text())
    assert min(results["validation"][name] for name in ("map_50", "precision", "recall")) > 0.9
    scores = evaluate(vit_detector, squares)
    for name in ("map", "precision", "recall", "threshold"):
        assert scores[name] == pytest.approx(results["validation"][name])
    predictor = Predictor(vit_detector)
    assert predictor.processor.threshold == results["threshold"] == predictor.describe().predict_options[0].default
    assert predictor(squares / "images/val/0.png").labels == []
    torch.testing.assert_close(
        predictor.model.vit.blocks.state_dict(), PatchViTModel.from_pretrained(backbone).blocks.state_dict()
    )


def test_the_report_counts_errors_and_names_the_worst_images(vit_detector, squares):
    processor = PatchViTImageProcessor.from_pretrained(vit_detector, threshold=1.0)
    evaluate(vit_detector, squares, processor=processor, report_dir="report")
    errors = json.loads(Path("report/errors.json").read_text())
    assert (errors["missed"], errors["correct"], errors["per_class"]["green"]["missed"]) == (5, 0, 3)
    assert "images/val/1.png" in Path("report/report.html").read_text()
    assert "images/val/0.png" not in Path("report/worst_images.csv").read_text()
    assert Path("report/worst_images.png").exists()


def test_a_wider_field_is_read_in_tiles_and_a_sharper_photo_whole(squares):
    """The neck's statistics are those of a dark image, which the dark tiles of a partly white one resemble."""
    torch.manual_seed(0)
    model = PatchViTForObjectDetection(vit_config(image_size=16, patch_size=8)).eval()
    dark = -torch.ones(1, 3, 16, 16)
    features = model.patch_features(model.vit.features(dark, model.config.dense_layers, norm=False)).flatten(1, 2)
    model.neck.fit_statistics(features.mean(1), features.var(1))
    large = -torch.ones(2, 3, 16, 100)
    large[1, ..., :13] = large[1, ..., 59:69] = large[1, ..., 88:] = 1
    tiles = model(large).tiles
    assert tiles.any(-1).sum(1).tolist() == [1, 7]
    model.config.detection_tiles = "never"
    assert model(large).tiles.shape == (2, 1, 4)


def test_tiles_find_the_objects_of_a_mosaic(vit_detector, mosaic):
    file, true_boxes = mosaic
    model = PatchViTForObjectDetection.from_pretrained(vit_detector, detection_tiles="always")
    found = Predictor(model, processor=PatchViTImageProcessor.from_pretrained(vit_detector))(file)
    assert box_iou(true_boxes, torch.tensor(found.boxes).float()).amax(1).min() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("detection_tiles", ["auto", "always"])
def test_every_way_to_run_the_model_gives_the_same_boxes(vit_detector, mosaic, squares, detection_tiles):
    file, _ = mosaic
    model = PatchViTForObjectDetection.from_pretrained(vit_detector, detection_tiles=detection_tiles)
    processor = PatchViTImageProcessor.from_pretrained(vit_detector, threshold=0.1)
    pipe = pipeline("object-detection", model, image_processor=processor)
    export(model, "exported", processor=processor)
    script = runpy.run_path("exported/predict.py")["predict"]
    for path in (squares / "images/val/1.png", file):
        expected = Predictor(model, processor=processor)(path)
        assert expected.labels
        piped = pipe(str(path), threshold=processor.threshold)
        np.testing.assert_allclose([list(each["box"].values()) for each in piped], expected.boxes, atol=1.01)
        exported = script(path)["objects"]
        assert [each["label"] for each in exported] == expected.labels
        np.testing.assert_allclose([each["box"] for each in exported], expected.boxes, atol=0.2)
    if detection_tiles == "always":
        optimized = Predictor(optimize(model), processor=processor)(file)
        np.testing.assert_allclose(optimized.boxes, expected.boxes, atol=0.1)


def test_training_on_tiles_says_so_and_resumes_with_lora(cli, backbone, squares):
    flags = "--model", backbone, "--data", squares, "--image_size", 32, "--image_scale", 0.75, "--lora_rank", 2
    first = cli("train", "detection", *flags, "--max_steps", 1, "--output_dir", "run")
    assert "0.75 times their own resolution, in tiles 32 pixels high" in first.log
    cli("train", "detection", "--data", squares, "--output_dir", "run", "--resume_from_checkpoint", "--max_steps", 2)
    predictor = Predictor("run")
    assert (predictor.model.config.detection_tiles, predictor.processor.scale) == ("always", 0.75)
    assert predictor.model.neck.token_mean.any()
