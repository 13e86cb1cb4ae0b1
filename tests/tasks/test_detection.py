"""The detection task, from augmentation to drawings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import detr_config
from torchvision.ops import box_convert, box_iou, masks_to_boxes
from transformers import pipeline

from hf_vit_igpt import (
    QueryDETRForObjectDetection,
    QueryDETRImageProcessor,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
)
from hf_vit_igpt.metrics.detection import AveragePrecision


def trainer_for(squares, size=(24, 32), fields=None, **settings):
    model = QueryDETRForObjectDetection(detr_config(num_labels=2, id2label={0: "red", 1: "green"}, **(fields or {})))
    args = VisionTrainingArguments("run", **settings)
    return VisionTrainer(model, args, None, load_images(squares)["train"], None, QueryDETRImageProcessor(size))


@pytest.mark.parametrize("size", [48, (60, 40)], ids=str)
def test_boxes_follow_the_augmentation(squares, size):
    trainer = trainer_for(squares, size, min_crop_area=0.5, horizontal_flip=0.5, vertical_flip=0.5)
    seen = set()
    for batch in trainer.get_train_dataloader():
        for pixels, is_real, labels in zip(batch["pixel_values"], batch["pixel_mask"], batch["labels"], strict=True):
            for label, *box in labels[labels[:, 0] >= 0].tolist():
                sides = torch.tensor([is_real[0].sum(), is_real[:, 0].sum()]).repeat(2)
                expected = masks_to_boxes(pixels[None, int(label)].cpu() > 0.5)[0] + torch.tensor([0, 0, 1, 1])
                found = box_convert(torch.tensor(box), "cxcywh", "xyxy") * sides
                torch.testing.assert_close(found, expected, atol=1.5, rtol=0)
                seen.add(tuple(box))
    assert len(seen) > 10


def test_the_backbone_has_its_own_rate_and_frozen_stages_stay(squares):
    settings = {
        "learning_rate": 1e-2,
        "backbone_learning_rate": 1e-4,
        "max_steps": 1,
        "warmup_steps": 0,
        "weight_decay": 0,
    }
    trainer = trainer_for(squares, fields={"num_frozen_stages": 1}, **settings)
    before = {name: values.clone() for name, values in trainer.model.state_dict().items()}
    trainer.train()
    moved = {name: (values - before[name]).abs().max() for name, values in trainer.model.state_dict().items()}
    # Adam's first step is as long as the rate.
    for part, rate in {"resnet.embedder": 0, "resnet.encoder": 1e-4, "encoder_blocks": 1e-2}.items():
        assert max(step for name, step in moved.items() if part in name) == pytest.approx(rate, rel=0.01)


def test_average_precision_on_a_case_worked_by_hand():
    references = [[[0, 0, 0, 10, 10, 0], [0, 20, 20, 30, 30, 0], [0, 50, 50, 90, 90, 1]], [[-100] * 6]]
    # By score: a hit, one inside the crowd that does not count, a miss on an empty image, then an overlap of 0.62.
    predictions = [
        [[0, 0, 0, 10, 10, 0.9], [0, 60, 60, 70, 70, 0.8], [0, 20, 20, 30, 26.2, 0.6]],
        [[0, 0, 0, 5, 5, 0.7]],
    ]
    scores = AveragePrecision(["seen", "absent"]).compute(predictions=predictions, references=references)
    loose, strict = (51 + 50 * 2 / 3) / 101, 51 / 101  # precision at 101 levels of recall
    mean = 0.3 * loose + 0.7 * strict
    assert scores == pytest.approx({"map": mean, "map_50": loose, "map_75": strict, "mar_100": 0.65, "ap/seen": mean})


def test_a_trained_detector_finds_the_squares(cli, detector, squares):
    scores = cli("evaluate", detector, "--data", squares, "--split", "validation").result
    assert scores["map_50"] > 0.9
    assert scores["map"] == pytest.approx(
        json.loads((detector / "results.json").read_text())["validation"]["map"], abs=1e-4
    )
    assert "object-detection" in (detector / "README.md").read_text()


def test_predicted_boxes_are_in_the_photos_pixels_and_drawn(cli, detector, squares):
    Image.open(squares / "images/val/1.png").resize((640, 240), Image.Resampling.NEAREST).save("photo.png")
    pixels = np.array(Image.open("photo.png"))
    record = cli("predict", detector, "photo.png", "--draw", "--output_dir", "out").result
    best = record["objects"][0]
    assert best["label"] == "green"
    assert box_iou(torch.tensor([best["box"]]), masks_to_boxes(torch.tensor(pixels[None, ..., 1] > 128))) > 0.6
    left, top, _, bottom = map(round, best["box"])
    assert (np.array(Image.open(record["drawing"])) != pixels)[(top + bottom) // 2, left : left + 2].any()

    piped = max(pipeline("object-detection", str(detector))("photo.png", threshold=0.5), key=lambda each: each["score"])
    assert (piped["label"], piped["score"]) == ("green", pytest.approx(best["score"], abs=1e-4))
    assert list(piped["box"].values()) == pytest.approx(best["box"], abs=1.1)


def test_an_empty_image_has_no_objects_and_nothing_is_drawn_unasked(cli, detector, squares):
    assert cli("predict", detector, squares / "images/val/0.png").result["objects"] == []
    assert not list(Path().rglob("*.png"))


def test_options_that_do_not_apply_say_so(cli, squares, shades, classifier, detector):
    start = "train", "detection", "--model", "detr-nano", "--output_dir", "run"
    assert "mixup_alpha" in cli(*start, "--data", squares, "--mixup_alpha", 0.2, fails=True).error
    assert "no boxes" in cli(*start, "--data", shades, fails=True).error
    photo = shades / "test/dark/0.png"
    assert "draw" in cli("predict", classifier, photo, "--draw", fails=True).error
    assert "int8 does not apply" in cli("predict", detector, photo, "--optimize", "int8", fails=True).error


def test_a_test_split_without_boxes_is_not_scored(cli, squares):
    shutil.copytree(squares, "data")
    for kind in ("images", "labels"):
        shutil.copytree(f"data/{kind}/val", f"data/{kind}/test")
    for file in Path("data/labels/test").iterdir():
        file.write_text("")
    options = "--model", "detr-nano", "--image_size", 32, "--max_steps", 1, "--output_dir", "run"
    scores = cli("train", "detection", "--data", "data", *options).result
    assert "map" in scores["validation"]
    assert "test" not in scores
