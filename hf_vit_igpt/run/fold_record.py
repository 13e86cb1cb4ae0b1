"""A run's saved out-of-fold predictions, which know each image by a hash of its content.

Those in a checkpoint spare a resumed run its folds. Those beside the finished model are calibrated, and stand for it
when `evaluate` is asked for the validation split.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import load, save
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.groups import with_groups
from ..data.image_keys import image_keys
from ..outputs.files import write
from ..outputs.ownership import OUT_OF_FOLD_NAME
from ..tasks.base.held_out import HeldOutPredictions


class SaveOutOfFold(TrainerCallback):
    def __init__(self, out_of_fold: HeldOutPredictions) -> None:
        self._out_of_fold = out_of_fold

    @cached_property
    def _record(self) -> bytes:
        """A run without steps saves no checkpoint, and is spared this copy."""
        return encode_out_of_fold(self._out_of_fold)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        write(Path(args.output_dir, f"checkpoint-{state.global_step}", OUT_OF_FOLD_NAME), self._record)


def encode_out_of_fold(out_of_fold: HeldOutPredictions) -> bytes:
    arrays = {
        "keys": image_keys(out_of_fold.images),
        "groups": out_of_fold.groups,
        "folds": out_of_fold.folds,
        "is_unseen": out_of_fold.is_unseen,
        "is_fine_tuned": out_of_fold.is_fine_tuned,
    }
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    tensors |= {name: tensor.contiguous() for name, tensor in out_of_fold.tensors().items()}
    return save(tensors)


def read_fold_record(folder: Path) -> bytes | None:
    file = folder / OUT_OF_FOLD_NAME
    return file.read_bytes() if file.is_file() else None


def decode_out_of_fold(record: bytes | None, images: Dataset) -> HeldOutPredictions | None:
    """The predictions for those of `images` that the run had. None if there are none, or if the record is damaged."""
    if record is None:
        return None
    try:
        tensors = load(record)
    except SafetensorError:
        return None
    is_fine_tuned = bool(tensors.pop("is_fine_tuned"))
    rows, saved_rows = _match_rows(image_keys(images), tensors.pop("keys").numpy())
    if not len(rows):
        return None
    tensors = {name: tensor[saved_rows] for name, tensor in tensors.items()}
    return HeldOutPredictions(
        outputs=tensors["outputs"],
        labels=tensors["labels"],
        similarities=tensors["similarities"],
        images=with_groups(images.select(rows), tensors["groups"].numpy()),
        folds=tensors["folds"].numpy(),
        is_fine_tuned=is_fine_tuned,
        is_unseen=tensors["is_unseen"].numpy(),
    )


def _match_rows(keys: np.ndarray, saved_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose key was saved, and the saved row of each."""
    if np.array_equal(keys, saved_keys):  # copies of one image may have different labels, so each keeps its row
        return np.arange(len(keys)), np.arange(len(keys))
    rows = np.flatnonzero(np.isin(keys, saved_keys))
    order = saved_keys.argsort()
    return rows, order[np.searchsorted(saved_keys[order], keys[rows])]
