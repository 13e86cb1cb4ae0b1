"""Distillation, and pre-training on unlabelled images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import concatenate_datasets
from PIL import Image
from tiny import BLOCKS, assert_same_weights, noise_image, save_image

from hf_vit_igpt import InputError, PatchViTModel, Predictor, evaluate, load_images, sample, train
from hf_vit_igpt.data.augmentation import Augmentation
from hf_vit_igpt.data.rows import TEACHER, TrainingRow, pack_probabilities, unpack_probabilities
from hf_vit_igpt.tasks import CLASSIFICATION, SEGMENTATION
from hf_vit_igpt.training.distillation import Teacher, add_unlabelled_images

STUDENT = {"model": "vit-nano", **BLOCKS, "learning_rate": 5e-3, "max_steps": 40, "eval_steps": 20}


def saved_resnet(names):
    """A stock classifier, which by its weights tells dark from bright and gives the first name to the dark."""
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], id2label=dict(enumerate(names)))
    model, processor = (
        hf.ResNetForImageClassification(config).eval(),
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}),
    )
    photos = [noise_image(low=low, high=low + 80) for low in (0, 170)]
    with torch.no_grad():
        dark, bright = model.resnet(**processor(photos, return_tensors="pt")).pooler_output.flatten(1)
        direction, layer = 20 * (dark - bright) / (dark - bright).square().sum(), model.classifier[1]
        layer.weight.zero_(), layer.bias.zero_()
        layer.weight[0], layer.bias[0] = direction, -direction @ (dark + bright) / 2
    model.save_pretrained("resnet"), processor.save_pretrained("resnet")
    return model, processor


def test_a_stock_teacher_has_its_own_preprocessing_and_order_of_classes(shades, classifier):
    (model, processor), data = saved_resnet(["dark", "bright"]), load_images(shades)["test"]
    student = Predictor(classifier).model.config
    soft_labels = Teacher.load("resnet", CLASSIFICATION, None).add_soft_labels(data, student)
    expected = model(**processor(data["image"][:], return_tensors="pt")).logits.softmax(1).flip(1)
    assert student.class_names == ["bright", "dark"]
    torch.testing.assert_close(
        torch.stack([*map(unpack_probabilities, soft_labels[TEACHER])]), expected, atol=0.003, rtol=0
    )


def test_the_student_learns_the_unlabelled_images_from_its_teacher(shades):
    saved_resnet(["bright", "dark"])  # it is always wrong, so its part in the result is plain
    for name in ("dark", "bright"):
        for index in range(2):
            save_image(Path("few", name, f"{index}.png"), Image.open(shades / "test" / name / f"{index}.png"))
    options = STUDENT | {"validation_fraction": 0, "eval_steps": None}
    alone = train("classification", "few", **options)
    distilled = train("classification", "few", teacher="resnet", unlabelled_data=shades / "train", **options)
    assert [evaluate(run, shades / "test")["accuracy"] for run in (alone, distilled)] == [1, 0]


def test_a_time_limit_cuts_the_unlabelled_images_short_and_no_others(shades, classifier):
    teacher, images = Teacher.load(classifier, CLASSIFICATION, None), load_images(shades)["train"]
    assert [
        len(teacher.add_soft_labels(images, teacher.model.config, num_required=needed, max_seconds=0))
        for needed in (3, 20)
    ] == [16, 32]


def test_unlabelled_copies_of_the_datas_own_images_are_left_out(shades):
    splits = load_images(shades)
    splits["test"].to_parquet("test.parquet")  # which holds the files' bytes, and not their paths
    splits["test"] = load_images("test.parquet", validation_fraction=0).popitem()[1]
    shutil.copytree(shades / "test", "more/a"), shutil.copytree(shades / "train", "more/b")
    save_image(Path("more/new.png"), noise_image(seed=77))
    assert len(add_unlabelled_images(splits, "more", skip_bad_images=False)) == len(splits["train"]) + 1


@pytest.mark.parametrize(
    "student",
    [
        STUDENT | {"mixup_alpha": 0.4, "max_steps": 4, "eval_steps": 2},
        {"model": "igpt-nano", "max_steps": 4, "eval_steps": 2},
    ],
)
def test_a_distilled_run_resumes_exactly(shades, classifier, student):
    for index in range(5):
        save_image(Path("more", f"{index}.png"), noise_image(seed=index))
    options = student | {"teacher": classifier, "unlabelled_data": "more", "class_weights": ["balanced"]}
    whole = train("classification", shades, "whole", **options)
    resumed = train("classification", shades, "resumed", resume_from_checkpoint="whole/checkpoint-2")
    assert_same_weights(resumed.model, whole.model)
    assert str(classifier) not in Path("whole/README.md").read_text()
    with pytest.raises(InputError, match=r"its teacher was .* now other"):
        train("classification", shades, "whole", resume_from_checkpoint=True, teacher="other")


def test_a_teachers_map_follows_the_crop_and_the_flip(boxes, segmenter):
    predictor, data = Predictor(segmenter), load_images(boxes)["train"]
    masks = torch.tensor(np.stack(data["mask"][:])).long()
    data = data.add_column(TEACHER, [pack_probabilities(torch.stack([mask == 0, mask == 1]).float()) for mask in masks])
    augmentation = Augmentation(min_crop_area=0.3, horizontal_flip=0.5, vertical_flip=0.5, random_shift=2)
    learning = SEGMENTATION.data(predictor.model.config, predictor.processor, augmentation)
    batch = learning.collate([learning.rows(data)[TrainingRow(0, 0, row, 1)] for row in range(8)])
    assert torch.equal(batch[TEACHER][:, 1] == 1, batch["labels"] == 1)


def test_a_segmenter_learns_from_a_teacher_alone(boxes, segmenter):
    splits = load_images(boxes)
    blank = splits["train"].select([0]).map(lambda _: {"mask": Image.new("L", (24, 20), 255)})
    data = {
        "train": concatenate_datasets([blank, splits["validation"].select([0])]),
        "validation": splits["validation"].select(range(1, 5)),
    }
    options = STUDENT | {
        "image_size": 16,
        "class_names": ["ground", "box"],
        "class_weights": ["balanced"],
        "max_steps": 60,
    }
    run = train("segmentation", data, teacher=segmenter, unlabelled_data=boxes / "train/images", **options)
    assert run.scores["validation"]["mean_iou"] > 0.7


def test_a_teacher_that_does_not_fit_gets_one_line_before_any_training(cli, shades, segmenter, classifier):
    saved_resnet(["dark", "grey"])
    PatchViTModel.from_pretrained(classifier).save_pretrained("backbone")
    Predictor(classifier).processor.save_pretrained("backbone")
    hf.BertConfig().save_pretrained("text")
    command = ("train", "classification", "--model", "vit-nano", "--data", shades, "--output_dir", "run")
    for flags, message in (
        (("--teacher", "resnet"), "the teacher has other classes"),
        (("--teacher", segmenter), "is for segmentation"),
        (("--teacher", "backbone"), "no trained head"),
        (("--teacher", "text"), "no head for classification"),
        (("--model", "text"), "'bert' model"),
        (("--unlabelled_data", shades), "needs a teacher"),
    ):
        assert message in cli(*command, *flags, fails=True).error
    assert not Path("run").exists()


def test_a_masked_autoencoder_rebuilds_images_and_starts_other_tasks(shades, boxes, autoencoder):
    result = Predictor(autoencoder)(shades / "test/bright/0.png")
    assert result.masked_mse < 0.3  # an image's brightness is most of the variance of 1
    assert np.asarray(result.image).mean() > 150
    assert Image.open(autoencoder / "samples.png").width > 6 * 64
    assert len(sample(autoencoder, complete=[noise_image()], num_images=2).images) == 2
    frozen = {"model": autoencoder, "max_steps": 1, "freeze_backbone": True}
    backbone = PatchViTModel.from_pretrained(autoencoder)
    assert_same_weights(train("classification", shades, **frozen).model.vit, backbone)
    # A segmenter chooses its own tile, and interpolates the positions to it.
    assert_same_weights(train("segmentation", boxes, **frozen).model.vit.blocks, backbone.blocks)
    assert train("masked-patch", shades, model=autoencoder, image_size=12, num_channels=1, max_steps=1).scores["test"]
