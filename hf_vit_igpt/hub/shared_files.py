"""Which files of a folder a push uploads. These are allow-lists: a file that is not named here stays local.

Recipes, logs, reports and `training_args.bin` hold paths, file names and images from the data, and may hold a token.
"""

import json
from pathlib import Path
from typing import Any, TypeAlias

from transformers.trainer import TRAINING_ARGS_NAME
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..data.split_record import SplitRecord
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.remote_code import CONFIG_FILES, WEIGHT_FILES, names_hub_repo, read_json, saved_code
from ..outputs.files import explain_write_errors
from ..outputs.integrity import STATE_NAME
from ..outputs.ownership import SPLIT_NAME
from .model_card import PLOTS

# A file's path in the repository, with the local file or the content to put there.
Files: TypeAlias = dict[str, Path | bytes]

_TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def model_files(folder: Path) -> Files:
    """The weights, the configs and the code that they name."""
    files = [folder / name for name in CONFIG_FILES]
    files += sorted(file for file in folder.iterdir() if WEIGHT_FILES.fullmatch(file.name))
    files += saved_code(folder)
    return {file.name: file for file in files if file.is_file()}


def resaved_model_files(
    model: VisionPreTrainedModel, processor: VisionImageProcessor, folder: Path, staging: Path
) -> Files:
    """Save the `model` that was loaded from `folder` again, in `staging`, and return its files.

    Loading drops what an older config should not have held. A stock model of transformers, or one of a user's
    subclass, would become another model by this, so its files are returned as they are.
    """
    model_class = type(model)
    architectures = read_json(folder / CONFIG_NAME).get("architectures") or ()
    if model_class.__name__ not in architectures:
        files = model_files(folder)
        if not any(WEIGHT_FILES.fullmatch(name) for name in files):
            raise InputError(f"{folder} has only pickled weights; run `hf-vit-igpt convert --to native` on it first")
        return files
    in_saved_precision = model_class.from_pretrained(folder)
    with explain_write_errors(staging):
        in_saved_precision.save_pretrained(staging)
        processor.save_pretrained(staging)
    return model_files(staging)


def validation_record(folder: Path) -> Files:
    """The hashes of the validation images, by which `evaluate` finds that split again, and not of the training ones."""
    if (folder / SPLIT_NAME).is_file():
        record = SplitRecord.load(folder, splits={})
        assert record is not None
        return {SPLIT_NAME: record.without_training_images().to_bytes()}
    # A record with a longer name holds validation images only. It cannot be migrated without the data.
    return {file.name: file for file in folder.glob(f"*{SPLIT_NAME}")}


def is_tied_to_weights(name: str) -> bool:
    """Whether a file that an earlier push left in a repository would be misread as belonging to new weights."""
    is_split_record = name.endswith(SPLIT_NAME) and "/" not in name
    return is_split_record or WEIGHT_FILES.fullmatch(name) is not None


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
