"""`predict`: one record for each picture."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..data.files import expand_paths
from ..models.images import open_image
from .opening import ModelSource, open_trained

# Large photos are decoded whole before they shrink, so a batch also ends at this many values.
_VALUES_PER_BATCH = 200_000_000
_MOST_READERS = 8


def _read_in_threads(processor: Any, files: Sequence[Path], least_side: int | None) -> Iterator[Tensor | Exception]:
    def read(file: Path) -> Tensor | Exception:
        try:
            return processor.read(file if least_side is None else open_image(file, least_side))
        except (OSError, ValueError) as error:
            return error

    num_threads = min(torch.get_num_threads(), _MOST_READERS)
    with ThreadPoolExecutor(num_threads) as readers:
        for start in range(0, len(files), num_threads):  # a few at a time, or decoded pictures would pile up
            yield from list(readers.map(read, files[start : start + num_threads]))


def read_batches(
    processor: Any, files: Sequence[Path], batch_size: int, least_side: int | None = None
) -> Iterator[dict[Path, Tensor | Exception]]:
    """Decoded pictures in order, with the error in place of each that cannot be read."""
    if batch_size < 1:
        raise ValueError(f"batch_size={batch_size} must be at least 1")
    batch: dict[Path, Tensor | Exception] = {}
    pictures = _read_in_threads(processor, files, least_side)
    for file, picture in zip(tqdm(files, unit="image", leave=False), pictures, strict=True):
        batch[file] = picture
        num_values = sum(picture.numel() for picture in batch.values() if isinstance(picture, Tensor))
        if len(batch) == batch_size or num_values > _VALUES_PER_BATCH:
            yield batch
            batch = {}
    if batch:
        yield batch


def _output_stems(files: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Mirrors the inputs' folders, so that pictures of one name do not overwrite each other's results."""
    absolute = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100, as resolving would follow links
    root = os.path.commonpath([path.parent for path in absolute.values()])
    named = {file: folder / path.relative_to(root) for file, path in absolute.items()}
    stems = {file: path.with_suffix("") for file, path in named.items()}
    return stems if len(set(stems.values())) == len(stems) else named


def predict(
    model: ModelSource,
    paths: str | os.PathLike | Iterable[str | os.PathLike],
    *,
    batch_size: int = 16,
    output_dir: str | os.PathLike = "predictions",
    optimize: str | None = None,
    **task_options: Any,
) -> Iterator[dict[str, Any]]:
    """Yield a record for each file, and for each picture below each folder. A bad file's record holds `error`.

    Only tasks whose results are pictures write into `output_dir`. `optimize="fast"` also decodes large JPEG files at
    a reduced size. A detector takes `threshold` and `draw`.
    """
    files = list(dict.fromkeys(expand_paths([paths] if isinstance(paths, str | os.PathLike) else paths)))
    network, task = open_trained(model, optimize)
    task.check_options(task_options, task.predict_options)
    least_side = task.processor.least_side if optimize == "fast" and not task.predicts_places else None
    stems = _output_stems(files, Path(output_dir))
    for batch in read_batches(task.processor, files, batch_size, least_side):
        good = {file: picture for file, picture in batch.items() if isinstance(picture, Tensor)}
        with torch.no_grad():
            outputs = [stems[file] for file in good]
            results = task.predict(network, list(good.values()), outputs, **task_options) if good else []
        records = dict(zip(good, results, strict=True))
        for file, picture in batch.items():
            yield {"path": str(file), **records.get(file, {"error": str(picture)})}
