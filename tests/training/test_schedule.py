"""How long a run is: never no steps, and under a time limit about that long."""

import copy
import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from saved_formats import FIXTURES
from tiny import vit_config, vit_processor, write_class_folders
from torch.optim.optimizer import register_optimizer_step_post_hook

from hf_vit_igpt import (
    InputError,
    PatchViTForImageClassification,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
    train,
)


@pytest.fixture(scope="module")
def images(shades):
    return load_images(shades)["train"]  # 36 of them


def trainer_for(images, model=None, folder="run", **arguments):
    model = model or PatchViTForImageClassification(vit_config(num_labels=2))
    return VisionTrainer(model, VisionTrainingArguments(folder, **arguments), None, images, None, vit_processor())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_train_epochs": 0}, "epochs=0 must be over 0"),
        ({"num_train_epochs": -1}, "epochs=-1 must be over 0"),
        ({"num_train_epochs": float("nan")}, "epochs=nan must be a finite number"),
        ({"num_train_epochs": 0.01}, "rounds to no step"),
        ({"max_steps": 0}, "max_steps=0"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 37}, "do not fill one batch of 37"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 37, "max_steps": 5}, "do not fill one batch"),
    ],
)
def test_a_run_of_no_steps_is_refused_before_anything_is_written(images, arguments, message):
    with pytest.raises(InputError, match=message):
        trainer_for(images, **arguments)
    assert not Path("run").exists()


def test_data_that_is_emptied_later_is_refused_too(images):
    trainer = trainer_for(images, dataloader_drop_last=True)
    trainer.train_dataset = images.select(range(3))
    with pytest.raises(InputError, match="no step"):
        trainer.train()


def test_a_run_of_no_steps_leaves_the_earlier_model(classifier, shades):
    weights = (classifier / "model.safetensors").read_bytes()
    Path("run").mkdir()
    for file in classifier.glob("*.*"):
        Path("run", file.name).write_bytes(file.read_bytes())
    with pytest.raises(InputError, match="epochs"):
        train("classification", shades, "run", model="vit-nano", num_train_epochs=0, overwrite_output_dir=True)
    assert Path("run/model.safetensors").read_bytes() == weights


def test_a_single_step_is_not_lost_to_the_warm_up(images):
    model = PatchViTForImageClassification(vit_config(num_labels=2))
    before = copy.deepcopy(model)
    trainer_for(images, model, num_train_epochs=1, per_device_train_batch_size=64, warmup_steps=0.1).train()
    assert not torch.equal(model.classifier.bias, before.classifier.bias)


@pytest.fixture
def clock(monkeypatch):
    """Time stands still, except that every optimizer step takes `step_seconds`."""
    fake = SimpleNamespace(now=1000.0, step_seconds=1.0, learning_rates=[])

    def take_step(optimizer, *_):
        fake.now += fake.step_seconds
        fake.learning_rates.append(optimizer.param_groups[0]["lr"])

    monkeypatch.setattr(time, "monotonic", lambda: fake.now)
    with register_optimizer_step_post_hook(take_step):
        yield fake


@pytest.mark.parametrize("step_seconds", [4, 15])
def test_a_run_ends_near_its_time_limit_with_its_schedule_complete(clock, shades, step_seconds):
    clock.step_seconds = step_seconds
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_colors": 4, "optim": "adamw_torch", "muon": False}
    started = clock.now
    train("masked-pixel", shades, model="igpt-nano", time_limit=200, learning_rate=0.01, **small)
    assert clock.now - started == pytest.approx(200, abs=step_seconds + 2)
    assert max(clock.learning_rates) == pytest.approx(0.01, rel=0.1)
    assert clock.learning_rates[-1] < 0.002


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_a_resumed_run_takes_the_time_that_was_left(clock, images, restores_callbacks):
    timed = {"max_steps": 10**9, "time_limit": 12.25, "restore_callback_states_from_checkpoint": restores_callbacks}
    assert trainer_for(images, save_steps=5, **timed).train().global_step == 12
    whole = clock.learning_rates.copy()
    clock.learning_rates.clear()
    assert trainer_for(images, folder="resumed", **timed).train("run/checkpoint-5").global_step == 12
    assert clock.learning_rates == pytest.approx(whole[5:], abs=max(whole) / 15)


def test_a_time_limit_may_be_added_on_resuming(clock, images):
    trainer_for(images, max_steps=4, save_steps=2).train()
    assert trainer_for(images, max_steps=4, time_limit=100).train("run/checkpoint-2").global_step == 4


@pytest.mark.parametrize(("progress", "num_steps"), [(0.75, 1), (1.0, 0)])
def test_a_timed_checkpoint_of_format_2_resumes_from_its_progress(cli, progress, num_steps):
    """The fixture's steps ran out before its time. Had the time run out at its last step, there would be none left."""
    shutil.copytree(FIXTURES / "format-2/timed-run", "run")
    state_file = Path("run/checkpoint-3/trainer_state.json")
    state_file.write_text(state_file.read_text().replace('"progress": 0.75', f'"progress": {progress}'))
    write_class_folders(Path("data"), 10)
    cli("train", "classification", "--config", "run/recipe.yaml", "--output_dir", "run", "--resume_from_checkpoint")
    assert json.loads(Path("run/trainer_state.json").read_text())["global_step"] == 3 + num_steps
    if num_steps:
        ended, expected = load_file("run/model.safetensors"), load_file("run/expected.safetensors")
        del expected["vit.blocks.0.attention.qkv.bias"]  # Adam moves the keys' bias by rounding noise alone
        torch.testing.assert_close({name: ended[name] for name in expected}, expected, atol=1e-4, rtol=0)
