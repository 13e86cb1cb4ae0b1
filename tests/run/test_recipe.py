"""A flag changes one value, and defaults are decided once."""

import shutil
from pathlib import Path

import pytest
import yaml
from tiny import assert_same_weights, write_class_folders

from hf_vit_igpt import InputError, VisionTrainer, train
from hf_vit_igpt.run import fitting, folds


class StoppedError(Exception):
    pass


def stop(*_):
    raise StoppedError


def read_recipe(folder):
    return yaml.safe_load(Path(folder, "recipe.yaml").read_text())


@pytest.fixture
def recipe_of(monkeypatch, shades, backbone):
    """The recipe that a run saves before its first step."""

    def run(task="classification", model=backbone, **options):
        with pytest.raises(StoppedError):
            train(task, shades, "run", model=model, **options)
        return read_recipe("run")

    monkeypatch.setattr(fitting, "take_steps", stop)
    monkeypatch.setattr(folds, "take_steps", stop)
    return run


@pytest.mark.parametrize(("task", "model"), [("classification", None), ("next-pixel", "igpt-wave-nano")])
def test_giving_a_default_changes_nothing(recipe_of, backbone, task, model):
    options = {"task": task, "model": model or backbone} | ({"num_colors": 4} if model else {})
    default = recipe_of(**options)
    for name in default.keys() - {"model", "data", "num_colors"}:
        assert recipe_of(**options, **{name: default[name]}) == default, name
    if task == "classification":
        assert recipe_of(method="auto") == default


def test_none_turns_a_default_off(recipe_of):
    names = {"save_total_limit", "head_learning_rate"}
    assert names <= recipe_of().keys()
    assert not names & recipe_of(**dict.fromkeys(names)).keys()


def test_a_head_that_is_trained_alone_is_not_refitted(recipe_of):
    assert recipe_of(freeze_backbone=True)["refit_head"] is False


def test_a_flag_changes_its_own_value_alone(recipe_of):
    default = recipe_of()
    assert (default["frozen_blocks"], default["refit_head"], default["calibrate"]) == (1, True, True)
    flags = {
        "learning_rate": 5e-3,
        "num_train_epochs": 2,
        "warmup_steps": 0.2,
        "lr_scheduler_type": "linear",
        "frozen_blocks": 0,
        "refit_head": False,
        "optim": "sgd",
        "seed": 7,
    }
    for name, value in flags.items():
        assert recipe_of(**{name: value}) == default | {name: value}


def test_the_learning_rate_of_a_frozen_backbone_is_the_heads(recipe_of):
    head_rate = recipe_of()["head_learning_rate"]
    assert recipe_of(freeze_backbone=True)["learning_rate"] == head_rate
    assert "head_learning_rate" not in recipe_of(freeze_backbone=True, learning_rate=1e-4)


def test_a_resumed_run_reads_its_recipe_back_though_the_data_grew_and_its_start_is_gone(backbone):
    shutil.copytree(backbone, "start")
    write_class_folders(Path("data"), 10)
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-4, "validation_fraction": 0.3}
    whole = train("classification", "data", "run", model="start", **options)
    recipe = read_recipe("run")
    shutil.rmtree("start")
    resumed = train("classification", "data", "again", resume_from_checkpoint="run/checkpoint-2")
    assert read_recipe("again") == recipe
    assert_same_weights(resumed.model, whole.model)

    write_class_folders(Path("data"), 30)
    train("classification", "data", "longer", resume_from_checkpoint="run/checkpoint-4", num_train_epochs=2)
    del recipe["max_steps"]  # it would cancel the flag
    assert read_recipe("longer") == recipe | {"num_train_epochs": 2}


def test_a_flag_that_is_given_on_resuming_is_saved_before_the_first_step(fine_tuned, shades, monkeypatch):
    shutil.copytree(fine_tuned, "run")
    monkeypatch.setattr(VisionTrainer, "training_step", stop)
    with pytest.raises(StoppedError):
        train("classification", shades, "run", resume_from_checkpoint=True, num_train_epochs=99)
    assert read_recipe("run")["num_train_epochs"] == 99


def test_resuming_does_not_push_unasked(hub, shades):
    small = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "max_steps": 2, "save_steps": 1}
    train("classification", shades, "run", **small, push_to_hub=True)
    assert "url" not in train("classification", shades, "other", resume_from_checkpoint="run/checkpoint-1").scores
    assert list(hub.repos) == ["owner/run"]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("gan", {"method": "finetune"}, "method does not apply to the gan task"),
        ("next-pixel", {"folds": 3}, "folds does not apply"),
        ("classification", {"folds": 3, "early_stopping_patience": 2}, "no validation split to evaluate"),
        ("classification", {"method": "best"}, "must be one of"),
        ("classification", {"method": "head", "max_steps": 5}, "max_steps does not apply to method=head"),
        ("classification", {"lora_rank": 2, "calibrate": True}, "LoRA"),
    ],
)
def test_contradictions_are_refused_before_the_data_is_read(backbone, task, options, message):
    model = backbone if task == "classification" else None
    with pytest.raises(InputError, match=message):
        train(task, "nowhere", "run", model=model, **options)
    assert not Path("run").exists()
