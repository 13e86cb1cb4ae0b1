"""Saving a class's source beside its files, so that they load without this package."""

import filecmp
import inspect
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from transformers.dynamic_module_utils import get_relative_imports

from .errors import ExistsError

CONFIG_FILES = ("config.json", "preprocessor_config.json", "generation_config.json")
# A config names a local folder as LOCAL_PATH. The path is in LOCAL_PATHS_FILE, which is never uploaded.
LOCAL_PATH = "LOCAL_PATH"
LOCAL_PATHS_FILE = "local_paths.json"
WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def is_hub_id(source: object) -> bool:
    """Whether `source` has the form owner/name, and no local file has that path."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return False
    return not os.path.exists(source)


def names_hub_repo(source: object) -> bool:
    """Whether `source` is `owner/name` or `owner/name@revision`, and not a local path of that form."""
    if not isinstance(source, str) or os.path.exists(source):
        return False
    return is_hub_id(source.partition("@")[0])


def is_local_path(source: object) -> bool:
    """Whether a config's reference to another model is a path, and not a Hub id with any @revision."""
    return bool(source) and source != LOCAL_PATH and not names_hub_repo(str(source))


def read_json(file: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if the file is missing or holds anything else."""
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def with_imports(modules: list[Path]) -> list[Path]:
    """These source files, and the sibling files that they import, directly or not."""
    found = list(filter(Path.is_file, dict.fromkeys(modules)))
    for module in found:
        imported = (module.with_name(f"{name}.py") for name in sorted(get_relative_imports(module)))
        found += [file for file in imported if file.is_file() and file not in found]
    return found


def saved_code(folder: Path, config_names: tuple[str, ...] = CONFIG_FILES) -> list[Path]:
    """The source files that the model and the processor in `folder` run on."""
    references = [each for name in config_names for each in read_json(folder / name).get("auto_map", {}).values()]
    names = [str(reference).partition(".")[0] for reference in references]
    return with_imports([folder / f"{name}.py" for name in names if name.isidentifier()])


class CarriesCode:
    """A class that sets `_auto_class` is saved with its code. A user's subclass is not, or their script would be."""

    _auto_class: str | None
    # The package sets this, to replace transformers' blank card. It takes the object, its folder and the repository.
    _prepare_upload: ClassVar[Callable[..., None] | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._auto_class = vars(cls).get("_auto_class")

    @classmethod
    def _code_reference(cls) -> str:
        return f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"

    @classmethod
    def _code_files(cls) -> list[Path]:
        return with_imports([Path(inspect.getfile(cls))]) if cls._auto_class else []

    @classmethod
    def _check_room_for_code(cls, folder: str | os.PathLike) -> None:
        """Refuse to overwrite a user's own file, such as a layers.py that no model in the folder runs on."""
        overwritten = set()
        for source in cls._code_files():
            file = Path(folder, source.name)
            if file.exists() and not filecmp.cmp(source, file, shallow=False):
                overwritten.add(file)
        if not overwritten:
            return
        users_files = overwritten - set(saved_code(Path(folder)))
        if users_files:
            raise ExistsError(f"saving the model's code would replace {min(users_files)}; choose another folder")

    def _upload_modified_files(self, working_dir: str, repo_id: str, files_timestamps: dict, **options: Any) -> Any:
        if CarriesCode._prepare_upload is not None:
            CarriesCode._prepare_upload(self, Path(working_dir), repo_id, options.get("revision"))
        # transformers uploads only the files that are newer than their timestamp here.
        unchanged = files_timestamps | {LOCAL_PATHS_FILE: float("inf")}
        return super()._upload_modified_files(working_dir, repo_id, unchanged, **options)  # type: ignore[misc]
