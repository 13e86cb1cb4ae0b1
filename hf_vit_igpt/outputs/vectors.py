"""Embeddings with their paths, as a NumPy, Parquet or JSON Lines file."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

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
