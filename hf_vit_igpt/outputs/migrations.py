"""The records in a run folder of format 1 or 2, turned into today's. No other module knows of those formats.

Configs, processors and tensors are migrated by `models/migrations.py`. Nothing here changes a stored file.
"""

import hashlib
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file

from ..models.remote_code import read_json

_RECIPE_HEADING = "# The settings of this run, written by hf-vit-igpt."
_FORMAT_LINE = "# Format "

# Format 2 had one record of the split in each checkpoint, and another beside the finished model.
CHECKPOINT_RECORD_NAME = "trained_on.safetensors"
_MODEL_RECORD_NAME = "validation_split.safetensors"
_BYTES_IN_OLD_KEY = 1 << 15


# Recipes


def migrate_recipe(text: str, options: Mapping[str, Any], task_name: str) -> dict[str, Any]:
    """The `options` that were read from a recipe file with this `text`, as today's release would have saved them.

    In formats 1 and 2, some flags also switched other defaults off, and the recipe did not say so. The migration
    writes those values out. A recipe that a user wrote is returned as it is.
    """
    if not _has_old_heading(text):
        return dict(options)

    options = without_invalid_intervals(text, options)
    implied: dict[str, Any] = {}
    if "optim" in options:
        implied["muon"] = False
    has_layer_rates = "layer_decay" in options or "backbone_learning_rate" in options
    if has_layer_rates and float(options.get("learning_rate", 0)) > 1e-3 and not options.get("lora_rank"):
        implied["head_learning_rate"] = options["learning_rate"]
    if task_name == "segmentation" and not Path(str(options.get("model"))).exists():
        implied["segmentation_head"] = "conv"  # the default then; a local model may be a segmenter with its own head
    if task_name == "classification":
        implied |= _implied_classifier_options(options)
    return dict(options) | {name: value for name, value in implied.items() if name not in options}


