"""YAML recipes, read as the flags that they stand for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..models.errors import NotFoundError, UnusedOptionError
from ..outputs.migrations import migrate_recipe, without_invalid_intervals
from ..outputs.ownership import RECIPE_HEADING
from .parsing import Parser, UsageError, suggestion

_NULLS = ("", "~", "null")
# A flag on the left would do nothing beside these keys of a recipe, and flags win.
_KEYS_THAT_GIVE_WAY = {
    "num_train_epochs": ("max_steps",),
    "eval_steps": ("eval_strategy", "save_strategy"),
    "save_steps": ("save_strategy",),
    "logging_steps": ("logging_strategy",),
}


@dataclass(frozen=True)
class RecipeFile:
    options: dict[str, Any]
    is_saved_by_run: bool

    def under(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """The recipe's options, with the flags in their place."""
        overruled = {key for flag in flags for key in _KEYS_THAT_GIVE_WAY.get(flag, ())}
        kept = {name: value for name, value in self.options.items() if name not in overruled}
        return {**kept, **flags}

    def may_go_unused(self, error: UnusedOptionError, flags: Mapping[str, Any]) -> bool:
        """A saved recipe lists every setting, used or not. In a user's own, only a flag excuses an unused key."""
        return error.name not in flags and (self.is_saved_by_run or error.cause in flags)


class _RecipeLoader(yaml.BaseLoader):
    """Leaves every value as text for the flag's own type to read; YAML's guesses make `no` false and `1e-4` text."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} appears twice")
        return super().construct_mapping(node, deep)


def read_recipe(file: Path, parser: Parser, task_name: str) -> RecipeFile:
    if not file.is_file():
        raise NotFoundError(f"the recipe {file} does not exist")
    content = file.read_bytes()
    try:
        recipe = yaml.load(content, _RecipeLoader)  # builds only text, lists and dicts
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise UsageError(f"{file} must hold lines of the form `key: value`")
    text = content.decode(errors="replace")
    is_saved_by_run = text.startswith(RECIPE_HEADING)
    keys = {action.dest for action in parser._actions}
    options: dict[str, Any] = {}
    for key, value in without_invalid_intervals(text, recipe).items():
        if key.replace("-", "_") not in keys:
            raise UsageError(f"{file} has the unknown key {key}{suggestion(key, keys)}")
        if value in _NULLS:
            continue
        try:
            options |= parser.read(_as_words(key, value))
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from error
    return RecipeFile(migrate_recipe(text, options, task_name), is_saved_by_run)


def _as_words(key: str, value: str | list | dict) -> list[str]:
    if isinstance(value, list):
        return [f"--{key}", *map(str, value)]
    if isinstance(value, dict):
        return [f"--{key}={json.dumps(value)}"]
    return [f"--{key}={value}"]
