"""A cache on disk for results that are computed from images.

A result is stored under the hashes of the files that it came from, so a changed image never meets an old result.
"""

import contextlib
import hashlib
import uuid
import zipfile
from pathlib import Path

import numpy as np

from ..hardware import cache_folder

_DAMAGED_FILE_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


class ArrayCache:
    """Files of `keys`, which are image keys, and `values`, which have one row for each key.

    `version` must name everything but the images that the values depend on.
    """

    def __init__(self, name: str, version: str) -> None:
        self.folder = cache_folder(f"{name}/{_digest(version.encode())}")

    def load(self, keys: np.ndarray) -> np.ndarray | None:
        """The values that were saved for exactly these keys."""
        return _read(self._path(keys), "values")

    def fill(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Fill the rows of `values` whose keys were saved in any file, and return which those are. `keys` is sorted."""
        is_filled = np.zeros(len(keys), bool)
        for path in self.folder.glob("*.npz"):
            saved_keys = _read(path, "keys")
            if saved_keys is None:
                continue
            rows = np.searchsorted(keys, saved_keys).clip(max=len(keys) - 1)
            is_wanted = keys[rows] == saved_keys
            saved_values = _read(path, "values") if is_wanted.any() else None
            if saved_values is not None:
                values[rows[is_wanted]] = saved_values[is_wanted]
                is_filled[rows[is_wanted]] = True
        return is_filled

    def save(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Other processes see the whole file or none. A full disk only means that the work is done again."""
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        with contextlib.suppress(OSError):
            try:
                with partial.open("wb") as file:
                    np.savez(file, keys=keys, values=values)
                partial.replace(self._path(keys))
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, keys: np.ndarray) -> Path:
        return self.folder / f"{_digest(keys.tobytes())}.npz"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(path: Path, name: str) -> np.ndarray | None:
    """None if the file is missing or damaged, which the zip format's checksum reveals."""
    try:
        with path.open("rb") as file:
            return np.load(file, allow_pickle=False)[name]
    except _DAMAGED_FILE_ERRORS:
        return None
