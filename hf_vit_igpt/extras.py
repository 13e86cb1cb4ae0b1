"""Libraries that only some commands need."""

from importlib import import_module
from types import ModuleType

from .models.errors import InputError


class MissingExtraError(ImportError, InputError):
    pass


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"this needs {module}: install the package with its [{extra}] extra") from error