def without_invalid_intervals(text: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 accepted intervals of 0 steps or fewer, and saved them. The values may still be text."""
    if not _has_old_heading(text):
        return dict(options)
    intervals = [name for name in ("eval_steps", "save_steps", "logging_steps", "max_steps") if name in options]
    invalid = [name for name in intervals if re.fullmatch(r"-.*|0(\.0)?", str(options[name]))]
    return {name: value for name, value in options.items() if name not in invalid}


def _has_old_heading(text: str) -> bool:
    heading, _, rest = text.partition("\n")
    return heading.rstrip() == _RECIPE_HEADING and not rest.startswith(_FORMAT_LINE)


def _is_old_recipe(file: Path) -> bool:
    return file.is_file() and _has_old_heading(file.read_text(encoding="utf-8", errors="replace"))


def _implied_classifier_options(options: Mapping[str, Any]) -> dict[str, Any]:
    method = options.get("method")
    if method is None:  # the run took its steps and did nothing else
        return {"method": "finetune", "frozen_blocks": 0, "refit_head": False, "calibrate": False}
    if method == "head":
        return {}
    implied: dict[str, Any] = {"frozen_blocks": 0, "calibrate": True}
    if options.get("frozen_blocks") and not options.get("teacher"):  # the defaults for a small dataset
        implied["refit_head"] = True
    return implied


# Trainer states


def migrate_trainer_state(callback_states: dict[str, Any], log_history: list[dict[str, Any]]) -> None:
    """Format 2 kept a time limit's progress in the log. Move it to the callbacks' states, changing both in place."""
    entries = [entry for entry in log_history if entry.keys() == {"progress", "step"}]
    if entries:
        callback_states["TimeLimitCallback"] = {"args": {}, "attributes": {"progress": entries[-1]["progress"]}}
        log_history[:] = [entry for entry in log_history if entry.keys() != {"progress", "step"}]


# Manifests


def manifest_of_old_run(folder: Path) -> set[str]:
    """Format 1 had no manifest, but a finished run always wrote the same files. Any other folder gives no names."""
    if all(_is_old_recipe(folder / name / "recipe.yaml") for name in ("vit", "igpt")):
        return {"curves.png", "samples.png"}  # the quickstart's folder, which had no manifest in either format
    results = read_json(folder / "results.json")
    if "train_seconds" not in results or read_json(folder / "config.json").get("format_version") != 1:
        return set()
    patterns = ["results.json", "curves.png", "adapter", "samples/step-*.png"]
    patterns += [f"report/{name}" for name in ("per_class.json", "mistakes.json", "mistakes.png")]
    patterns.append("report/confusion_matrix.png")
    if results.get("task") in ("gan", "next-pixel"):
        patterns.append("samples.png")
    return {file.relative_to(folder).as_posix() for pattern in patterns for file in folder.glob(pattern)}


# Records of the split


class KeyedImages(NamedTuple):
    """The images of one split, not yet decoded, and today's key of each."""

    images: Iterable[Any]
    keys: np.ndarray


def migrate_split_record(folder: Path, train: KeyedImages, validation: KeyedImages) -> dict[str, np.ndarray] | None:
    """The fields of a `SplitRecord` for an older checkpoint or model in `folder`, or None if its split is unknown.

    Older records know an image by another key, so they are translated with the help of the data. `train` and
    `validation` are that data as `load_images` splits it.
    """
    if (folder / CHECKPOINT_RECORD_NAME).is_file():
        old = load_file(folder / CHECKPOINT_RECORD_NAME)
        new_keys = _new_keys_by_old_key(train, validation)
        return _split_record(_translate(old["train"], new_keys), _translate(old["validation"], new_keys))
    if (folder / _MODEL_RECORD_NAME).is_file():
        old = load_file(folder / _MODEL_RECORD_NAME)
        new_keys = _new_keys_by_old_key(train, validation)
        return _split_record({}, _translate(old["keys"], new_keys, old["groups"]))

    config = read_json(folder / "config.json")
    if config.get("format_version") in (1, 2) and not config.get("needs_split_record"):
        # Without a record, the run used the split of `load_images`.
        return {
            "train_keys": train.keys,
            "train_groups": np.arange(len(train.keys)),
            "validation_keys": validation.keys,
            "validation_groups": np.arange(len(validation.keys)),
        }
    return None


def _split_record(train: dict[int, int], validation: dict[int, int]) -> dict[str, np.ndarray]:
    """Each argument maps an image's key to its group."""
    return {
        "train_keys": np.array(list(train), np.int64),
        "train_groups": np.array(list(train.values()), np.int64),
        "validation_keys": np.array(list(validation), np.int64),
        "validation_groups": np.array(list(validation.values()), np.int64),
    }


def _translate(
    old_keys: np.ndarray, new_keys: dict[int, list[int]], groups: np.ndarray | None = None
) -> dict[int, int]:
    """Map today's key of each image to its group. An image that has left the data keeps its old key."""
    if groups is None:
        groups = np.arange(len(old_keys))
    translated = {}
    for old_key, group in zip(old_keys.tolist(), groups.tolist(), strict=True):
        for key in new_keys.get(old_key, [old_key]):
            translated[key] = group
    return translated


def _new_keys_by_old_key(*splits: KeyedImages) -> dict[int, list[int]]:
    """Different images could share an old key, so each old key has a list."""
    new_keys: dict[int, list[int]] = {}
    for split in splits:
        for image, key in zip(split.images, split.keys.tolist(), strict=True):
            new_keys.setdefault(_old_key(image), []).append(key)
    return new_keys


def _old_key(image: Any) -> int:
    digest = hashlib.blake2b(_old_key_content(image), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _old_key_content(image: Any) -> bytes:
    """Format 2 hashed a file's size and the 32 KiB in its middle."""
    if not isinstance(image, dict):
        return np.asarray(image).tobytes()
    try:
        with Path(image["path"]).open("rb") if image["bytes"] is None else io.BytesIO(image["bytes"]) as file:
            size = file.seek(0, io.SEEK_END)
            file.seek(max(0, size - _BYTES_IN_OLD_KEY) // 2)
            return b"%d" % size + file.read(_BYTES_IN_OLD_KEY)
    except OSError:  # a remote file
        return image["path"].encode()
