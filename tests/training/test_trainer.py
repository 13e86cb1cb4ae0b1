import copy
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from tiny import assert_same_weights, igpt_config, igpt_processor, noise_image, scrambled, vit_config, vit_processor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_vit_igpt import (
    IGPTForCausalImageModeling,
    IGPTForMaskedImageModeling,
    PatchViTForImageClassification,
    PatchViTForSemanticSegmentation,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
)

WHOLE_RECIPE = {
    "min_crop_area": 0.5,
    "horizontal_flip": 0.5,
    "randaugment_magnitude": 9,
    "random_erasing": 0.5,
    "mixup_alpha": 0.8,
    "cutmix_alpha": 1.0,
    "label_smoothing_factor": 0.1,
    "patch_dropout": 0.25,
    "layer_decay": 0.8,
    "ema_decay": 0.9,
    "class_weights": "balanced",
}


@pytest.fixture(scope="module")
def data(shades):
    return load_images(shades)


def vit(**fields):
    return PatchViTForImageClassification(vit_config(num_labels=2, **fields))


def trainer_for(model, data, folder="run", **arguments):
    settings = {"per_device_train_batch_size": 9, "learning_rate": 1e-2, "max_steps": 4, "save_strategy": "no"}
    processor = igpt_processor() if model.main_input_name == "input_ids" else vit_processor()
    args = VisionTrainingArguments(folder, use_cpu=True, **{**settings, **arguments})
    return VisionTrainer(model, args, None, data["train"], data.get("validation"), processor)


@pytest.mark.parametrize(
    ("make_model", "arguments"),
    [
        (lambda: vit(drop_path_rate=0.2), WHOLE_RECIPE),
        (lambda: vit(), {"horizontal_flip": 0.5, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 3}),
        (lambda: IGPTForMaskedImageModeling(igpt_config()), {"random_shift": 1}),
        (lambda: IGPTForCausalImageModeling(igpt_config(hidden_dropout_prob=0.1)), {"ema_decay": 0.9}),
    ],
    ids=["recipe", "accumulation", "masked", "causal"],
)
def test_resuming_in_a_later_epoch_changes_nothing(data, make_model, arguments):
    arguments = {**arguments, "max_steps": 10, "save_strategy": "steps", "save_steps": 6}
    whole = trainer_for(make_model(), data, "whole", **arguments)
    whole.train()
    resumed = trainer_for(scrambled(make_model()), data, "resumed", **arguments)
    resumed.train("whole/checkpoint-6")
    assert_same_weights(resumed.model, whole.model)


def test_worker_processes_change_nothing(data):
    models = [vit()]
    models.append(copy.deepcopy(models[0]))
    for num_workers, model in enumerate(models):
        trainer_for(model, data, max_steps=6, min_crop_area=0.5, dataloader_num_workers=num_workers).train()
    assert_same_weights(*models)


def test_each_epoch_sees_every_image_in_a_new_order(data):
    trainer, seen = trainer_for(vit(), data, max_steps=8), []
    trainer.model.vit.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].sum((1, 2, 3)).tolist()))
    trainer.train()
    assert len(set(seen[:36])) == 36
    assert sorted(seen[:36]) == sorted(seen[36:])
    assert seen[:36] != seen[36:]


def test_resuming_another_models_checkpoint_is_refused(data):
    trainer_for(vit(), data, max_steps=1, save_strategy="steps").train()
    with pytest.raises(ValueError, match="another model"):
        trainer_for(vit(num_hidden_layers=3), data).train("run/checkpoint-1")


@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_early_stopping_ends_with_the_best_checkpoint(data, ema_decay):
    # The loss falls, so calling the highest one best makes the first checkpoint win.
    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    choice = {"metric_for_best_model": "loss", "greater_is_better": True, "early_stopping_patience": 2}
    trainer = trainer_for(vit(), data, max_steps=20, learning_rate=1e-3, ema_decay=ema_decay, **every_step, **choice)
    trainer.train()
    assert trainer.state.global_step == 3
    assert_same_weights(trainer.model, PatchViTForImageClassification.from_pretrained("run/checkpoint-1"))


def test_the_average_is_what_is_scored_and_saved_and_it_leaves_training_alone(data):
    model = vit()
    plain, expected = copy.deepcopy(model), copy.deepcopy(model)

    class ByHand(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            decay = min(0.3, state.global_step / (state.global_step + 9))
            for average, live in zip(expected.parameters(), plain.parameters(), strict=True):
                average.data = decay * average.data + (1 - decay) * live.data

    schedule = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2}
    reference = trainer_for(plain, data, **schedule)
    reference.add_callback(ByHand())
    reference.train()
    trainer = trainer_for(model, data, ema_decay=0.3, save_strategy="steps", save_steps=3, **schedule)
    trainer.train()
    assert_same_weights(model, expected, atol=1e-6)
    assert_same_weights(PatchViTForImageClassification.from_pretrained("run/checkpoint-6"), model)
    last_score = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-1]
    assert last_score == pytest.approx(trainer_for(expected, data).evaluate()["eval_loss"], abs=1e-6)


def test_rates_fall_by_layer_and_only_matrices_decay(data):
    model = vit(num_register_tokens=1, layer_scale=0.1)
    trainer = trainer_for(model, data, learning_rate=1, layer_decay=0.5, head_learning_rate=3, weight_decay=0.1)
    groups = {parameter: group for group in trainer.create_optimizer().param_groups for parameter in group["params"]}
    found = {name: (groups[value]["lr"], groups[value]["weight_decay"]) for name, value in model.named_parameters()}
    expected = {
        "classifier.weight": (3, 0.1),
        "classifier.bias": (3, 0),
        "vit.norm.weight": (1, 0),
        "vit.blocks.1.mlp.fc1.weight": (0.5, 0.1),
        "vit.blocks.0.attention.qkv.weight": (0.25, 0.1),
        "vit.blocks.0.scale1.weight": (0.25, 0),
        "vit.embeddings.patchify.weight": (0.125, 0.1),
        **{f"vit.embeddings.{name}": (0.125, 0) for name in ("class_token", "register_tokens", "positions")},
    }
    assert {name: found[name] for name in expected} == expected


