"""Which files of a folder a push uploads. These are allow-lists: a file that is not named here stays local.

Recipes, logs, reports and `training_args.bin` hold paths, file names and images from the data, and may hold a token.
"""

import json
from pathlib import Path
from typing import Any, TypeAlias

from transformers.trainer import TRAINING_ARGS_NAME
from transformers.utils import ADAPTER_CONFIG_NAME

from ..models.remote_code import CONFIG_FILES, WEIGHT_FILES, read_json, saved_code
from ..outputs.integrity import STATE_NAME
from ..outputs.ownership import SPLIT_NAME
from .model_card import PLOTS
from .public_command import names_hub_repo

# A file's path in the repository, with the local file or the content to put there.
Files: TypeAlias = dict[str, Path | bytes]

_TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def model_files(folder: Path) -> Files:
    """The weights, the configs and the code that they name."""
    files = [folder / name for name in CONFIG_FILES]
    files += sorted(file for file in folder.iterdir() if WEIGHT_FILES.fullmatch(file.name))
    files += saved_code(folder)
    return {file.name: file for file in files if file.is_file()}


def validation_record(folder: Path) -> Files:
    """The hashes of the validation images, by which `evaluate` finds that split again."""
    file = folder / SPLIT_NAME
    return {SPLIT_NAME: file} if file.is_file() else {}


def is_tied_to_weights(name: str) -> bool:
    """Whether a file that an earlier push left in a repository would be misread as belonging to new weights."""
    return name == SPLIT_NAME or WEIGHT_FILES.fullmatch(name) is not None


def plot_files(folder: Path, card: str) -> Files:
    """The plots that the card shows."""
    return {name: folder / name for name in PLOTS if name in card and (folder / name).is_file()}


def checkpoint_files(checkpoint: Path) -> Files:
    """All that resuming needs, with the local paths taken out of Trainer's state and of an adapter's config."""
    files = model_files(checkpoint)
    for file in checkpoint.iterdir():
        if file.suffix in _TENSOR_SUFFIXES and file.name != TRAINING_ARGS_NAME:
            files[file.name] = file

    state = read_json(checkpoint / STATE_NAME)
    state["best_model_checkpoint"] = None  # resuming finds it again by `best_global_step`
    files[STATE_NAME] = _encode_json(state)

    adapter_config = read_json(checkpoint / ADAPTER_CONFIG_NAME)
    if adapter_config:
        if not names_hub_repo(adapter_config.get("base_model_name_or_path")):
            adapter_config["base_model_name_or_path"] = None
        files[ADAPTER_CONFIG_NAME] = _encode_json(adapter_config)
    return files


def in_folder(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": content for name, content in files.items()}


def _encode_json(record: dict[str, Any]) -> bytes:
    return json.dumps(record, indent=2).encode()
