"""Local Parquet files and WebDataset archives, grouped into splits by their names."""

import glob
import tarfile
from collections import defaultdict
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, IterableDataset
from datasets.exceptions import DatasetGenerationError
from datasets.packaged_modules.parquet.parquet import Parquet
from datasets.packaged_modules.webdataset.webdataset import WebDataset

from ...hardware import writable_folder
from ...models.errors import InputError, as_input_error
from ..files import is_image
from ..splits import split_words

SHARD_SUFFIXES = (".parquet", ".tar")


def shards_among(files: list[Path]) -> list[Path]:
    """The shards among a folder's files.

    Beside loose images, an archive is only what they came in, and a Parquet file counts only if it holds images too.
    """
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    archives = [file for file in files if file.suffix.lower() == ".tar"]
    if not any(map(is_image, files)):
        return tables or archives
    with as_input_error(f"cannot read a Parquet file in {files[0].parent}", pa.ArrowInvalid, OSError):
        return [table for table in tables if _has_file_column(table)]


def _has_file_column(table: Path) -> bool:
    """`datasets` stores an image as a struct with the field `bytes`."""
    column_types = pq.read_schema(table).types
    return any(pa.types.is_struct(column) and column.get_field_index("bytes") >= 0 for column in column_types)


def read_shards(files: list[Path], root: Path, streaming: bool) -> dict[str, Dataset | IterableDataset]:
    """A dataset for each split that the shards' paths below `root` name. If none names one, all are `train`."""
    by_split = defaultdict(list)
    for file in files:
        splits, _ = split_words(str(file.relative_to(root)))
        by_split[splits[-1] if splits else None].append(file)
    if None in by_split and len(by_split) > 1:
        raise InputError(f"cannot tell the split of {by_split[None][0]}: put train, validation or test in its name")
    return {name or "train": _load_split(shards, streaming) for name, shards in by_split.items()}


def _load_split(shards: list[Path], streaming: bool) -> Dataset | IterableDataset:
    # The builders are used directly, because `load_dataset` reports each call to a download counter on the internet.
    builder_class = WebDataset if shards[0].suffix.lower() == ".tar" else Parquet
    patterns = [glob.escape(str(file.absolute())) for file in shards]
    cache_dir = str(writable_folder(datasets.config.HF_DATASETS_CACHE))
    try:
        builder = builder_class(cache_dir=cache_dir, data_files={"train": patterns})
        if streaming:
            return builder.as_streaming_dataset("train")
        builder.download_and_prepare()
        return builder.as_dataset("train")
    except (DatasetGenerationError, tarfile.TarError, ValueError) as error:
        where = shards[0] if len(shards) == 1 else f"a shard in {shards[0].parent}"
        raise InputError(f"{where} is damaged, or unlike the others: {error.__cause__ or error}") from error
