"""The token cache's files: one for each view of an image, under a cap that all runs share.

The operating system keeps the files in memory while it has room, so a small dataset is never read from the disk again.
Any file may vanish or be damaged at any time. Its tokens are then computed again.
"""

import contextlib
import os
import shutil
import time
import uuid
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..hardware import cache_folder
from ..models.errors import InputError

CAP_VARIABLE = "HF_VIT_IGPT_TOKEN_CACHE_GB"
_DEFAULT_CAP_GB = 20
_MAX_FRACTION_OF_FREE_DISK = 0.5
_MIN_IDLE_SECONDS = 600  # a file that was used more recently may belong to a run that is still going


class TokenFiles:
    """`version` must name everything but the image and its view that the tokens depend on."""

    def __init__(self, version: str) -> None:
        self.root = cache_folder("tokens")
        self.version = version
        self.is_full = False
        self._opened_at = time.time()
        self._verified: set[str] = set()
        self._free_bytes: int | None = None  # under the cap; counted when the first file is saved
        self._evictable: list[tuple[float, int, Path]] = []  # (last use, size, path), the oldest last

    def touch(self, name: str) -> bool:
        """Mark a file as in use, so that it is not evicted. Returns whether it exists."""
        try:
            os.utime(self._path(name))
        except OSError:
            return False
        return True

    def load(self, name: str) -> Tensor | None:
        try:
            with safe_open(self._path(name), "pt") as file:
                tokens = file.get_tensor("tokens")
                saved_checksum = (file.metadata() or {}).get("crc32")
        except (OSError, SafetensorError):
            return None
        if name not in self._verified and saved_checksum != _checksum(tokens):
            return None
        self._verified.add(name)
        self.touch(name)
        return tokens

    def save(self, name: str, tokens: Tensor) -> None:
        """Other processes see the whole file or none. Past the cap, or on a full disk, nothing is saved."""
        if self.is_full or not self._reserve(tokens.nbytes):
            self.is_full = True
            return
        partial = self.root / f"{uuid.uuid4().hex}.partial"
        try:
            save_file({"tokens": tokens}, partial, {"crc32": _checksum(tokens)})
            partial.replace(self._path(name))
        except (OSError, SafetensorError):
            self.is_full = True
        finally:
            partial.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.root / f"{self.version}-{name}.safetensors"

    def _reserve(self, num_bytes: int) -> bool:
        """Make room by deleting the files that have been unused for longest."""
        if self._free_bytes is None:
            self._free_bytes = self._count_free_bytes()
        while self._free_bytes < num_bytes and self._evictable:
            last_use, size, path = self._evictable.pop()
            with contextlib.suppress(OSError):  # another process may have deleted it
                if path.stat().st_mtime == last_use:
                    path.unlink()
                    self._free_bytes += size
        if self._free_bytes < num_bytes:
            return False
        self._free_bytes -= num_bytes
        return True

    def _count_free_bytes(self) -> int:
        files = []
        for path in self.root.iterdir():
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        idle_since = self._opened_at - _MIN_IDLE_SECONDS
        self._evictable = sorted((file for file in files if file[0] < idle_since), reverse=True)
        used_bytes = sum(size for _, size, _ in files)
        disk_bytes = _MAX_FRACTION_OF_FREE_DISK * (shutil.disk_usage(self.root).free + used_bytes)
        return int(min(cap_in_bytes(), disk_bytes)) - used_bytes


def cap_in_bytes() -> float:
    text = os.environ.get(CAP_VARIABLE, str(_DEFAULT_CAP_GB))
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"{CAP_VARIABLE}={text!r} must be a number of gigabytes")


def _checksum(tokens: Tensor) -> str:
    return str(zlib.crc32(tokens.view(torch.uint8).numpy().data))
