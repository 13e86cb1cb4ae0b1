"""`hyperparameter_search` with optuna, and `model_init`, on which it rests."""

from pathlib import Path

import optuna
import pytest
from tiny import assert_same_weights, vit_config, vit_processor
from transformers import set_seed

from hf_vit_igpt import InputError, PatchViTForImageClassification, VisionTrainer, VisionTrainingArguments, load_images

SETTINGS = {"max_steps": 3, "learning_rate": 1e-2, "save_strategy": "no"}


@pytest.fixture(scope="module")
def data(shades):
    return load_images(shades)


def new_model():
    return PatchViTForImageClassification(vit_config(num_labels=2))


def trainer_for(data, model=None, **arguments):
    args = VisionTrainingArguments("run", **SETTINGS | arguments)
    model_init = None if model else new_model
    return VisionTrainer(model, args, None, data["train"], data["validation"], vit_processor(), model_init=model_init)


def search(trainer, choices, **options):
    """Try each of the `choices` of arguments in turn. Returns the best run and every trial's objective."""
    storage = optuna.storages.InMemoryStorage()
    best = trainer.hyperparameter_search(
        lambda trial: choices[trial.number], n_trials=len(choices), storage=storage, study_name="study", **options
    )
    return best, [trial.value for trial in optuna.load_study(study_name="study", storage=storage).trials]


def test_each_trial_equals_a_run_of_its_own(data):
    off = {"ema_decay": 0.0, "label_smoothing_factor": 0.0, "mixup_alpha": 0.0, "frozen_blocks": 0, "seed": 42}
    choices = [off | {name: value} for name, value in zip(off, (0.5, 0.4, 1.0, 1, 7), strict=True)]
    choices.append(off | {"lora_rank": 2})
    best, losses = search(trainer_for(data), choices)
    expected = []
    for choice in choices:
        set_seed(choice["seed"])
        alone = trainer_for(data, new_model(), **choice)
        alone.train()
        expected.append(alone.evaluate()["eval_loss"])
    assert losses == pytest.approx(expected, abs=1e-6)
    assert len(set(losses)) == len(choices)
    assert best.objective == min(losses)


@pytest.mark.parametrize(
    ("arguments", "options"), [({"metric_for_best_model": "accuracy"}, {}), ({}, {"direction": "maximize"})]
)
def test_a_score_that_should_rise_is_maximised(data, arguments, options):
    choices = [{"learning_rate": 1e-2, "max_steps": 12}, {"learning_rate": 0.0, "max_steps": 1}]
    best, scores = search(trainer_for(data, **arguments), choices, **options)
    assert best.objective == scores[0] == 1 > scores[1]


def test_a_trial_with_a_wrong_value_is_refused(data):
    with pytest.raises(InputError, match="layer_decay"):
        search(trainer_for(data), [{"layer_decay": 2.0}])


def test_trials_rotate_their_own_checkpoints_and_the_trainer_can_then_train(data):
    trainer = trainer_for(data, save_strategy="steps", save_steps=1, save_total_limit=1, ema_decay=0.5)
    search(trainer, [{}, {}])
    assert sorted(map(str, Path("run").glob("**/checkpoint-*"))) == ["run/run-0/checkpoint-3", "run/run-1/checkpoint-3"]
    trainer.train()
    assert trainer.model.config.class_names == ["bright", "dark"]
    assert_same_weights(trainer.model, PatchViTForImageClassification.from_pretrained("run/run-1/checkpoint-3"))
