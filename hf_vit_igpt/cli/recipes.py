"""YAML recipes, read as the flags that they stand for."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from ..models.errors import NotFoundError
from ..outputs.migrations import migrate_recipe
from .parsing import Parser, UsageError, suggestion

_NULLS = ("", "~", "null")


class _RecipeLoader(yaml.BaseLoader):
    """Leaves every value as text for the flag's own type to read; YAML's guesses make `no` false and `1e-4` text."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} appears twice")
        return super().construct_mapping(node, deep)


def read_recipe(file: Path, parser: Parser, keys: Collection[str], task_name: str) -> dict[str, Any]:
    if not file.is_file():
        raise NotFoundError(f"the recipe {file} does not exist")
    content = file.read_bytes()
    try:
        recipe = yaml.load(content, _RecipeLoader)  # builds only text, lists and dicts
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise UsageError(f"{file} must hold lines of the form `key: value`")
    options: dict[str, Any] = {}
    for key, value in recipe.items():
        if key.replace("-", "_") not in keys:
            raise UsageError(f"{file} has the unknown key {key}{suggestion(key, keys)}")
        if value in _NULLS:
            continue
        try:
            options |= parser.read(_as_words(key, value))
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from error
    return migrate_recipe(content.decode(errors="replace"), options, task_name)


def _as_words(key: str, value: str | list | dict) -> list[str]:
    if isinstance(value, list):
        return [f"--{key}", *map(str, value)]
    if isinstance(value, dict):
        return [f"--{key}={json.dumps(value)}"]
    return [f"--{key}={value}"]
