"""What a checkpoint was trained on, and whether a run that resumes it still has the same."""

import logging
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from ..data.census import image_keys
from ..data.labels import are_same_classes, format_list
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, as_input_error
from ..models.remote_code import read_json
from ..outputs.files import replacing_file
from ..outputs.ownership import TRAINED_ON_NAME

logger = logging.getLogger(__name__)


class TrainedOn(NamedTuple):
    """The keys of every image that a run has trained on, and of those that it validates on."""

    train: np.ndarray
    validation: np.ndarray

    @classmethod
    def load(cls, checkpoint: Path) -> Self | None:
        """None for a checkpoint of the first release."""
        with as_input_error(f"{checkpoint} is damaged", SafetensorError):
            return cls(**load_file(file)) if (file := checkpoint / TRAINED_ON_NAME).exists() else None

    def save(self, checkpoint: Path) -> None:
        with replacing_file(checkpoint / TRAINED_ON_NAME) as file:
            file.write_bytes(save(self._asdict()))

    def may_validate(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self.validation) | ~np.isin(keys, self.train)

    def warn_of_changes(self, now: Self) -> None:
        before, after = (np.union1d(each.train, each.validation) for each in (self, now))
        added, removed = np.setdiff1d(after, before), np.setdiff1d(before if len(now.validation) else self.train, after)
        if len(added) or len(removed):
            logger.warning(
                f"The data changed since this checkpoint: {len(added):,} images were added and {len(removed):,} "
                "removed. No image that was trained on is used for validation."
            )


def with_split_of(checkpoint: Path, splits: DatasetDict) -> DatasetDict:
    """Each image on the side where the run had it. Adding one would otherwise shuffle the automatic split anew."""
    before, train, validation = TrainedOn.load(checkpoint), splits["train"], splits.get("validation")
    if before is None or validation is None or not isinstance(train, Dataset) or train.features != validation.features:
        return splits
    train_keys = image_keys(train)
    returning = np.isin(train_keys, before.validation) & ~np.isin(train_keys, before.train)
    staying = before.may_validate(image_keys(validation))
    if staying.all() and not returning.any():
        return splits
    pooled, held_out = concatenate_datasets([train, validation]), np.concatenate([returning, staying])
    parts = {"train": pooled.select(np.flatnonzero(~held_out)), "validation": pooled.select(np.flatnonzero(held_out))}
    return DatasetDict(
        {name: split for name, split in {**splits, **parts}.items() if name != "validation" or len(split)}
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
