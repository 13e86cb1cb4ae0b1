"""Built engines on disk. Whatever goes wrong with the cache, the engine is built again."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import cached_assets_path, constants
from torch import nn

from ..outputs.files import replacing_file
from .memory import as_bytes

Arrays = dict[str, np.ndarray]

_MAX_BYTES = 4 << 30


@cache
def _own_code() -> list[str]:
    """The package's version stays the same between commits, so the code that builds engines stands for it."""
    files = (file for name in ("models", "convert", "speed") for file in Path(__file__).parents[1].glob(f"{name}/*.py"))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)]


def fingerprint(*parts: Any) -> str:
    """Of modules, tensors and plain values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, nn.Module):
            config = part.config.to_dict() if hasattr(part, "config") else {}  # type: ignore[operator,union-attr]
            settings = json.dumps(config | {"_name_or_path": None}, default=repr)
            digest.update(fingerprint(repr(part), settings, *part.parameters(), *part.buffers()).encode())
        elif isinstance(part, torch.Tensor):
            digest.update(repr((part.shape, part.dtype)).encode())
            digest.update(as_bytes(part))
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()


def _make_room(folder: Path) -> None:
    total = 0
    for file in sorted(folder.glob("*.npz"), key=os.path.getmtime, reverse=True):
        if (total := total + file.stat().st_size) > _MAX_BYTES:
            file.unlink()


def cached(build: Callable[[], Arrays], libraries: tuple[str, ...], *key: Any) -> Arrays:
    """`key` holds all that `build` reads: weights, options and inputs."""
    name = fingerprint(_own_code(), [version(each) for each in ("torch", "transformers", *libraries)], *key)

    def place() -> Path:
        return cached_assets_path("hf_vit_igpt", "engines", assets_dir=constants.HF_ASSETS_CACHE) / f"{name}.npz"

    with suppress(Exception), np.load(place()) as saved:  # the zip format checks each array's CRC
        if (arrays := dict(saved)).pop("contents").tolist() == [name, *arrays]:
            with suppress(OSError):
                place().touch()
            return arrays
    arrays = build()
    with suppress(OSError, ValueError):
        with replacing_file(place()) as partial:
            np.savez(partial, allow_pickle=False, contents=[name, *arrays], **arrays)
        _make_room(place().parent)
    return arrays
