"""Local Parquet files and WebDataset archives, grouped into splits by their names."""

import glob
import tarfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, IterableDataset, load_dataset
from datasets.exceptions import DatasetGenerationError

from ...models.errors import InputError, as_input_error
from ..files import is_image
from ..splits import split_words

SHARD_SUFFIXES = (".parquet", ".tar")


def _holds_files(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def shards_among(files: list[Path]) -> list[Path]:
    """Beside loose images, an archive is what they came in, and a table is data only if it holds images too."""
    tables, archives = ([file for file in files if file.suffix.lower() == suffix] for suffix in SHARD_SUFFIXES)
    if any(map(is_image, files)):
        with as_input_error(f"cannot read a Parquet file in {files[0].parent}", pa.ArrowInvalid, OSError):
            return [table for table in tables if any(map(_holds_files, pq.read_schema(table).types))]
    return tables or archives


def read_shards(files: list[Path], root: Path, streaming: bool) -> dict[str, Any]:
    by_split = defaultdict(list)
    for file in files:
        splits, _ = split_words(str(file.relative_to(root)))
        by_split[splits[-1] if splits else None].append(file)
    if None in by_split and len(by_split) > 1:
        raise InputError(f"cannot tell the split of {by_split[None][0]}: put train, validation or test in its name")
    return {name or "train": _open(shards, streaming) for name, shards in by_split.items()}


def _open(shards: list[Path], streaming: bool) -> Dataset | IterableDataset:
    patterns = [glob.escape(str(file.absolute())) for file in shards]
    try:
        if shards[0].suffix.lower() == ".tar":
            return load_dataset("webdataset", data_files=patterns, split="train", streaming=streaming)
        return (IterableDataset if streaming else Dataset).from_parquet(patterns)
    except (DatasetGenerationError, tarfile.TarError, pa.ArrowInvalid) as error:
        where = shards[0] if len(shards) == 1 else f"a shard in {shards[0].parent}"
        raise InputError(f"{where} is damaged, or unlike the others: {error.__cause__ or error}") from error
