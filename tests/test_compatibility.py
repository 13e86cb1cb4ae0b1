"""The run folders that a release wrote resume, are scored on their own split, and can be replaced."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from saved_formats import FIXTURES
from tiny import assert_same_scores, noise_image, save_image, write_class_folders

from hf_vit_igpt import InputError, evaluate, load_images, train
from hf_vit_igpt.data.image_keys import image_keys
from hf_vit_igpt.data.split_record import SplitRecord
from hf_vit_igpt.outputs.ownership import RECIPE_HEADING


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*/run")), ids=lambda path: path.parent.name)
@pytest.mark.parametrize("flags", [("--config", "run/recipe.yaml"), ("--data", "data")], ids=["recipe", "read back"])
def test_a_saved_recipe_and_checkpoint_resume_to_the_same_end(cli, folder, flags):
    shutil.copytree(folder, "run")
    write_class_folders(Path("data"), 10)
    cli("train", "classification", *flags, "--output_dir", "run", "--resume_from_checkpoint")
    ended, expected = load_file("run/model.safetensors"), load_file("run/expected.safetensors")
    for weights in (ended, expected):  # the keys' bias has no effect, so Adam moves it by rounding noise alone
        weights["vit.blocks.0.attention.qkv.bias"][8:16] = 0
    ended = {name: ended[name] for name in expected}  # the out-of-distribution detector was in the config
    torch.testing.assert_close(ended, expected, atol=1e-4, rtol=0)


def test_an_old_checkpoint_keeps_its_grouped_split_when_images_are_added():
    shutil.copytree(FIXTURES / "format-2" / "run", "run")
    data = write_class_folders(Path("data"), 10)
    validation = load_images(data, group_by=r"(\d)\.png", validation_fraction=0.3)["validation"]
    validation_keys = set(image_keys(validation))
    for index in range(10, 20):  # one more image for each group
        save_image(data / "dark" / f"{index}.png", noise_image(seed=index, high=80))
    train("classification", data, "run", resume_from_checkpoint=True)
    record = SplitRecord.load(Path("run"), {})
    assert validation_keys < set(record.validation_keys)
    assert np.bincount(record.validation_groups).tolist() == [3, 3, 3]


def test_an_old_model_is_scored_on_the_images_that_its_run_held_out():
    shutil.copytree(FIXTURES / "format-2" / "finished", "run")
    data = write_class_folders(Path("data"), 10)
    expected = json.loads(Path("run/results.json").read_text())["validation"]
    assert_same_scores(evaluate("run", data, split="validation"), expected)
    Path("run/validation_split.safetensors").unlink()
    with pytest.raises(InputError, match="trained on are unknown"):
        evaluate("run", data, split="validation")


def test_a_checkpoint_without_a_record_is_scored_on_the_split_of_load_images():
    data = write_class_folders(Path("data"), 10)
    checkpoint = FIXTURES / "format-1" / "run" / "checkpoint-2"
    expected = evaluate(checkpoint, {"test": load_images(data)["validation"]})
    assert evaluate(checkpoint, data, split="validation")["log_loss"] == pytest.approx(expected["log_loss"])


def test_an_old_recipe_with_its_own_schedule_still_trains_every_block_and_nothing_else(cli, shades, backbone):
    settings = {"model": str(backbone), "learning_rate": 5e-3, "layer_decay": 0.8, "max_steps": 1}
    Path("old.yaml").write_text(f"{RECIPE_HEADING}\n{yaml.safe_dump(settings)}")
    cli("train", "classification", "--config", "old.yaml", "--data", shades, "--output_dir", "run")
    recipe = yaml.safe_load(Path("run/recipe.yaml").read_text())
    implied = {"frozen_blocks": 0, "refit_head": False, "calibrate": False, "head_learning_rate": 5e-3}
    assert recipe.items() >= (settings | implied).items()


def test_a_finished_run_without_a_manifest_is_replaced_and_the_users_files_stay(shades):
    shutil.copytree(FIXTURES / "format-1" / "models" / "PatchViTForImageClassification", "run")
    Path("run/results.json").write_text(json.dumps({"task": "classification", "train_seconds": 1.0}))
    for name in ("curves.png", "report/mistakes.png", "samples.png"):
        save_image(Path("run", name))
    small = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "max_steps": 1}
    run = train("classification", shades, "run", **small, overwrite_output_dir=True)
    assert json.loads(Path("run/results.json").read_text()) == run.scores
    assert Path("run/samples.png").exists()  # no classifier's run wrote one


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json"])
def test_a_later_format_is_refused(cli, name):
    shutil.copytree(FIXTURES / "format-1" / "models" / "PatchViTForImageClassification", "model")
    file = Path("model", name)
    file.write_text(file.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "upgrade hf-vit-igpt" in cli("predict", "model", "model/input.png", fails=True).error
