"""Libraries that only some commands need."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {module}: install the package with its [{extra}] extra") from error
