"""The `train` command, whose flags are the fields of the training arguments and of every model's config."""

import argparse
from dataclasses import fields
from pathlib import Path
from types import GenericAlias
from typing import Any, get_args

import torch
from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from ..api.train import train
from ..console import print_status
from ..models.auto import FAMILIES
from ..models.errors import UnusedOptionError
from ..tasks import TASKS
from ..training.arguments import VisionTrainingArguments
from .commands import add_data_flags, add_device
from .launching import as_one_of_the_processes, launch, processes_to_launch
from .parsing import SWITCH, Parser, UsageError
from .recipes import RecipeFile, read_recipe
from .task_flags import add_task_flags

# What `--help` shows. Those of transformers are worded for this command.
_MAIN_FLAGS = {
    **dict.fromkeys(("task", "help", "help_all", "data", "model", "device", "config", "overwrite_output_dir")),
    **dict.fromkeys(("method", "group_by")),
    "time_limit": "seconds in which to train, score and save",
    "output_dir": "the folder for the model, its scores and its plots",
    "num_train_epochs": "passes over the data (by task, and more for a small dataset)",
    "learning_rate": "its peak (by task and model)",
    "image_size": "one side, or height and width (the model's)",
    "resume_from_checkpoint": "go on from the newest checkpoint in output_dir, or from the one named",
    "push_to_hub": "upload the model, as --hub_model_id or under the folder's name",
}


def _add_training_flags(parser: Parser) -> None:
    group = parser.add_argument_group("training (defaults depend on the task; a run's recipe.yaml lists them)")
    for action in HfArgumentParser(VisionTrainingArguments, add_help=False)._actions:
        action.default = argparse.SUPPRESS
        if action.dest == "resume_from_checkpoint" or action.type is string_to_bool:
            action.nargs, action.const = "?", True
        group._add_action(action)


def _add_config_flags(parser: Parser) -> None:
    group = parser.add_argument_group("model config")
    taken = {field.name for field in fields(VisionTrainingArguments)}
    own_fields = {field.name: field for family in FAMILIES for field in family.config_class.own_fields()}
    for name, field in own_fields.items():
        if name not in taken:
            families = [family.name for family in FAMILIES if name in family.config_class.__dataclass_fields__]
            group.add_argument(f"--{name}", help=", ".join(families), **_parsing_arguments(field.type))


def _parsing_arguments(annotation: Any) -> dict[str, Any]:
    """How a flag reads a config field of this type. A field that may be a list takes several values."""
    types = get_args(annotation) or (annotation,)
    if types[0] is bool:
        return SWITCH
    for item_type in (int, str):
        if GenericAlias(list, item_type) in types:
            return {"type": item_type, "nargs": "+"}
    return {"type": types[0]}


def _option_parser() -> Parser:
    parser = Parser(add_help=False)
    parser.add_argument("--model", help="a preset such as vit-nano, a model's folder, or a Hub id (the task's default)")
    add_device(parser)
    parser.add_argument("--num_processes", type=int, help="to train in (one for each GPU)")
    parser.add_argument("--class_names", nargs="+", help="names for class ids 0, 1, ... where the data has only ids")
    parser.add_argument("--overwrite_output_dir", help="replace an earlier run", **SWITCH)
    add_task_flags(parser, lambda task: task.train_options)
    parser.add_argument("--folds", type=int, help="score every image out of fold, then train on all (3, if pretrained)")
    parser.add_argument("--teacher", metavar="MODEL", help="a trained model with the same classes, to distil")
    parser.add_argument("--unlabelled_data", metavar="DATA", help="more images, which the teacher labels")
    add_data_flags(parser, required=False)
    _add_training_flags(parser)
    _add_config_flags(parser)
    return parser


def train_parser() -> Parser:
    usage = "%(prog)s TASK --data DATA --output_dir DIR [--model MODEL] [flags]"
    parser = Parser(prog="hf-vit-igpt train", usage=usage, parents=[_option_parser()])
    names = [task.name for task in TASKS]
    parser.add_argument("task", metavar="TASK", choices=names, help=", ".join(names))
    parser.add_argument("--help_all", action="help", help="show every flag: data, training, and each model's config")
    parser.add_argument("--config", help="a YAML recipe with the flags as keys; flags win")
    return parser


def _short_help(parser: Parser) -> Parser:
    short = Parser(prog=parser.prog, usage=parser.usage, add_help=False)
    actions = {action.dest: action for action in reversed(parser._actions)}  # the first flag for each name
    for name, help_text in _MAIN_FLAGS.items():
        action = actions[name]
        action.help = help_text or action.help
        action.option_strings = action.option_strings[:1]
        action.metavar = action.metavar or name.rpartition("_")[2].upper()
        short._add_action(action)
    return short


def _train(options: dict[str, Any], recipe: RecipeFile, flags: dict[str, Any]) -> dict[str, Any]:
    """Start again without each key of the recipe that may go unused. Those are all refused before any training."""
    while True:
        try:
            return train(**options).scores
        except UnusedOptionError as error:
            if error.name not in options or not recipe.may_go_unused(error, flags):
                raise
            print_status(f"A key of the recipe is left out: {error}.")
            del options[error.name]


def run(words: list[str]) -> list[dict[str, Any]]:
    if {"-h", "--help"} & set(words):
        _short_help(train_parser()).read(["-h"])
    flags = train_parser().read(words)
    recipe = RecipeFile({}, is_saved_by_run=False)
    if "config" in flags:
        recipe = read_recipe(Path(flags.pop("config")), _option_parser(), flags["task"])
    options = recipe.under(flags)
    missing = [f"--{name}" for name in ("data", "output_dir") if name not in options]
    if missing:
        raise UsageError(f"train needs {' and '.join(missing)}, as a flag or in the recipe")
    if len(options.get("image_size", ())) == 1:
        (options["image_size"],) = options["image_size"]
    if (num_processes := processes_to_launch(options.pop("num_processes", None), options)) > 1:
        launch(num_processes, words)
    try:
        with as_one_of_the_processes():
            scores = _train(options, recipe, flags)
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    return [scores] if scores else []
