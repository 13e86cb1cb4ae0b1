"""`load_images`: any supported source as a `DatasetDict` with standard splits and columns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

from datasets import Dataset, DatasetDict, IterableDataset, load_from_disk

from ..models.errors import InputError, as_input_error
from ..models.remote_code import is_hub_id
from .bad_images import without_bad_images
from .columns import standardise, without_withheld_masks
from .evidence.folder import Folder, Options
from .files import visible_files
from .groups import group_column, grouped_by
from .label_maps import read_label_map
from .labels import encode_labels
from .layouts import LAYOUTS, TARGETS
from .object_columns import encode_objects
from .objects import BOX_FORMATS
from .sources.archives import unzipped
from .sources.digits import load_digits
from .sources.folders import read_folder
from .sources.found import LoadedData
from .sources.hub import read_hub, unknown_source
from .sources.shards import SHARD_SUFFIXES, read_shards, shards_among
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
    target: str | None = None,
    layout: str | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    label_pattern: str | None = None,
    label_separator: str | None = None,
    group_by: str | None = None,
) -> DatasetDict:
    """Load a folder or zip, Parquet or WebDataset shards, a Hub id (`data_config` picks its subset) or `"digits"`.

    The splits are `train`, `validation` and `test`, and the columns `image` and, where they exist, `label`, `mask` or
    `objects`. `box_format` tells how an `objects` column gives its boxes; `boxes=False` reads no boxes at all.
    Where a folder offers several, `target` says which to read: `labels`, `masks`, `boxes`, `pairs` (a column
    `degraded`; `pairs=True` says the same) or just `images`. `layout` overrides the choice of its layout.
    `include` and `exclude` are globs: the images to keep, and the files to pass over. `label_pattern` is a regular
    expression whose group finds the class in a file's name, and `label_separator` parts the labels in a table's cell.
    A source with no validation split gives `validation_fraction` (0.1) of each class for one; or, with
    `hold_out_classes` or queries and a gallery, that fraction of the classes whole.
    `group_by`, a column or a regular expression on the path, keeps a patient's or a video's images on one side.
    With `streaming`, `train` is an `IterableDataset`.
    `skip_bad_images` decodes every file first, and warns of each that it leaves out.
    `validation_share` is another name for `validation_fraction`. docs/data.md has the layouts.
    """
    return find_data(**locals()).splits


DATA_OPTIONS = tuple(load_images.__kwdefaults__ or ())
_FOLDER_OPTIONS = ("layout", "include", "exclude", "label_pattern", "label_separator")


def find_data(source: Source, *, holds_out: bool = True, **arguments: Any) -> LoadedData:
    """`load_images`, with how the data was read. Without `holds_out`, stored data gets no validation split."""
    given = (load_images.__kwdefaults__ or {}) | arguments
    name = "validation_share" if given["validation_fraction"] is None else "validation_fraction"
    fraction, seed, skip_bad = given[name], given["split_seed"], given["skip_bad_images"]
    if not 0 <= fraction < 1:
        raise InputError(f"{name}={fraction} must be at least 0 and under 1")
    for name, choices in (("box_format", BOX_FORMATS), ("layout", LAYOUTS), ("target", TARGETS)):
        if given[name] not in (None, *choices):
            raise InputError(f"{name}={given[name]!r} must be one of {', '.join(choices)}")
    globs = {
        name: [given[name]] if isinstance(given[name], str) else given[name] or () for name in ("include", "exclude")
    }
    given |= globs | {"target": given["target"] or ("pairs" if given["pairs"] else None)}
    options = Options(**{field.name: given[field.name] for field in fields(Options)})

    found = _read(source, options, given["data_config"], given["streaming"])
    if found.folder is None and (unused := [name for name in _FOLDER_OPTIONS if given[name]]):
        raise InputError(f"{unused[0]} is for a folder of images, but {found.why}")
    splits = found.splits if found.folder else rename_splits(by_split_column(found.splits))
    columns = options.image_column, options.label_column, options.mask_column
    if any(isinstance(split, IterableDataset) for split in splits.values()):
        splits = {
            name: each.to_iterable_dataset() if isinstance(each, Dataset) else each for name, each in splits.items()
        }
        if given["group_by"]:
            raise InputError("a stream cannot be grouped; put its validation images in shards of their own")
        return found._replace(splits=DatasetDict(standardise_streams(splits, columns, fraction, seed, skip_bad)))
    if given["streaming"]:
        raise InputError("streaming is for Parquet and WebDataset shards; loose images are read one by one anyway")
    boxes = options.boxes and options.target in (None, "boxes")
    group_by, root = given["group_by"], str(found.folder.root.absolute()) if found.folder else None
    is_column = group_by and any(group_column(split, group_by) for split in splits.values())
    if is_column:  # before other columns are dropped
        splits = {name: grouped_by(each, group_by, root, name == "train") for name, each in splits.items()}
    splits = encode_labels(splits, are_checked=True) if found.folder else standardise(splits, *columns, boxes=boxes)
    if group_by and not is_column:
        splits = {name: grouped_by(each, group_by, root, name == "train") for name, each in splits.items()}
    splits = without_withheld_masks(encode_objects(splits, given["box_format"]) if boxes else splits)
    if skip_bad:
        splits = {name: without_bad_images(dataset, name) for name, dataset in splits.items()}
    return found._replace(splits=with_validation(splits, fraction * holds_out, seed, given["hold_out_classes"]))


def _read(source: Source, options: Options, data_config: str | None, streaming: bool) -> LoadedData:
    if isinstance(source, Dataset | IterableDataset):
        source = {"train": source}
    if isinstance(source, Mapping) and all(isinstance(split, Dataset | IterableDataset) for split in source.values()):
        return LoadedData(source, "dataset", "the data is in memory")
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"data is a path, a Hub id, a Dataset or a dict of them by split, not a {type(source).__name__}"
        )
    if source == "digits" and not Path(source).exists():
        return LoadedData(load_digits(), "digits", "the digits are built in")
    with as_input_error(f"cannot read {source}", OSError):
        path = unzipped(Path(source).expanduser())
        path.exists()  # raises for a name that is too long
    if path.is_file():
        if path.suffix.lower() not in SHARD_SUFFIXES:
            raise InputError(f"{source} is not a zip, Parquet or a .tar shard; give the folder that holds the images")
        return LoadedData(read_shards([path], path.parent, streaming), "shards", f"{path.name} is a shard")
    if not path.is_dir():
        if not is_hub_id(source):
            raise unknown_source(source)
        return read_hub(str(source), data_config, streaming, with_legend=options.target in (None, "masks"))
    if any((path / name).is_file() for name in ("dataset_dict.json", "state.json")) and any(path.rglob("*.arrow")):
        with as_input_error(f"cannot read {source}", OSError, ValueError):
            saved = _read(load_from_disk(path), options, data_config, streaming)
        found = saved._replace(why="`datasets` saved this folder")
    elif shards := shards_among(files := visible_files(path)):
        found = LoadedData(read_shards(shards, path, streaming), "shards", f"the folder holds {len(shards):,} shards")
    else:
        return read_folder(Folder(path, files, options))
    label_map = next(chain(path.glob("id2label.json"), path.glob("*/id2label.json")), None)
    return found._replace(
        label_map=read_label_map(label_map) if label_map and options.target in (None, "masks") else None
    )
