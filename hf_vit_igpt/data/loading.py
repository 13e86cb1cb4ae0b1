"""`load_images`: any supported source as a `DatasetDict` with standard splits and columns."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from datasets import Dataset, DatasetDict, IterableDataset, load_dataset, load_from_disk

from ..models.errors import InputError, NotFoundError, as_input_error
from ..models.remote_code import is_hub_id
from .archives import unzipped
from .bad_images import without_bad_images
from .columns import standardise
from .digits import load_digits
from .files import visible_files
from .folders import read_folder
from .object_columns import encode_objects
from .objects import BOX_FORMATS
from .shards import SHARD_SUFFIXES, read_shards, shards_among
from .splits import by_split_column, rename_splits, with_validation
from .streams import standardise_streams

Source: TypeAlias = str | os.PathLike | Dataset | IterableDataset | Mapping[str, Any]


def load_images(
    source: Source,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    mask_column: str | None = None,
    boxes: bool = True,
    box_format: str | None = None,
    pairs: bool = False,
    hold_out_classes: bool = False,
    data_config: str | None = None,
    validation_share: float = 0.1,
    split_seed: int = 0,
    streaming: bool = False,
    skip_bad_images: bool = False,
    validation_fraction: float | None = None,
) -> DatasetDict:
    """Load a folder or zip, Parquet or WebDataset shards, a Hub id (`data_config` picks its subset) or `"digits"`.

    The splits are `train`, `validation` and `test`, and the columns `image` and, where they exist, `label`, `mask` or
    `objects`. `box_format` tells how an `objects` column gives its boxes; `boxes=False` reads no boxes at all.
    With `pairs`, folders named `target` and `input` become the columns `image` and `degraded`.
    A source with no validation split gives `validation_fraction` (0.1) of each class for one; or, with
    `hold_out_classes` or queries and a gallery, that fraction of the classes whole.
    With `streaming`, `train` is an `IterableDataset`.
    `skip_bad_images` decodes every file first, and warns of each that it leaves out.
    `validation_share` is another name for `validation_fraction`. docs/data.md has the layouts.
    """
    fraction = validation_share if validation_fraction is None else validation_fraction
    if not 0 <= fraction < 1:
        name = "validation_share" if validation_fraction is None else "validation_fraction"
        raise InputError(f"{name}={fraction} must be at least 0 and under 1")
    if box_format not in (None, *BOX_FORMATS):
        raise InputError(f"box_format={box_format!r} must be one of {', '.join(BOX_FORMATS)}")
    splits = rename_splits(by_split_column(_read(source, data_config, streaming, boxes, pairs)))
    columns = image_column, label_column, mask_column
    if any(isinstance(split, IterableDataset) for split in splits.values()):
        splits = {
            name: each.to_iterable_dataset() if isinstance(each, Dataset) else each for name, each in splits.items()
        }
        return DatasetDict(standardise_streams(splits, columns, fraction, split_seed, skip_bad_images))
    if streaming:
        raise InputError("streaming is for Parquet and WebDataset shards; loose images are read one by one anyway")
    splits = encode_objects(standardise(splits, *columns, boxes=boxes), box_format)
    if skip_bad_images:
        splits = {name: without_bad_images(dataset, name) for name, dataset in splits.items()}
    return with_validation(splits, fraction, split_seed, hold_out_classes)


DATA_OPTIONS = tuple(load_images.__kwdefaults__ or ())


def _read(source: Source, data_config: str | None, streaming: bool, boxes: bool, pairs: bool) -> Mapping[str, Any]:
    if isinstance(source, Dataset | IterableDataset):
        return {"train": source}
    if isinstance(source, Mapping) and all(isinstance(split, Dataset | IterableDataset) for split in source.values()):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"data is a path, a Hub id, a Dataset or a dict of them by split, not a {type(source).__name__}"
        )
    if source == "digits" and not Path(source).exists():
        return load_digits()
    with as_input_error(f"cannot read {source}", OSError):
        path = unzipped(Path(source).expanduser())
        path.exists()  # raises for a name that is too long
    if path.is_file():
        if path.suffix.lower() not in SHARD_SUFFIXES:
            raise InputError(f"{source} is not a zip, Parquet or a .tar shard; give the folder that holds the images")
        return read_shards([path], path.parent, streaming)
    if any((path / name).is_file() for name in ("dataset_dict.json", "state.json")) and any(path.rglob("*.arrow")):
        with as_input_error(f"cannot read {source}", OSError, ValueError):
            return _read(load_from_disk(path), data_config, streaming, boxes, pairs)
    if path.is_dir():
        files = visible_files(path)
        shards = shards_among(files)
        return read_shards(shards, path, streaming) if shards else read_folder(path, files, boxes, pairs)
    if not is_hub_id(source):
        raise NotFoundError(f"{source} does not exist; data is a folder, shards, a Hub id (owner/name) or digits")
    try:
        return load_dataset(source, data_config, streaming=streaming)
    except (OSError, ValueError) as error:
        raise NotFoundError(f"{source} is no local path, and the Hub did not give it: {error}") from error
