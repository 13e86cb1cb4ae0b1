"""Finding the checkpoint to resume, and checking that the run which resumes it is still the same."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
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
    damages = []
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


def check_task(checkpoint: Path, task: str | None, model_class: type) -> None:
    saved = read_json(checkpoint / "config.json")
    if task and saved.get("task") not in (None, task):
        raise refuse_change(checkpoint, f"it was trained for the {saved['task']} task, not {task}")
    if (names := saved.get("architectures")) and not {each.__name__ for each in model_class.__mro__} & set(names):
        raise refuse_change(
            checkpoint, f"it holds a {names[0]}, not the {model_class.__name__} of {task or 'this run'}"
        )


def check_classes(checkpoint: Path, names: list[str], any_order: bool = False) -> None:
    labels = read_json(checkpoint / "config.json").get("id2label") or {}
    saved = [str(labels[index]) for index in sorted(labels, key=int)]
    if (
        not saved
        or are_same_classes(saved, names)
        or any(each == [f"LABEL_{index}" for index in range(len(each))] for each in (saved, names))
    ):
        return
    gone, new = [name for name in saved if name not in names], [name for name in names if name not in saved]
    differences = [f"the data {verb} {format_list(each)}" for verb, each in (("lacks", gone), ("adds", new)) if each]
    if differences or not (any_order or saved == names):
        reason = " and ".join(differences) or f"their order was {format_list(saved)}"
        raise refuse_change(checkpoint, f"it was trained on other classes: {reason}")


def _differs(first: Any, second: Any) -> bool:
    if isinstance(first, list) and np.shape(first) == np.shape(second):  # fitted values round otherwise on another CPU
        return not np.allclose(first, second, atol=1e-4)
    return first != second


def check_preprocessing(checkpoint: Path, processor: VisionImageProcessor) -> None:
    saved, current = read_json(checkpoint / "preprocessor_config.json"), processor.to_dict()
    for name in processor._settings():
        if name in saved and _differs(saved[name], current.get(name)):
            values = "" if name == "palette" else f" was {saved[name]}, and is now {current.get(name)}"
            raise refuse_change(checkpoint, f"the preprocessing differs: its {name}{values}")


def check_tensors(checkpoint: Path, expected: dict[str, tuple[int, ...]]) -> None:
    """Trainer would only warn of those that are missing."""
    if not (files := sorted(checkpoint.glob("model*.safetensors"))):
        return
    found: dict[str, tuple[int, ...]] = {}
    for file in files:
        with as_input_error(f"{file} is damaged", SafetensorError), safe_open(file, "pt") as saved:
            found |= {name: tuple(saved.get_slice(name).get_shape()) for name in saved.keys()}  # noqa: SIM118
    if strays := sorted({name for name, _ in found.items() ^ expected.items()}):
        raise InputError(f"the checkpoint is of another model: {len(strays)} tensors differ, such as {strays[0]}")
