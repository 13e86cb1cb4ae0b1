"""Finding the checkpoint to resume, and checking that the run which resumes it is still the same."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils.constants import FSDP_MODEL_NAME
from safetensors import SafetensorError, safe_open

from ..data.labels import are_same_classes, format_list
from ..data.split_record import SplitRecord
from ..models.base_processor import VisionImageProcessor
from ..models.errors import FileError, InputError, as_input_error
from ..models.remote_code import read_json
from ..outputs.integrity import find_checkpoint_damage, has_trainer_state
from ..outputs.ownership import checkpoints_in

logger = logging.getLogger(__name__)


def find_latest_checkpoint(folder: Path) -> Path | None:
    """The newest complete checkpoint, or None if none was ever written to its end."""
    damages: list[str] = []
    for checkpoint in reversed(checkpoints_in(folder)):
        damage = find_checkpoint_damage(checkpoint)
        if damage is None:
            if damages:
                logger.warning(f"An earlier checkpoint is resumed, since {damages[0]}.")
            return checkpoint
        if has_trainer_state(checkpoint):
            damages.append(damage)
    if damages:  # starting again would delete weights that may well be sound
        raise FileError(
            f"cannot resume the run in {folder}: {damages[0]}. If the checkpoint's weights are whole, start a new run "
            "from it with --model"
        )
    return None


def warn_of_changed_images(before: SplitRecord, now: SplitRecord) -> None:
    keys_before = np.union1d(before.train_keys, before.validation_keys)
    keys_now = np.union1d(now.train_keys, now.validation_keys)
    num_added = len(np.setdiff1d(keys_now, keys_before))
    expected_keys = keys_before if len(now.validation_keys) else before.train_keys  # it may resume with no evaluation
    num_removed = len(np.setdiff1d(expected_keys, keys_now))
    if num_added or num_removed:
        logger.warning(
            f"The data changed since this checkpoint: {num_added:,} images were added and {num_removed:,} "
            "removed. No image that was trained on is used for validation."
        )


def refuse_change(checkpoint: Path, difference: str) -> InputError:
    return InputError(
        f"cannot resume {checkpoint}: {difference}. Undo the change, or start a new run from it with --model"
    )


def check_fsdp(checkpoint: Path, uses_fsdp: bool) -> None:
    """FSDP saves the optimizer's state in a format of its own."""
    saved_by_fsdp = any(checkpoint.glob(f"{FSDP_MODEL_NAME}*"))
    if saved_by_fsdp != uses_fsdp:
        raise refuse_change(checkpoint, f"it was saved {'with' if saved_by_fsdp else 'without'} FSDP's state")


def check_task(checkpoint: Path, task: str | None, model_class: type) -> None:
    saved = read_json(checkpoint / "config.json")
    if task and saved.get("task") not in (None, task):
        raise refuse_change(checkpoint, f"it was trained for the {saved['task']} task, not {task}")
    saved_classes = saved.get("architectures")
    own_classes = {base.__name__ for base in model_class.__mro__}  # the user may train a subclass
    if saved_classes and own_classes.isdisjoint(saved_classes):
        raise refuse_change(
            checkpoint, f"it holds a {saved_classes[0]}, not the {model_class.__name__} of {task or 'this run'}"
        )


def check_classes(checkpoint: Path, names: list[str], any_order: bool = False) -> None:
    id2label = read_json(checkpoint / "config.json").get("id2label") or {}
    saved = [str(id2label[index]) for index in sorted(id2label, key=int)]
    if _are_unnamed(saved) or _are_unnamed(names) or are_same_classes(saved, names):
        return
    differences = []
    missing = [name for name in saved if name not in names]
    if missing:
        differences.append(f"the data lacks {format_list(missing)}")
    added = [name for name in names if name not in saved]
    if added:
        differences.append(f"the data adds {format_list(added)}")
    if not differences and not any_order and saved != names:
        differences.append(f"their order was {format_list(saved)}")
    if differences:
        raise refuse_change(checkpoint, f"it was trained on other classes: {' and '.join(differences)}")


def _are_unnamed(classes: list[str]) -> bool:
    """True for transformers' placeholders, and for no classes at all."""
    return classes == [f"LABEL_{index}" for index in range(len(classes))]


def check_preprocessing(checkpoint: Path, processor: VisionImageProcessor) -> None:
    saved = read_json(checkpoint / "preprocessor_config.json")
    current = processor.to_dict()
    for name in processor._settings():
        if name in saved and not _is_same_setting(saved[name], current.get(name)):
            values = "" if name == "palette" else f" was {saved[name]}, and is now {current.get(name)}"
            raise refuse_change(checkpoint, f"the preprocessing differs: its {name}{values}")


def _is_same_setting(saved: Any, current: Any) -> bool:
    if isinstance(saved, list) and np.shape(saved) == np.shape(current):
        return np.allclose(saved, current, atol=1e-4)  # fitted statistics round differently on another CPU
    return saved == current


def check_tensors(checkpoint: Path, expected_shapes: dict[str, tuple[int, ...]]) -> None:
    """Trainer would load a checkpoint that lacks some tensors, and only warn."""
    files = sorted(checkpoint.glob("model*.safetensors"))
    if not files:  # an adapter
        return
    saved_shapes = {}
    for file in files:
        with as_input_error(f"{file} is damaged", SafetensorError), safe_open(file, "pt") as saved:
            for name in saved.keys():  # noqa: SIM118
                saved_shapes[name] = tuple(saved.get_slice(name).get_shape())
    names = sorted(saved_shapes.keys() | expected_shapes.keys())
    different = [name for name in names if saved_shapes.get(name) != expected_shapes.get(name)]
    if different:
        raise InputError(f"the checkpoint is of another model: {len(different)} tensors differ, such as {different[0]}")
