"""`load_images`: any supported source as a `DatasetDict` with standard splits and columns."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from datasets import Dataset, DatasetDict, load_dataset

from .columns import standardise
from .digits import load_digits
from .files import visible_files
from .folders import read_folder
from .splits import rename_splits, split_name, with_validation

Source = str | os.PathLike | Dataset | Mapping[str, Dataset]

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_images(
    source: Source,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    mask_column: str | None = None,
    data_config: str | None = None,
    validation_share: float = 0.1,
    split_seed: int = 0,
) -> DatasetDict:
    """Load a folder, Parquet files, a Hub data set (`data_config` picks its subset) or `"digits"`.

    The splits are `train`, `validation` and `test`, and the columns `image` and, where they exist, `label` or `mask`.
    A source with no validation split gives `validation_share` of each class for one. docs/data.md has the layouts.
    """
    if not 0 <= validation_share < 1:
        raise ValueError(f"validation_share={validation_share} must be at least 0 and under 1")
    splits = rename_splits(_read(source, data_config))
    splits = standardise(splits, image_column, label_column, mask_column)
    return with_validation(splits, validation_share, split_seed)


def _read(source: Source, data_config: str | None) -> Mapping[str, Dataset]:
    if isinstance(source, Dataset):
        return {"train": source}
    if isinstance(source, Mapping):
        return source
    if source == "digits" and not Path(source).exists():
        return load_digits()
    path = Path(source).expanduser()
    if path.is_file():
        if path.suffix.lower() != ".parquet":
            raise ValueError(f"{source} is a file but not Parquet; give the folder that holds the images")
        return _read_parquet([path], path.parent)
    if path.is_dir():
        files = visible_files(path)
        tables = [file for file in files if file.suffix.lower() == ".parquet"]
        return _read_parquet(tables, path) if tables else read_folder(path, files)
    if not isinstance(source, str) or not HUB_ID.fullmatch(source):
        raise FileNotFoundError(f"{source} does not exist; data is a folder, Parquet, a Hub id (owner/name) or digits")
    try:
        return load_dataset(source, data_config)
    except OSError as error:
        raise FileNotFoundError(f"{source} is no local path, and the Hub did not give it: {error}") from error


def _read_parquet(files: list[Path], root: Path) -> dict[str, Dataset]:
    by_split = defaultdict(list)
    for file in files:
        words = re.split(r"[^A-Za-z]+", str(file.relative_to(root)))
        by_split[next(filter(None, map(split_name, reversed(words))), None)].append(file)
    if None in by_split and len(by_split) > 1:
        raise ValueError(f"cannot tell the split of {by_split[None][0]}: put train, validation or test in its name")
    return {
        name or "train": Dataset.from_parquet([glob.escape(str(file.absolute())) for file in shards])
        for name, shards in by_split.items()
    }
