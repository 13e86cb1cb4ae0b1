"""Embeddings with their paths, as a NumPy, Parquet or JSON Lines file."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..models.errors import InputError, as_input_error

_ROWS_IN_MEMORY = 4096


def _chunks(paths: list[str], values: IO[bytes], width: int) -> Iterator[tuple[list[str], np.ndarray]]:
    for start in range(0, len(paths), _ROWS_IN_MEMORY):
        vectors = np.frombuffer(values.read(4 * _ROWS_IN_MEMORY * width), "<f4")
        yield paths[start : start + _ROWS_IN_MEMORY], vectors.reshape(-1, width)


def _write_npz(output: Path, paths: list[str], values: IO[bytes], width: int) -> None:
    np.savez(output, paths=np.array(paths))
    with ZipFile(output, "a") as archive, archive.open("embeddings.npy", "w", force_zip64=True) as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(paths), width)}
        np.lib.format.write_array_header_1_0(file, header)
        shutil.copyfileobj(values, file)


def _write_parquet(output: Path, paths: list[str], values: IO[bytes], width: int) -> None:
    schema = pa.schema({"path": pa.string(), "embedding": pa.list_(pa.float32(), width)})
    with pq.ParquetWriter(output, schema) as writer:
        for names, vectors in _chunks(paths, values, width):
            embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)
            writer.write_table(pa.table([names, embeddings], schema=schema))


def _write_jsonl(output: Path, paths: list[str], values: IO[bytes], width: int) -> None:
    with output.open("w", encoding="utf-8") as file:
        for names, vectors in _chunks(paths, values, width):
            for path, vector in zip(names, vectors, strict=True):
                print(json.dumps({"path": path, "embedding": vector.tolist()}), file=file)


# Each reads little-endian float32 rows from `values`, so that memory stays flat.
VECTOR_WRITERS = {".npz": _write_npz, ".parquet": _write_parquet, ".jsonl": _write_jsonl}


def _read_npz(file: Path) -> tuple[list[Any], np.ndarray]:
    with np.load(file, allow_pickle=False) as archive:
        return archive["paths"].tolist(), archive["embeddings"].astype(np.float32, copy=False)


def _read_parquet(file: Path) -> tuple[list[Any], np.ndarray]:
    table = pq.read_table(file, columns=["path", "embedding"])
    rows = table["embedding"].to_numpy(zero_copy_only=False)
    return table["path"].to_pylist(), np.stack(list(rows), dtype=np.float32)


def _read_jsonl(file: Path) -> tuple[list[Any], np.ndarray]:
    paths = []
    rows = []
    with file.open(encoding="utf-8") as lines:
        for record in map(json.loads, filter(str.strip, lines)):
            paths.append(record["path"])
            rows.append(np.array(record["embedding"], np.float32))
    return paths, np.stack(rows)


VECTOR_READERS = {".npz": _read_npz, ".parquet": _read_parquet, ".jsonl": _read_jsonl}


def read_vectors(file: Path) -> tuple[list[str], np.ndarray]:
    """The paths, and their embeddings as (paths, dimensions) in float32."""
    problem = f"{file} is not a file of paths and embeddings, as `embed` writes"
    with as_input_error(problem, OSError, EOFError, BadZipFile, KeyError, TypeError, ValueError):
        paths, vectors = VECTOR_READERS[file.suffix.lower()](file)
    has_paths = isinstance(paths, list) and all(isinstance(path, str) for path in paths)
    if not (has_paths and vectors.ndim == 2 and vectors.size and len(paths) == len(vectors)):
        raise InputError(f"{problem}: it needs one vector for each path")
    if not np.isfinite(vectors).all():
        raise InputError(f"{problem}: some of its values are not finite")
    return paths, vectors
