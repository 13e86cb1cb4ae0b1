"""Segmenting at the images' own resolution: the scale, the tiles, the cached crops, the scores and the report."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import noise_image, save_image, scrambled, vit_config, vit_processor
from torch.nn import functional as F
from transformers import pipeline

from hf_vit_igpt import (
    PatchViTForSemanticSegmentation,
    PatchViTImageProcessor,
    PatchViTModel,
    Predictor,
    evaluate,
    load_images,
    train,
)
from hf_vit_igpt.data.augmentation import Augmentation
from hf_vit_igpt.data.rows import TEACHER, TrainingRow, pack_probabilities
from hf_vit_igpt.models.errors import InputError
from hf_vit_igpt.models.mask_resizing import resize_and_argmax
from hf_vit_igpt.tasks.base import patch_budget
from hf_vit_igpt.tasks.segmentation.crops import ScaledExample
from hf_vit_igpt.tasks.segmentation.data import SegmentationData
from hf_vit_igpt.tasks.segmentation.resolution import (
    MAX_PATCHES,
    MaskSample,
    choose_resolution,
    choose_tile_size,
    measure_masks,
)
from hf_vit_igpt.training.token_cache import TokenCache


def lined_image(height, width, seed):
    """Bright lines of one pixel on dark noise, and their mask."""
    random = np.random.default_rng(seed)
    mask = np.zeros((height, width), np.uint8)
    mask[random.integers(height, size=2)] = 255
    mask[:, random.integers(width, size=2)] = 255
    image = mask[..., None] // 2 + random.integers(0, 60, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(image), mask


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    root = tmp_path_factory.mktemp("lines")
    for seed, (split, count) in enumerate((("train", 4), ("validation", 3))):
        for index in range(count):
            image, mask = lined_image(46, 61, (seed, index))
            save_image(root / split / "images" / f"{index}.png", image)
            save_image(root / split / "masks" / f"{index}.png", Image.fromarray(mask))
    return root


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    PatchViTModel(vit_config()).save_pretrained(folder)
    vit_processor().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def line_run(tmp_path_factory, lines, backbone):
    options = {"max_steps": 60, "learning_rate": 2e-2, "per_device_train_batch_size": 2, "image_scale": 1}
    return train("segmentation", lines, tmp_path_factory.mktemp("runs") / "lines", model=backbone, **options)


def tiled_segmenter(scale=1.0):
    config = vit_config(segmentation_head="unet", image_size=[40, 44], num_labels=2, mask_values=["0-127", "128-255"])
    return scrambled(PatchViTForSemanticSegmentation(config)), PatchViTImageProcessor((40, 44), scale=scale)


def test_lines_thinner_than_a_patch_are_found_and_lead_the_scores(line_run):
    scores = line_run.scores["validation"]
    assert scores["foreground_iou"] == scores["iou/foreground"] > 0.9
    assert line_run.summary()[0].startswith(f"Validation foreground iou {scores['foreground_iou']:.3f}")
    assert "at their own resolution" in (line_run.output_dir / "README.md").read_text()


def test_scores_from_cached_tokens_are_those_from_pixels(line_run):
    log = json.loads((line_run.output_dir / "trainer_state.json").read_text())["log_history"]
    cached = [entry["eval_foreground_iou"] for entry in log if "eval_foreground_iou" in entry]
    assert len(cached) == 4
    assert cached[-1] == pytest.approx(line_run.scores["validation"]["foreground_iou"], abs=0.01)


def test_a_larger_image_is_read_in_tiles_and_its_background_stays_untinted(line_run):
    image, truth = lined_image(101, 150, seed=9)
    result = Predictor(line_run)(image)
    assert (result.mask == (truth > 0)).mean() > 0.99
    is_tinted = (np.asarray(result.plot())[:101, :150] != np.asarray(image)).any(-1)
    assert np.array_equal(is_tinted, result.mask == 1)


def test_max_patches_shrinks_only_what_is_over_it(line_run, segmenter):
    image, _ = lined_image(80, 80, seed=9)
    predictor = Predictor(line_run)
    assert np.array_equal(predictor(image, max_patches=400).mask, predictor(image).mask)
    assert not np.array_equal(predictor(image, max_patches=100).mask, predictor(image).mask)
    with pytest.raises(InputError, match="max_patches does not apply"):
        Predictor(segmenter)(image, max_patches=100)


@pytest.mark.parametrize(("scale", "size"), [(1, (5, 70)), (1, (90, 50)), (0.6, (131, 97)), (2.5, (30, 41))])
def test_the_pipeline_gives_the_mask_that_predict_does(scale, size):
    model, processor = tiled_segmenter(scale)
    image = noise_image(*size)
    parts = pipeline("image-segmentation", model, image_processor=processor, device="cpu")(image)
    mask = Predictor(model, processor=processor)(image).mask
    assert np.array_equal(np.asarray(parts[-1]["mask"]) > 0, mask == mask.max())


@pytest.mark.parametrize("size", [(13, 9), (40, 31), (5, 4), (1, 1)], ids=str)
def test_logits_in_bands_give_the_mask_of_the_whole(size):
    logits = torch.randn(4, 13, 9)
    found = resize_and_argmax(logits.split([1, 5, 1, 6], dim=1), 13, out=torch.empty(size, dtype=torch.uint8))
    assert torch.equal(found.long(), F.interpolate(logits[None], size, mode="bilinear")[0].argmax(0))


def test_a_crops_tokens_pixels_and_labels_lie_at_one_place(lines):
    model, processor = tiled_segmenter()
    task_data = SegmentationData(model.config, processor, Augmentation(horizontal_flip=0.5, vertical_flip=0.5))
    task_data.token_cache = TokenCache(model.vit, processor, layers=[0])
    model.vit.embeddings.positions.data.zero_()  # a token of layer 0 then depends on its own patch alone
    data = load_images(lines)["train"]
    masks = [torch.tensor(np.array(mask)) > 0 for mask in data["mask"]]
    data = data.add_column(TEACHER, [pack_probabilities(torch.stack([~mask, mask]).float()) for mask in masks])
    batch = task_data.collate([task_data.rows(data)[TrainingRow(0, epoch, epoch % 4, 1)] for epoch in range(12)])

    expected = model.vit.embeddings.patchify(batch["pixel_values"]).permute(0, 2, 3, 1)
    torch.testing.assert_close(batch["cached_tokens"][:, 0].float(), expected, atol=0.05, rtol=0.02)
    assert torch.equal(batch["pixel_values"][:, 0] > -0.2, batch["labels"] == 1)
    assert torch.equal(batch[TEACHER][:, 1] == 1, batch["labels"] == 1)


def test_crops_favour_a_rare_class_and_avoid_unlabelled_parts():
    mask = torch.zeros(100, 200, dtype=torch.long)
    mask[:, 100:] = 255
    mask[:10, :10] = 1  # a hundredth of the labelled pixels
    scaled = ScaledExample(torch.zeros(1, 100, 200), mask, patch_size=10, ignored=255)
    drawn = torch.stack([mask[scaled.draw_point()] for _ in range(600)])
    assert 0.04 < (drawn == 1).float().mean() < 0.16
    assert 255 not in drawn


def test_the_thinnest_class_is_measured(lines):
    model, processor = tiled_segmenter()
    sample = measure_masks(SegmentationData(model.config, processor), load_images(lines)["train"])
    assert sample.thickness == pytest.approx(1, abs=0.3)


PHOTOS = [(3000, 4000), (4000, 3000), (600, 800), (2000, 3000), (3000, 3000)]


@pytest.mark.parametrize(
    ("sizes", "thickness", "num_images", "scale", "max_patches"),
    [
        pytest.param([(360, 480)], 100, 400, 1, MAX_PATCHES, id="within the budget"),
        pytest.param([(56, 56)], 10, 400, 4, MAX_PATCHES, id="tiny"),
        pytest.param([(896, 896)], 200, 5000, 0.25, MAX_PATCHES, id="thousands, with large objects"),
        pytest.param([(896, 896)], 3, 5000, 1, MAX_PATCHES, id="thousands, with thin ones"),
        pytest.param([(4000, 4000)], 16, 50, 0.5, MAX_PATCHES, id="scans"),
        pytest.param(PHOTOS, 300, 1000, 1, 400, id="photos of mixed sizes"),
        pytest.param(PHOTOS, 4, 1000, 1, MAX_PATCHES, id="cracks in such photos"),
    ],
)
def test_images_shrink_only_past_the_budget_and_as_far_as_their_masks_allow(
    sizes, thickness, num_images, scale, max_patches
):
    sample = MaskSample(sizes=sizes, thickness=thickness, relative_thickness=thickness / sizes[0][0])
    resolution = choose_resolution(sample, num_images, patch_size=14, is_pretrained=True)
    assert (resolution.image_scale, resolution.max_patches) == (pytest.approx(scale), max_patches)


def test_a_tile_is_the_whole_of_a_small_image_and_a_part_of_a_large_one():
    assert choose_tile_size([(360, 480)], 14, 0.125, is_pretrained=True) == (364, 490)
    for size in ((5000, 5000), (10, 9000)):
        height, width = choose_tile_size([size], 14, 0.125, is_pretrained=True)
        assert 24 <= height * width / 14**2 <= 2048


def test_the_report_ranks_the_image_with_a_wrong_mask_first(line_run, lines):
    for index in range(3):
        image, mask = lined_image(46, 61, (1, index))
        save_image(Path(f"data/images/{index}.png"), image)
        save_image(Path(f"data/masks/{index}.png"), Image.fromarray(mask[::-1] if index == 1 else mask))
    scores = evaluate(line_run, "data", report_dir="report")
    ranked = list(csv.DictReader(Path("report/worst_images.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert ranked[0]["file"] == "images/1.png"
    assert sum(float(row["iou_lost"]) for row in ranked) == pytest.approx(1 - scores["foreground_iou"], abs=1e-3)
    assert "images/1.png" in Path("report/report.html").read_text()
    assert Image.open("report/worst_images.png").height > 400


def test_a_segmenter_keeps_its_head_and_its_scale(line_run, lines, boxes):
    again = train("segmentation", lines, model=line_run, max_steps=1)
    assert again.processor.to_dict() == line_run.processor.to_dict()
    released = PatchViTForSemanticSegmentation(vit_config())
    run = train("segmentation", boxes, model=released, processor=vit_processor(), max_steps=1)
    assert (run.model.config.segmentation_head, run.processor.output_size) == ("conv", (8, 8))
    with pytest.raises(InputError, match="does not go with image_size"):
        train("segmentation", boxes, model="vit-nano", image_size=16, image_scale=2, max_steps=1)


def test_a_classifier_that_starts_from_a_segmenter_reads_one_size(line_run, shades):
    run = train("classification", shades, model=line_run, method="head")
    assert run.processor.output_size is not None


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "min_crop_area": 0.5}], ids=["cached", "lora"])
def test_images_of_mixed_sizes_train_and_resume(backbone, options):
    for index in range(5):
        image, mask = lined_image(20 + 9 * index, 50 - 8 * index, index)
        split = "train" if index < 3 else "validation"
        save_image(Path(f"data/{split}/images/{index}.png"), image)
        save_image(Path(f"data/{split}/masks/{index}.png"), Image.fromarray(mask))
    settings = {"model": backbone, "max_steps": 2, "save_steps": 1, "image_scale": 1, **options}
    whole = train("segmentation", "data", "run", **settings)
    resumed = train("segmentation", "data", "resumed", resume_from_checkpoint="run/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize(("options", "is_shrunk"), [({}, True), ({"image_scale": 1}, False)])
def test_a_time_limit_lowers_only_a_scale_that_was_not_given(lines, backbone, monkeypatch, options, is_shrunk):
    monkeypatch.setattr(patch_budget, "_time_backbone", lambda model, size: 1000)
    monkeypatch.setattr(patch_budget, "_MIN_PATCHES", 16)
    run = train("segmentation", lines, model=backbone, time_limit=100, max_steps=1, **options)
    assert (run.processor.scale < 0.5) == is_shrunk
