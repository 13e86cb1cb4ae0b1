"""Checks that a saved model or a checkpoint was written completely."""

import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..models.remote_code import read_json

STATE_NAME = "trainer_state.json"
_WEIGHT_PATTERNS = ("*model*.safetensors", "pytorch_model*", "model.onnx", "model.bin")


def has_trainer_state(folder: Path) -> bool:
    """Trainer writes its state last, so a checkpoint without one was interrupted while it was written."""
    return "global_step" in read_json(folder / STATE_NAME)


def find_model_damage(folder: Path) -> str | None:
    """Say what is wrong with the weights in `folder`, or return None if they are complete."""
    if not any(file for pattern in _WEIGHT_PATTERNS for file in folder.glob(pattern)):
        return f"{folder} has no weights"
    shard_names = read_json(folder / SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {}).values()
    for file in sorted({*folder.glob("*.safetensors"), *(folder / name for name in shard_names)}):
        if not _is_complete_safetensors(file):
            return f"{file} is damaged or incomplete"
    return None


def find_checkpoint_damage(checkpoint: Path) -> str | None:
    """Say why training cannot resume from `checkpoint`, or return None if it can.

    A power cut or an interrupted copy can damage any file, even one that was written before the trainer's state.
    """
    if not has_trainer_state(checkpoint):
        return f"{checkpoint / STATE_NAME} is missing or incomplete"
    for file in sorted([*checkpoint.glob("*.pt"), *checkpoint.glob("rng_state*.pth")]):
        if not _is_complete_zip(file):
            return f"{file} is damaged or incomplete"
    for file in sorted(checkpoint.glob("*.json")):
        if not read_json(file):
            return f"{file} is damaged or incomplete"
    # With one of these two missing, Trainer would silently start both afresh. `save_only_model` writes neither.
    has_optimizer = any(checkpoint.glob("optimizer*"))
    has_scheduler = (checkpoint / "scheduler.pt").exists()
    if has_optimizer != has_scheduler:
        return f"{checkpoint / ('scheduler.pt' if has_optimizer else 'optimizer.pt')} is missing"
    return find_model_damage(checkpoint)


def _is_complete_safetensors(file: Path) -> bool:
    try:
        with safe_open(file, "np"):  # opening compares the header with the file's size
            return True
    except (SafetensorError, OSError):
        return False


def _is_complete_zip(file: Path) -> bool:
    """`torch.save` writes a zip archive, so its checksums can be tested without unpickling anything."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, OSError):
        return False
