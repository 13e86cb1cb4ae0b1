"""A run's `recipe.yaml`: every setting that it used, in the form that `--config` reads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..models.errors import InputError, as_input_error
from ..models.migrations import FORMAT_VERSION
from .migrations import migrate_recipe
from .ownership import RECIPE_HEADING, own_recipe

_SECRET_OPTIONS = ("hub_token",)


def format_recipe(options: Mapping[str, Any]) -> str:
    kept = {name: value for name, value in options.items() if name not in _SECRET_OPTIONS and value is not None}
    if kept.get("label_separator") == "":  # `--config` would take an empty value for a key that is not set
        kept["label_separator"] = "none"
    plain_values = json.loads(json.dumps(kept, default=str))
    body = yaml.safe_dump(plain_values, allow_unicode=True, sort_keys=False)
    return f"{RECIPE_HEADING}\n# Format {FORMAT_VERSION}\n{body}"


def read_saved_recipe(folder: Path, task_name: str) -> dict[str, Any]:
    """The settings of the run in `folder`. Without a recipe there are none."""
    file = own_recipe(folder)
    if file is None:
        return {}
    with as_input_error(f"{file} is damaged", yaml.YAMLError, UnicodeDecodeError):
        text = file.read_text(encoding="utf-8")
        options = yaml.safe_load(text) or {}
    if not isinstance(options, dict):
        raise InputError(f"{file} is damaged: it must hold lines of the form `key: value`")
    return migrate_recipe(text, options, task_name)
