"""A disk cache of built engines. Whatever goes wrong with the cache, the engine is built again."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import constants
from torch import nn

from ..outputs.files import replacing_file
from .memory import as_bytes

Arrays = dict[str, np.ndarray]

MAX_CACHE_BYTES = 4 * 2**30


def load_or_build(build: Callable[[], Arrays], key: Sequence[object], libraries: Sequence[str]) -> Arrays:
    """Return the cached result of `build`, or call it and cache the result.

    `key` holds all that `build` reads: modules, tensors and options. `libraries` are those that it calls.
    """
    versions = [version(name) for name in ("torch", "transformers", *libraries)]
    # Not `hardware.cache_folder`: a read-only cache can still be read, and a temporary one would never be read again.
    folder = Path(constants.HF_ASSETS_CACHE, "hf_vit_igpt", "engines").expanduser()
    file = folder / f"{fingerprint(_source_hashes(), versions, *key)}.npz"
    arrays = _read_entry(file)
    if arrays is None:
        arrays = build()
        with suppress(OSError, ValueError):  # a full or read-only disk
            _write_entry(file, arrays)
            _evict_least_recently_used(folder)
    return arrays


def _read_entry(file: Path) -> Arrays | None:
    """Return None if the file is missing, damaged, or another entry's."""
    try:
        with np.load(file) as saved:  # the zip format checks each array's CRC
            arrays = dict(saved)
        contents = arrays.pop("contents").tolist()
    except Exception:  # NumPy and zipfile raise many kinds of error for a damaged file
        return None
    if contents != [file.stem, *arrays]:
        return None
    with suppress(OSError):
        file.touch()  # marks it as recently used
    return arrays


def _write_entry(file: Path, arrays: Arrays) -> None:
    with replacing_file(file) as partial:
        np.savez(partial, allow_pickle=False, contents=[file.stem, *arrays], **arrays)


def _evict_least_recently_used(folder: Path) -> None:
    total_bytes = 0
    for file in sorted(folder.rglob("*.npz"), key=os.path.getmtime, reverse=True):
        total_bytes += file.stat().st_size
        if total_bytes > MAX_CACHE_BYTES:
            file.unlink()


@cache
def _source_hashes() -> list[str]:
    """Hash the code that builds engines, since the package's version stays the same between commits."""
    package = Path(__file__).parents[1]
    files = [file for name in ("models", "convert", "speed") for file in package.glob(f"{name}/*.py")]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)]


def fingerprint(*values: object) -> str:
    """Hash modules, tensors and plain values."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, nn.Module):
            module_hash = fingerprint(repr(value), _config_text(value), *value.parameters(), *value.buffers())
            digest.update(module_hash.encode())
        elif isinstance(value, torch.Tensor):
            digest.update(repr((value.shape, value.dtype)).encode())
            digest.update(as_bytes(value))
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()


def _config_text(module: nn.Module) -> str:
    """The module's config without its path, so that a model keeps its engines when it is moved."""
    config = getattr(module, "config", None)
    if config is None:
        return ""
    return json.dumps(config.to_dict() | {"_name_or_path": None}, default=repr)
