"""What a run takes over from the model or the checkpoint that it starts from."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from tiny import GAN, assert_same_weights, noise_image, save_image, vit_config, vit_processor, write_class_folders
from transformers import ResNetConfig, ResNetModel

from hf_vit_igpt import (
    InputError,
    PatchViTForImageClassification,
    PatchViTForSemanticSegmentation,
    PatchViTImageProcessor,
    Predictor,
    VisionTrainer,
    VisionTrainingArguments,
    evaluate,
    load_images,
    push,
    tasks,
    train,
)
from hf_vit_igpt.tasks.base.training import TaskResults
from hf_vit_igpt.tasks.classification.data import ClassificationData
from hf_vit_igpt.tasks.classification.training import ClassificationTraining
from hf_vit_igpt.tasks.gan import FeatureExtractor

SMALL = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1}
CUT = {**SMALL, "max_steps": 4, "save_steps": 2}
RESUME = {"resume_from_checkpoint": "run/checkpoint-2"}


def test_two_tasks_can_serve_one_class(shades, monkeypatch):
    second = replace(tasks.CLASSIFICATION, name="second", metrics={"macro_f1": True})
    monkeypatch.setattr(tasks, "TASKS", (*tasks.TASKS, second))
    train("second", shades, "run", **CUT)
    assert (evaluate("run", shades)["task"], Predictor("run/checkpoint-2").task) == ("second", "second")
    with pytest.raises(InputError, match="trained for the second task, not classification"):
        train("classification", shades, "run", **CUT, **RESUME)
    assert Predictor(train("classification", shades, model="run", max_steps=1)).task == "classification"
    with pytest.raises(InputError, match="does not fit the gan task"):
        VisionTrainer(PatchViTForImageClassification(vit_config()), task="gan")


@pytest.mark.parametrize(
    ("options", "epochs"), [({}, 14), ({"per_device_train_batch_size": 2}, 3), ({"gradient_accumulation_steps": 3}, 40)]
)
def test_default_epochs_follow_the_size_of_a_step(shades, classifier, options, epochs):
    """36 images, and at least 3 epochs and 40 steps."""
    train("classification", shades, "run", model=classifier, eval_strategy="no", save_strategy="no", **options)
    assert yaml.safe_load(Path("run/recipe.yaml").read_text())["num_train_epochs"] == epochs


@pytest.mark.parametrize(
    ("task", "options", "layer"),
    [
        ("classification", {"generative_loss_weight": 1.0, "calibrate": False}, "classifier"),
        ("next-pixel", {"class_conditional": True}, "class_embeddings"),
    ],
)
def test_new_classes_get_new_weights_whatever_else_is_new(shades, next_pixel_model, task, options, layer):
    start = train(task, shades, model=next_pixel_model, max_steps=2).model if task == "classification" else None
    start = Predictor(start or next_pixel_model, processor=Predictor(next_pixel_model).processor)
    shutil.copytree(shades / "train", "renamed")
    Path("renamed/dark").rename("renamed/night")
    for data, is_kept in ((shades, True), ("renamed", False)):
        run = train(task, data, model=start, max_steps=1, learning_rate=1e-30, **options)
        assert torch.equal(getattr(run.model, layer).weight, getattr(start.model, layer).weight) == is_kept


def test_segmentation_keeps_the_models_own_ignore_index(boxes):
    shutil.copytree(boxes, "data", ignore=shutil.ignore_patterns("*.json"))
    for file in Path("data").glob("*/masks/*.png"):
        Image.fromarray(np.minimum(Image.open(file), 7)).save(file)
    model = PatchViTForSemanticSegmentation(vit_config(semantic_loss_ignore_index=7))
    run = train("segmentation", "data", model=model, processor=vit_processor(), max_steps=1)
    assert run.model.config.class_names == ["0", "1"]


def test_a_gan_resumes_to_the_same_bits_with_its_crop_and_loads_its_features_once(classifier, monkeypatch):
    for index in range(20):
        save_image(Path(f"wide/{index}.png"), noise_image(8, 14, index))
    loads, load = [], FeatureExtractor.__init__
    monkeypatch.setattr(FeatureExtractor, "__init__", lambda *arguments: loads.append(1) or load(*arguments))
    options = {**GAN, "feature_model": str(classifier), "max_steps": 8, "eval_steps": 5, "steps_per_generator_step": 2}
    whole = train("gan", "wide", "run", **options)
    assert len(loads) == 1
    resumed = train("gan", "wide", "resumed", resume_from_checkpoint="run/checkpoint-5", **options)
    assert_same_weights(resumed.model, whole.model)
    assert resumed.processor.do_center_crop
    assert train("gan", "wide", model="run", image_size=8, max_steps=1).processor.do_center_crop


def test_a_gan_that_diverged_is_not_saved(shades, classifier):
    with pytest.raises(InputError, match="diverged"):
        train("gan", shades, "run", **GAN, feature_model=str(classifier), max_steps=12, learning_rate=30.0)
    assert not Path("run/config.json").exists()


def test_local_source_folders_are_not_published(hub, shades, squares, classifier):
    features, resnet = shutil.copytree(classifier, Path("secret-features").absolute()), "secret-resnet"
    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")).save_pretrained(
        resnet
    )
    shape = {"resnet_stem_size": 8, "resnet_sizes": [16], "resnet_depths": [1], "hidden_size": 16}
    pushing = {"max_steps": 1, "push_to_hub": True}
    gan = train("gan", shades, "gan", **GAN, feature_model=str(features), **pushing)
    train("detection", squares, "detr", model="detr-nano", **shape, resnet_weights=resnet, **pushing)
    gan.model.push_to_hub("owner/bare")
    shutil.copytree("gan", "old")  # as the first release wrote it
    config = Path("old/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"feature_model": str(features)}))
    push("old", "owner/old")

    published = [content for repo in hub.repos.values() for content in repo.files().values()]
    published += [
        Path(folder, name).read_bytes() for folder in ("gan", "detr") for name in ("config.json", "README.md")
    ]
    assert not [content for content in published if b"secret" in content]
    assert evaluate("gan", shades)["frechet_distance"] == pytest.approx(gan.scores["test"]["frechet_distance"], 1e-4)
    with pytest.raises(InputError, match="name one with feature_model"):
        evaluate("owner/gan", shades)


def test_resuming_refuses_what_changed_by_name():
    data = write_class_folders(Path("data"), 10)
    train("classification", data, "run", **CUT)
    for task, options, message in (
        ("classification", {"image_size": 16}, r"image_size was \[8, 8\], and is now 16"),
        ("classification", {"pooling": "mean"}, "another pooling"),
        ("segmentation", {}, "classification task, not segmentation"),
    ):
        with pytest.raises(InputError, match=message):
            train(task, data, "run", **CUT, **RESUME, **options)
    (data / "bright").rename(data / "sunny")
    with pytest.raises(InputError, match="lacks 'bright' and the data adds 'sunny'"):
        train("classification", data, "run", **CUT, **RESUME)


def test_the_trainer_refuses_other_classes_and_preprocessing(shades):
    def trainer(names, processor):
        model = PatchViTForImageClassification(vit_config(num_labels=2, id2label=dict(enumerate(names))))
        return VisionTrainer(
            model, VisionTrainingArguments("run", max_steps=2), None, load_images(shades)["train"], None, processor
        )

    trainer(["bright", "dark"], vit_processor()).train()
    with pytest.raises(InputError, match="their order was 'bright', 'dark'"):
        trainer(["dark", "bright"], vit_processor()).train(True)
    with pytest.raises(InputError, match="image_mean was"):
        trainer(["bright", "dark"], PatchViTImageProcessor(8, image_mean=0.1)).train(True)


def test_added_removed_and_renamed_images_never_move_a_trained_one_into_validation(monkeypatch, caplog):
    seen, collate = {True: set(), False: set()}, ClassificationData.collate

    def watched(self, examples):
        seen[examples[0].training].update(Path(example.image["path"]).read_bytes() for example in examples)
        return collate(self, examples)

    monkeypatch.setattr(ClassificationData, "collate", watched)
    monkeypatch.setattr(ClassificationTraining, "finalize", lambda *_: TaskResults())  # it reads training images too
    data = write_class_folders(Path("data"), 20)
    train("classification", data, "run", **CUT, validation_fraction=0.3)
    validated, seen[False] = seen[False], set()
    for index in range(3):
        save_image(data / "dark" / f"0{index}.png", noise_image(seed=99 + index, high=80))
    (data / "dark" / "7.png").rename(data / "dark" / "z.png")
    removed = (data / "bright" / "3.png").read_bytes()
    (data / "bright" / "3.png").unlink()
    train("classification", data, "run", **CUT, **RESUME, validation_fraction=0.3)
    assert "3 images were added and 1 removed" in caplog.text
    assert not seen[True] & seen[False]
    assert validated - {removed} <= seen[False]