def test_a_frozen_backbone_stays_as_it_was(data):
    model = vit(pooling="attention")
    before = copy.deepcopy(model)
    trainer_for(model, data, freeze_backbone=True, weight_decay=0.1).train()
    assert_same_weights(model.vit, before.vit)
    assert not torch.equal(model.pool.queries.weight, before.pool.queries.weight)


def test_smoothing_and_balanced_weights_enter_the_training_loss():
    images = [noise_image(seed=seed) for seed in range(4)]
    labels = torch.tensor([0, 0, 0, 1])
    model, rows = scrambled(vit()), Dataset.from_dict({"img": images, "fine_label": labels.tolist()})
    logits = model(**vit_processor()(images, return_tensors="pt")).logits
    expected = F.cross_entropy(logits, labels, torch.tensor([2 / 3, 2]), label_smoothing=0.2)
    trainer = trainer_for(model, {"train": rows}, max_steps=1, class_weights="balanced", label_smoothing_factor=0.2)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(F.cross_entropy(logits, labels).item())
    assert trainer.train().training_loss == pytest.approx(expected.item())


@pytest.mark.parametrize(
    "make_model",
    [vit, lambda: IGPTForCausalImageModeling(igpt_config()), lambda: IGPTForMaskedImageModeling(igpt_config())],
)
def test_scores_do_not_depend_on_the_batch_size(data, make_model):
    model = scrambled(make_model())
    small, large = (
        trainer_for(model, data, per_device_eval_batch_size=size).evaluate(data["test"]) for size in (5, 12)
    )
    (key,) = {"eval_accuracy", "eval_nats_per_pixel"} & small.keys()
    assert (small[key], small["eval_loss"]) == pytest.approx((large[key], large["eval_loss"]))


def test_evaluation_lets_go_of_each_batchs_logits(data):
    trainer = trainer_for(IGPTForCausalImageModeling(igpt_config()), data, per_device_eval_batch_size=2)
    storages, num_alive = [], []

    def watch(module, inputs, logits):
        num_alive.append(sum(not storage.expired() for storage in storages))
        storages.append(StorageWeakRef(logits.untyped_storage()))

    trainer.model.lm_head.register_forward_hook(watch)
    output = trainer.evaluation_loop(trainer.get_eval_dataloader(data["test"]), "Evaluation")
    assert (num_alive, output.predictions) == ([0] * 6, None)
    assert output.metrics["eval_nats_per_pixel"] > 0


def test_predict_returns_logits_with_or_without_labels(data):
    trainer = trainer_for(scrambled(vit()), data, per_device_eval_batch_size=5)
    expected = trainer.model(**vit_processor()(data["test"]["image"], return_tensors="pt")).logits
    labelled, unlabelled = trainer.predict(data["test"]), trainer.predict(data["test"].remove_columns("label"))
    for output in (labelled, unlabelled):
        torch.testing.assert_close(torch.from_numpy(output.predictions), expected)
    assert labelled.metrics["test_accuracy"] == (expected.argmax(1).numpy() == labelled.label_ids).mean()


def test_stock_arguments_are_accepted(data):
    args = TrainingArguments("run", max_steps=12, learning_rate=1e-2, save_strategy="no")
    trainer = VisionTrainer(vit(), args, train_dataset=data["train"], processing_class=vit_processor())
    trainer.train()
    assert trainer.evaluate(data["test"])["eval_accuracy"] == 1
    assert trainer.model.config.class_names == ["bright", "dark"]


def test_the_stock_trainer_learns_from_a_transformed_dataset(data):
    def encode(batch):
        return {**vit_processor()(batch["image"], return_tensors="pt"), "labels": batch["label"]}

    args = TrainingArguments("run", max_steps=12, learning_rate=1e-2, save_strategy="no", remove_unused_columns=False)
    trainer = Trainer(vit(), args, train_dataset=data["train"].with_transform(encode))
    trainer.train()
    output = trainer.predict(data["test"].with_transform(encode))
    assert output.predictions.argmax(1).tolist() == data["test"]["label"][:]


def test_a_loss_of_nan_stops_the_run(data):
    model = vit()
    model.classifier.bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="nan"):
        trainer_for(model, data, logging_steps=1).train()


def test_an_argument_that_would_do_nothing_is_refused(data, boxes):
    with pytest.raises(ValueError, match="mixup_alpha does not apply to the segmentation task"):
        trainer_for(PatchViTForSemanticSegmentation(vit_config()), load_images(boxes), mixup_alpha=0.2)
    with pytest.raises(ValueError, match="patch_dropout does not apply"):
        trainer_for(IGPTForCausalImageModeling(igpt_config()), data, patch_dropout=0.2)
    with pytest.raises(ValueError, match="horizontal_flip needs raw images"):
        VisionTrainer(vit(), VisionTrainingArguments("run", horizontal_flip=0.5), data_collator=dict)


def test_a_model_without_a_processor_replaces_the_code_of_the_one_before():
    for model in (vit(), IGPTForCausalImageModeling(igpt_config()), vit()):
        VisionTrainer(model, VisionTrainingArguments("run")).save_model()
    assert not list(Path("run").glob("igpt*.py"))
