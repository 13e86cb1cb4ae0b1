"""`embed`: a vector for each picture, saved with its path."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from ..data.files import expand_paths
from ..models.backbone import BackboneMixin
from ..speed.optimizing import optimize
from .opening import ModelSource, open_as_saved
from .prediction import read_batches

_ROWS_IN_MEMORY = 4096


def _chunks(paths: list[str], values: Path, width: int) -> Iterator[tuple[list[str], np.ndarray]]:
    for start in range(0, len(paths), _ROWS_IN_MEMORY):
        vectors = np.fromfile(values, "<f4", _ROWS_IN_MEMORY * width, offset=4 * start * width)
        yield paths[start : start + _ROWS_IN_MEMORY], vectors.reshape(-1, width)


def _write_npz(output: Path, paths: list[str], values: Path, width: int) -> None:
    np.savez(output, paths=np.array(paths))
    with ZipFile(output, "a") as archive, archive.open("embeddings.npy", "w", force_zip64=True) as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(paths), width)}
        np.lib.format.write_array_header_1_0(file, header)
        with values.open("rb") as source:
            shutil.copyfileobj(source, file)


def _write_parquet(output: Path, paths: list[str], values: Path, width: int) -> None:
    schema = pa.schema({"path": pa.string(), "embedding": pa.list_(pa.float32(), width)})
    with pq.ParquetWriter(output, schema) as writer:
        for names, vectors in _chunks(paths, values, width):
            writer.write_table(
                pa.table([names, pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)], schema=schema)
            )


def _write_jsonl(output: Path, paths: list[str], values: Path, width: int) -> None:
    with output.open("w", encoding="utf-8") as file:
        for names, vectors in _chunks(paths, values, width):
            for path, vector in zip(names, vectors, strict=True):
                print(json.dumps({"path": path, "embedding": vector.tolist()}), file=file)


_WRITERS = {".npz": _write_npz, ".parquet": _write_parquet, ".jsonl": _write_jsonl}


def _open_backbone(model: ModelSource, layer: int, mode: str | None) -> tuple[Any, Any]:
    network, processor = open_as_saved(model)
    backbone = network.base_model
    if isinstance(backbone, BackboneMixin):
        backbone.truncate(layer)
    elif layer != -1:
        raise ValueError(f"layer does not apply to {type(network).__name__}, which gives its last layer alone")
    return backbone if mode is None else optimize(backbone, mode), processor


def embed(
    model: ModelSource,
    paths: Iterable[str | os.PathLike],
    output: str | os.PathLike,
    *,
    layer: int = -1,
    batch_size: int = 16,
    optimize: str | None = None,
) -> Iterator[dict[str, Any]]:
    """Write one layer's pooled features. Yields a record for each bad file, then a summary."""
    output = Path(output)
    if (suffix := output.suffix.lower()) not in _WRITERS:
        raise ValueError(f"{output} must end in {', '.join(_WRITERS)}, so that paths and vectors stay together")
    files = list(dict.fromkeys(expand_paths(paths)))
    backbone, processor = _open_backbone(model, layer, optimize)
    output.parent.mkdir(parents=True, exist_ok=True)
    names: list[str] = []
    # Vectors wait on disk, so memory stays flat, and an earlier output stands until the new one is whole.
    with TemporaryDirectory(dir=output.parent, prefix=".embed-") as folder:
        values, whole = Path(folder, "values"), Path(folder, f"whole{suffix}")
        for batch in read_batches(processor, files, batch_size if processor.output_size else 1):
            good = {file: picture for file, picture in batch.items() if isinstance(picture, Tensor)}
            yield from ({"path": str(file), "error": str(error)} for file, error in batch.items() if file not in good)
            if good:
                inputs = send_to_device(processor.encode([*map(processor.frame, good.values())]), backbone.device)
                with torch.no_grad(), values.open("ab") as spool:
                    pooled = backbone(**inputs, pooled_only=True).pooler_output
                    spool.write(pooled.cpu().numpy().astype("<f4").tobytes())
                names += map(str, good)
        if not names:
            raise ValueError("none of the files could be read")
        _WRITERS[suffix](whole, names, values, pooled.shape[1])
        whole.replace(output)
    yield {"output": str(output), "num_images": len(names), "dimensions": pooled.shape[1]}
