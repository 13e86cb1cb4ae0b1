"""File operations of `save_pretrained`."""

import re
import shutil
from pathlib import Path
from uuid import uuid4

from .remote_code import WEIGHT_FILES

_SAVED_TENSORS = re.compile(r"(adapter_)?model([.-].+)?\.safetensors")  # with any variant and shard number


def apply_umask_to_weights(folder: Path) -> None:
    """Give weight files the permissions of any new file. safetensors lets only their owner read them."""
    # Python can read the umask only by changing it, which would affect other threads.
    new_file = folder / f".{uuid4().hex}"
    new_file.touch()
    try:
        for file in folder.iterdir():
            if _SAVED_TENSORS.fullmatch(file.name) and file.stat().st_uid == new_file.stat().st_uid:
                shutil.copymode(new_file, file)
    finally:
        new_file.unlink()


def move_saved_model(staging: Path, folder: Path) -> None:
    """Replace the model in `folder`. It has no config.json meanwhile, so a mixture of the two can never load."""
    new_files = sorted(staging.iterdir(), key=lambda file: file.name == "config.json")
    if (staging / "config.json").exists():
        (folder / "config.json").unlink()
    if any(WEIGHT_FILES.fullmatch(file.name) for file in new_files):  # a variant or an adapter replaces no weights
        for file in folder.iterdir():
            if WEIGHT_FILES.fullmatch(file.name):
                file.unlink()
    for file in new_files:
        file.replace(folder / file.name)
