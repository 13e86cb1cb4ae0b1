"""The page's uploads and downloads, kept on disk for a while under ids that cannot be guessed."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from ..data.decoding import NamedBytes

_MAX_AGE_SECONDS = 3600
_MAX_TOTAL_BYTES = 2 << 30
_MAX_FILES = 10_000


@dataclass(frozen=True, kw_only=True)
class _Entry:
    name: str
    num_bytes: int
    saved_at: float  # by `time.monotonic`


class FileStore:
    """Each new file deletes those that have expired, and the oldest ones if the store is full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = Lock()
        self._entries: dict[str, _Entry] = {}  # by id, the oldest first

    def add(self, content: bytes, name: str) -> str:
        """Return the file's id. Its `name` comes from a client, so it is no part of the path."""
        file_id = secrets.token_hex(16)
        with self._lock:
            (self._folder / file_id).write_bytes(content)
            self._entries[file_id] = _Entry(name=name, num_bytes=len(content), saved_at=time.monotonic())
            self._delete_old_files()
        return file_id

    def get(self, file_id: str) -> NamedBytes | None:
        with self._lock:
            if file_id not in self._entries:
                return None
            return NamedBytes.of((self._folder / file_id).read_bytes(), self._entries[file_id].name)

    def _delete_old_files(self) -> None:
        total_bytes = sum(entry.num_bytes for entry in self._entries.values())
        for file_id, entry in list(self._entries.items()):
            is_full = total_bytes > _MAX_TOTAL_BYTES or len(self._entries) > _MAX_FILES
            if not is_full and time.monotonic() - entry.saved_at < _MAX_AGE_SECONDS:
                return
            (self._folder / file_id).unlink(missing_ok=True)
            del self._entries[file_id]
            total_bytes -= entry.num_bytes
