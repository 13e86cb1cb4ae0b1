"""A resumed run honours a flag or refuses it, and a refusal leaves the run as it was."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from tiny import noise_image, save_image, vit_config, vit_processor, write_class_folders

from hf_vit_igpt import InputError, PatchViTForImageClassification, evaluate, train
from hf_vit_igpt.data.split_record import SplitRecord

CUT = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 2, "max_steps": 4, "save_steps": 2}
RESUME = {"resume_from_checkpoint": "run/checkpoint-2"}


def read_recipe():
    return yaml.safe_load(Path("run/recipe.yaml").read_text())


def test_a_flag_that_cannot_take_effect_is_refused_and_not_recorded(shades):
    train("classification", shades, "run", **CUT, hub_private_repo=True)
    recipe = read_recipe()
    changes = {"learning_rate": 0.5, "weight_decay": 0.3, "frozen_blocks": 1, "validation_fraction": 0.4}
    changes |= {"split_seed": 1, "folds": 2}
    for name, value in changes.items():
        with pytest.raises(InputError, match=f"its {name} was"):
            train("classification", shades, "run", **RESUME, **{name: value})
    with pytest.raises(InputError, match="started from vit-nano, and not from vit-tiny"):
        train("classification", shades, "run", **RESUME, model="vit-tiny")
    with pytest.raises(ValueError, match="min_lr"):  # this one fails only as the checkpoint is loaded
        train("classification", shades, "run", **RESUME, lr_scheduler_type="cosine_with_min_lr")
    assert read_recipe() == recipe

    train("classification", shades, "run", **RESUME, model="run/checkpoint-2", split_seed=0, max_steps=5)
    assert read_recipe() == {**recipe, "split_seed": 0, "max_steps": 5}
    assert read_recipe()["hub_private_repo"]


def test_folds_are_read_back_and_never_start_from_the_checkpoint(shades):
    model = PatchViTForImageClassification(vit_config())
    options = {"max_steps": 4, "save_steps": 2, "folds": 2}
    start = {"model": model, "processor": vit_processor()}
    whole = train("classification", shades, "run", **start, **options)
    assert train("classification", shades, "run", **RESUME).scores["validation"] == whole.scores["validation"]
    Path("run/checkpoint-2/out_of_fold.safetensors").unlink()
    with pytest.raises(InputError, match="give it again as model"):
        train("classification", shades, "run", **RESUME)
    assert train("classification", shades, "run", **start, **RESUME).scores["validation"] == whole.scores["validation"]


def test_a_new_image_of_a_validation_group_is_not_trained_on():
    for name, low in (("dark", 0), ("bright", 170)):
        for patient in range(6):
            image = noise_image(seed=(low, patient), low=low, high=low + 80)
            save_image(Path(f"data/{name}/{name}{patient}_0.png"), image)
    options = {"group_by": r"(\w+)_\d", "validation_fraction": 0.34}
    train("classification", "data", "run", **CUT, **options)
    before = SplitRecord.load(Path("run"), {})

    for index, file in enumerate(sorted(Path("data").glob("*/*_0.png"))):
        save_image(file.with_name(file.name.replace("_0", "_1")), noise_image(seed=100 + index))
    train("classification", "data", "run", **RESUME)
    after = SplitRecord.load(Path("run"), {})
    assert (len(before.validation_keys), len(after.validation_keys)) == (4, 8)
    assert np.bincount(after.validation_groups).tolist() == [2, 2, 2, 2]


def test_a_deleted_folder_is_not_taken_for_a_hub_id(shades, classifier):
    shutil.copytree(classifier, "jane/smith")
    train("classification", shades, "run", model="jane/smith", max_steps=4, save_steps=2)
    shutil.rmtree("jane")
    train("classification", shades, "run", **RESUME)
    assert "smith" not in Path("run/README.md").read_text()


def test_a_run_does_not_replace_its_teacher(shades, classifier):
    shutil.copytree(classifier, "run")
    with pytest.raises(InputError, match="would replace its teacher"):
        train("classification", shades, "run", **CUT, teacher="run", overwrite_output_dir=True)


def test_a_record_without_training_images_cannot_vouch_for_other_data(classifier):
    shutil.copytree(classifier, "pushed")
    SplitRecord.load(classifier, {}).without_training_images().save(Path("pushed"))
    with pytest.raises(InputError, match="none of this model's validation images"):
        evaluate("pushed", write_class_folders(Path("other"), 20, seed=7), split="validation")
