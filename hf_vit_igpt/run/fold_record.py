"""The out-of-fold predictions in a checkpoint, which spare a resumed run its folds."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.image_keys import image_keys
from ..outputs.files import write
from ..tasks.base.held_out import HeldOutPredictions

_FILE_NAME = "out_of_fold.safetensors"


class SaveOutOfFold(TrainerCallback):
    def __init__(self, out_of_fold: HeldOutPredictions) -> None:
        arrays = {
            "keys": image_keys(out_of_fold.images),
            "folds": out_of_fold.folds,
            "is_unseen": out_of_fold.is_unseen,
        }
        arrays["is_fine_tuned"] = np.array(out_of_fold.is_fine_tuned)
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        tensors |= {name: tensor.contiguous() for name, tensor in out_of_fold.tensors().items()}
        self._content = save(tensors)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        write(Path(args.output_dir, f"checkpoint-{state.global_step}", _FILE_NAME), self._content)


def load_out_of_fold(checkpoint: Path, images: Dataset) -> HeldOutPredictions | None:
    """The predictions for those of `images` that the run had then. None if there are none that can be read."""
    try:
        tensors = load_file(checkpoint / _FILE_NAME)
    except (OSError, SafetensorError):
        return None
    saved_keys = tensors.pop("keys").numpy()
    is_fine_tuned = bool(tensors.pop("is_fine_tuned"))
    keys = image_keys(images)
    if np.array_equal(keys, saved_keys):  # copies of one image may have different labels, so keep each in its row
        rows = saved_rows = np.arange(len(keys))
    else:
        rows = np.flatnonzero(np.isin(keys, saved_keys))
        order = saved_keys.argsort()
        saved_rows = order[np.searchsorted(saved_keys[order], keys[rows])]
    if not len(rows):
        return None
    tensors = {name: tensor[saved_rows] for name, tensor in tensors.items()}
    folds = tensors.pop("folds").numpy()
    is_unseen = tensors.pop("is_unseen").numpy()
    return HeldOutPredictions(
        **tensors, images=images.select(rows), folds=folds, is_fine_tuned=is_fine_tuned, is_unseen=is_unseen
    )
