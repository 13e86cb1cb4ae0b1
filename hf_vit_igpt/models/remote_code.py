"""Saving a class's source beside its files, so that they open without this package."""

import filecmp
import inspect
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files


class CarriesCode:
    """A class that sets `_auto_class` is saved with its code. A user's subclass is not, or their script would be."""

    _auto_class: str | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._auto_class = vars(cls).get("_auto_class")

    @classmethod
    def _code_reference(cls) -> str:
        return f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"

    @classmethod
    def _check_room_for_code(cls, folder: Any) -> None:
        """In a folder that is no model's yet, a file such as layers.py is the user's own."""
        if cls._auto_class is None or any(Path(folder).glob("*config.json")):
            return
        for source in map(Path, [inspect.getfile(cls), *get_relative_import_files(inspect.getfile(cls))]):
            if (existing := Path(folder) / source.name).exists() and not filecmp.cmp(source, existing, shallow=False):
                raise FileExistsError(f"saving the model's code would replace {existing}; choose another folder")
