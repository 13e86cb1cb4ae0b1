"""Writing a dataset that then belongs to the user, who will correct it in place."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..models.errors import ExistsError
from .files import explain_write_errors
from .folders import OutputFolder, remove

# No manifest lists such a dataset's files, so no later command replaces them. This file only keeps a model's
# guesses from becoming labels of the data that the folder lies in.
PRELABELS_MARK = ".hf-vit-igpt-prelabels"


@contextmanager
def create_dataset_folder(folder: OutputFolder) -> Iterator[Path]:
    """Yield a hidden folder to fill. Its content appears in `folder`, which must be empty, once it is complete."""
    with folder.locked(), explain_write_errors(folder.path):
        if present := sorted(entry.name for entry in folder.path.iterdir() if not entry.name.startswith(".")):
            raise ExistsError(
                f"pre-labels need a new or empty folder, but {folder.path} holds {present[0]}; choose another with "
                "--output_dir"
            )
        remove(folder.staging)
        folder.staging.mkdir()
        try:
            yield folder.staging
            entries = list(folder.staging.iterdir())
            if taken := [entry.name for entry in entries if (folder.path / entry.name).exists()]:
                raise ExistsError(f"{folder.path / taken[0]} appeared while the pre-labels were written, and stays")
            (folder.path / PRELABELS_MARK).touch()
            for entry in entries:
                entry.rename(folder.path / entry.name)
        finally:
            shutil.rmtree(folder.staging, ignore_errors=True)
