"""What PEFT needs to know of our models, and finding the model that a saved adapter belongs to."""

import sys
from pathlib import Path
from typing import Any

from transformers.utils import find_adapter_config_file, is_peft_available

from .errors import InputError
from .remote_code import WEIGHT_FILES, read_json

# PEFT adapts the query and value projections of stock models. Most of our families fuse them with the keys.
_DEFAULT_TARGET_MODULES = ("qkv", "query", "value")
_PEFT_METHODS = ("LORA", "ADALORA", "LOHA", "LOKR", "OFT", "BOFT", "VERA")


def register_default_target_modules(model_type: str) -> None:
    """Add a model type to PEFT's tables, if the program has imported PEFT. Importing it here would take seconds."""
    peft_constants = sys.modules.get("peft.utils.constants")
    for method in _PEFT_METHODS:
        table = getattr(peft_constants, f"TRANSFORMERS_MODELS_TO_{method}_TARGET_MODULES_MAPPING", {})
        table.setdefault(model_type, list(_DEFAULT_TARGET_MODULES))


def find_adapter_base(source: str, **hub_options: Any) -> str | None:
    """The name of the model that `source` adapts, or None if `source` is no PEFT adapter."""
    if not is_peft_available():
        return None
    if any(WEIGHT_FILES.fullmatch(file.name) for file in Path(source).glob("model*")):
        return None
    adapter_config = find_adapter_config_file(source, **hub_options)
    if adapter_config is None:
        return None
    base = read_json(Path(adapter_config)).get("base_model_name_or_path")
    if not base:
        raise InputError(f"{source} adapts a model that had never been saved; call load_adapter on that model")
    return base
