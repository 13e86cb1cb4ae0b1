"""`embed`: a vector for each picture, saved with its path."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from ..data.files import expand_paths
from .opening import ModelSource, open_as_saved
from .prediction import read_batches


def _write_npz(output: Path, paths: list[str], vectors: np.ndarray) -> None:
    with output.open("wb") as file:
        np.savez(file, paths=np.array(paths), embeddings=vectors)


def _write_parquet(output: Path, paths: list[str], vectors: np.ndarray) -> None:
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    pq.write_table(pa.table({"path": paths, "embedding": column}), output)


def _write_jsonl(output: Path, paths: list[str], vectors: np.ndarray) -> None:
    with output.open("w", encoding="utf-8") as file:
        for path, vector in zip(paths, vectors, strict=True):
            print(json.dumps({"path": path, "embedding": vector.tolist()}), file=file)


_WRITERS = {".npz": _write_npz, ".parquet": _write_parquet, ".jsonl": _write_jsonl}


def embed(
    model: ModelSource,
    paths: Iterable[str | os.PathLike],
    output: str | os.PathLike,
    *,
    layer: int = -1,
    batch_size: int = 16,
) -> Iterator[dict[str, Any]]:
    """Write one layer's pooled features. Yields a record for each bad file, then a summary."""
    output = Path(output)
    if output.suffix.lower() not in _WRITERS:
        raise ValueError(f"{output} must end in {', '.join(_WRITERS)}, so that paths and vectors stay together")
    files = list(dict.fromkeys(expand_paths(paths)))
    network, processor = open_as_saved(model)
    output.parent.mkdir(parents=True, exist_ok=True)
    names: list[str] = []
    vectors = []
    for batch in read_batches(processor, files, batch_size):
        good = {file: picture for file, picture in batch.items() if isinstance(picture, Tensor)}
        yield from ({"path": str(file), "error": str(error)} for file, error in batch.items() if file not in good)
        if good:
            (inputs,) = processor.encode([processor.frame(picture) for picture in good.values()]).values()
            with torch.no_grad():
                (pooled,) = network.base_model.features(inputs.to(network.device), [layer], form="pooled")
            vectors.append(pooled.cpu().numpy().copy())  # a view would keep every token alive
            names += map(str, good)
    if not names:
        raise ValueError("none of the files could be read")
    _WRITERS[output.suffix.lower()](output, names, np.concatenate(vectors))
    yield {"output": str(output), "num_images": len(names), "dimensions": vectors[0].shape[1]}
