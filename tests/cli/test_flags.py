"""A flag's value is checked against its range, and a flag that would do nothing is refused."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from tiny import write_class_folders

from hf_vit_igpt import InputError, Predictor, VisionTrainingArguments, evaluate, load_images, sample, train
from hf_vit_igpt.cli.commands import COMMANDS
from hf_vit_igpt.cli.main import main
from hf_vit_igpt.cli.parsing import Parser
from hf_vit_igpt.cli.train import train_parser
from hf_vit_igpt.models.auto import FAMILIES
from hf_vit_igpt.ranges import RANGES
from hf_vit_igpt.tasks import TASKS

SMALL = ("--model", "vit-nano", "--hidden_size", 8, "--num_hidden_layers", 1, "--output_dir", "run")
OLD_HEADING = "# The settings of this run, written by hf-vit-igpt.\n"


def test_every_numeric_flag_has_a_range():
    parser = Parser(conflict_handler="resolve")
    for command in COMMANDS.values():
        if command.add_flags is not None:
            command.add_flags(parser)
    numeric = {action.dest for action in (*parser._actions, *train_parser()._actions) if action.type in (int, float)}
    checked_by_config = {field.name for family in FAMILIES for field in family.config_class.own_fields()}
    options = [
        option
        for task in TASKS
        for option in (*task.train_options, *task.predict_options, *task.sample_options, *task.evaluate_options)
    ]
    declared = {option.name for option in options if option.minimum is not None}
    assert numeric - RANGES.keys() - checked_by_config - declared == {"num_images"}  # every sampling task shares it


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_steps 0", "max_steps=0 must be at least 1"),
        ("--num_train_epochs nan", "must be a finite number"),
        ("--seed -1", "must be from 0 to 4294967295"),
        ("--split_seed 4294967296", "must be from 0 to 4294967295"),
        ("--dataloader_num_workers -1", "must be from 0 to"),
        ("--eval_steps -1", "must be over 0"),
        ("--layer_norm_eps inf", "must be a finite number"),
        ("--layer_norm_eps -1", "must be at least 0"),
        ("--num_register_tokens 99999999999999999999", "is too large"),
        ("--optim adamw_8bit", "install `bitsandbytes`"),
        ("--lr_scheduler_type cosine_with_min_lr", "min_lr"),
        ("--lr_scheduler_kwargs cycles", "must be JSON"),
        ("--deepspeed x.json", "not installed"),
        ("--accelerator_config x.json", "neither a file nor JSON"),
        ("--torch_compile_mode quick", "torch_compile_mode is wrong"),
        ("--lora_alpha 4", "lora_alpha would do nothing without lora_rank"),
        ("--do_train false", "do_train cannot be false"),
        ("--learning_rate 0", "would train nothing"),
        ("--use_liger_kernel", "use_liger_kernel would do nothing"),
        ("--max_steps 2 --num_train_epochs 3", "num_train_epochs would do nothing with max_steps"),
        ("--eval_steps 2 --eval_strategy epoch", "unless eval_strategy is steps"),
        ("--warmup_steps 5 --lr_scheduler_type constant", "no warm-up"),
        ("--optim sgd --adam_beta2 0.9", "adam_beta2 would do nothing"),
        ("--hub_model_id owner/name", "without push_to_hub"),
        ("--ddp_timeout 60", "in one process"),
        ("--mask_ratio 0.5", "mask_ratio does not apply to the classification task"),
        ("--box_jitter 0.1", "box_jitter does not apply to the classification task"),
        ("--false_alarm_rate 0.1", "false_alarm_rate does not apply to the classification task"),
        ('--gradient_checkpointing_kwargs {"size":1}', "checkpointing_kwargs is wrong"),
        ("--num_preview_images 4", "num_preview_images does not apply to the classification task"),
        ("--teacher=", "teacher is empty"),
        ("--batch_size 4", "did you mean --per_device_train_batch_size?"),
        ("--epochs 4", "did you mean --num_train_epochs?"),
        ("--lr 0.1", "did you mean --learning_rate?"),
        ("--num-worker 1", "did you mean --dataloader_num_workers?"),
    ],
)
def test_a_mistake_that_needs_no_data_is_refused_before_any_is_read(cli, flags, message):
    assert message in cli("train", "classification", "--data", "absent", *SMALL, *flags.split(), fails=True).error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--class_names a", "a name for each of the data's classes"),
        ("--class_weights 0 0", "not all 0"),
        ("--label_column breed", "label_column would do nothing: the data is read as folders"),
        ("--image_column file", "has a column 'file'"),
        ("--data_config small", "is for a dataset on the Hub"),
        ("--train_split test", "the data has a train split"),
        ("--box_format xyxy", "reads no boxes"),
        ("--validation_fraction 0 --split_seed 1", "no validation split is held out"),
        ("--validation_fraction 0 --eval_on_start", "without a validation split"),
        ("--randaugment_ops 3", "without randaugment_magnitude"),
        ("--dataloader_persistent_workers --use_cpu", "without workers"),
        ("--max_steps 1 --metric_for_best_model top5_accuracy", "not among this data's scores"),
    ],
)
def test_a_flag_that_does_not_fit_the_data_is_refused(cli, shades, flags, message):
    assert message in cli("train", "classification", "--data", shades, *SMALL, *flags.split(), fails=True).error
    assert not Path("run/config.json").exists()


def test_python_has_the_same_checks(classifier, next_pixel_model, shades, boxes):
    photo = next(shades.rglob("*.png"))
    mistakes = [
        (lambda: VisionTrainingArguments(seed=-1), "must be from 0"),
        (lambda: train("classification", shades, max_steps=2.5), "must be a whole number"),
        (lambda: train("classification", shades, learning_rate="1e-4"), "must be a number"),
        (lambda: train("classification", shades, ""), "output_dir is empty"),
        (lambda: train("segmentation", boxes, model="vit-nano", validation_fraction=0.5), "its own validation split"),
        (lambda: train("masked-patch", shades, model="vit-nano", class_names=["a", "b"]), "no class ids"),
        (lambda: train("classification", shades, model=classifier, method="head", drop_path_rate=0.1), "no gradient"),
        (lambda: train("classification", shades, model="vit-nano", class_weights=np.ones(3)), "or 2 numbers"),
        (lambda: load_images(""), "data is empty"),
        (lambda: evaluate(classifier, shades, validation_fraction=0.5), "unless split is validation"),
        (lambda: Predictor(classifier, batch_size=0), "at least 1"),
        (lambda: Predictor(classifier)(""), "is empty"),
        (lambda: sample(next_pixel_model, keep=0.5), "keep would do nothing without complete"),
        (lambda: sample(next_pixel_model, complete=photo, mask=photo, keep=0.5), "keep would do nothing with mask"),
        (lambda: sample(next_pixel_model, temperature=0, top_k=2), "top_k would do nothing"),
        (lambda: sample(next_pixel_model, temperature=float("nan")), "finite"),
    ]
    for call, message in mistakes:
        with pytest.raises(InputError, match=message):
            call()


def test_a_classifier_has_nothing_for_an_output_folder(cli, classifier, shades):
    error = cli("predict", classifier, shades, "--output_dir", "results", fails=True).error
    assert "--output FILE writes a table, and --format writes pre-labels" in error
    assert not Path("results").exists()


def test_a_saved_recipe_loads_with_keys_that_do_nothing_but_a_users_own_does_not(cli):
    write_class_folders(Path("data"), 6)
    keys = "max_steps: 1\nlora_alpha: 4\ndo_train: false\nlabel_column: breed\nmask_ratio: 0.5\n"
    Path("saved.yaml").write_text(OLD_HEADING + keys + "eval_steps: -1\n")
    log = cli("train", "classification", "--config", "saved.yaml", "--data", "data", *SMALL).log
    assert log.count("A key of the recipe is left out") == 4
    assert "lora_alpha" not in yaml.safe_load(Path("run/recipe.yaml").read_text())

    Path("own.yaml").write_text("lora_alpha: 4\n")
    command = ("train", "classification", "--data", "data", *SMALL, "--overwrite_output_dir")
    assert "without lora_rank" in cli(*command, "--config", "own.yaml", fails=True).error
    assert "without lora_rank" in cli(*command, "--config", "saved.yaml", "--lora_alpha", 2, fails=True).error


def test_a_flag_wins_over_the_keys_that_would_cancel_it(cli):
    write_class_folders(Path("data"), 6)
    Path("own.yaml").write_text("max_steps: 50\neval_strategy: epoch\nsave_strategy: epoch\n")
    flags = ("--num_train_epochs", 2, "--eval_steps", 2)
    cli("train", "classification", "--config", "own.yaml", "--data", "data", *SMALL, *flags)
    log = json.loads(Path("run/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in log if "eval_loss" in entry] == [2]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("words", [["--version"], ["predict", "--help"], ["inspect", "data"]], ids=str)
def test_a_full_disk_under_standard_output_gets_one_line(words, capsys, monkeypatch):
    write_class_folders(Path("data"), 3)
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert main(words) == 1
    assert "error: could not write to standard output: No space left" in capsys.readouterr().err
