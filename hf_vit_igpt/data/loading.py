"""`load_images`: any supported source as a `DatasetDict` with standard splits and columns."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeAlias

from datasets import Dataset, DatasetDict, IterableDataset, load_from_disk

from ..models.errors import InputError, UnusedOptionError, as_input_error
from ..models.remote_code import is_hub_id
from ..ranges import check_given_values
from .anomalies import mark_anomalies
from .bad_images import without_bad_rows
from .columns import standardise, without_withheld_masks
from .files import visible_files
from .folders.label_columns import UNCERTAIN_CHOICES
from .folders.refusals import format_inspect_command
from .groups import group_column, grouped_by
from .label_maps import read_label_map
from .labels import encode_labels
from .layouts import LAYOUTS
from .numbers import DECIMAL_MARKS
from .object_columns import encode_objects, find_box_formats, lacks_box_format
from .objects import BOX_FORMATS
from .options import ANOMALIES, BOXES, COLUMN_OF_TARGET, MASKS, PAIRS, VALUES, ReadOptions
from .sources.archives import unzip
from .sources.digits import load_digits
from .sources.folders import read_folder
from .sources.found import LoadedData
from .sources.hub import read_hub, unknown_source
from .sources.shards import SHARD_SUFFIXES, read_shards, shards_among
from .splits import by_split_column, rename_splits, split_name, with_validation
from .streams import standardise_streams
from .unused_options import find_unused_options
from .value_columns import encode_streamed_values, encode_values

logger = logging.getLogger(__name__)

Source: TypeAlias = str | os.PathLike | Dataset | IterableDataset | Mapping[str, Any]


def load_images(
    source: Source,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    mask_column: str | None = None,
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
    image_pattern: str | None = None,
    mask_pattern: str | None = None,
    uncertain_as: str | None = None,
    train_split: str | None = None,
    decimal_mark: str | None = None,
    good_class: str | None = None,
) -> DatasetDict:
    """Load a folder or zip, Parquet or WebDataset shards, a Hub id or `"digits"`.

    The splits are `train`, `validation` and `test`. The columns are `image` and, where they exist, `label`, `mask`,
    `objects`, `degraded` or `values`. docs/layouts.md says how a folder is read.

    Args:
        source: A path, a Hub id, `"digits"`, a dataset, or a dict of datasets by split.
        image_column: The column of the images, where it is not found by its name.
        label_column: That of the labels, or several columns of marks or of numbers, joined by commas.
        mask_column: That of the masks.
        box_format: How an `objects` column gives its boxes.
        pairs: The same as `target="pairs"`.
        hold_out_classes: Validate on whole classes, as re-identification does.
        data_config: The subset of a Hub dataset.
        validation_share: Another name for `validation_fraction`.
        split_seed: The seed of the validation split.
        streaming: Give `train` as an `IterableDataset`.
        skip_bad_images: Leave out, with a warning, each image whose file, mask or annotation cannot be used.
        validation_fraction: How much of each class is held out where there is no validation split (0.1).
        target: What to read: `labels`, `masks`, `boxes`, `pairs`, `values` (numbers to predict), `anomalies` or just
            `images`.
        layout: The name of the layout to read a folder as. Files that it does not explain are then left out.
        include: Globs of the images to keep.
        exclude: Globs of the files and folders to pass over.
        label_pattern: A regular expression whose group finds the class in a file's name.
        label_separator: What parts the labels in a table's cell, or `none`.
        group_by: A column or a regular expression on the path, which keeps a patient's images on one side; or
            `duplicates` or `lookalikes`. docs/splits.md has the details.
        image_pattern: A template of the images' paths, such as `{split}/{label}/*.jpg`.
        mask_pattern: A template of the masks' paths, such as `{split}/masks/{id}_manual.gif`. For pairs, it
            names the degraded images.
        uncertain_as: What a mark of -1 in a table counts as: `no`, `yes`, or `skip` to leave its image out.
        train_split: The split to train on, for data that has none named `train`.
        decimal_mark: `.` or `,`, for numbers to predict that could have either, such as 1,250.
        good_class: For anomalies, the class of the good images, if it has no such name as `good` or `ok`.
    """
    return find_data(**locals()).splits


DATA_OPTIONS = tuple(load_images.__kwdefaults__ or ())
_CHOICES = {
    "box_format": BOX_FORMATS,
    "decimal_mark": DECIMAL_MARKS,
    "layout": tuple(layout.name for layout in LAYOUTS),
    "target": tuple(COLUMN_OF_TARGET),
    "uncertain_as": UNCERTAIN_CHOICES,
}


def _parse_options(given: dict[str, Any]) -> ReadOptions:
    for name, choices in _CHOICES.items():
        if given[name] not in (None, *choices):
            raise InputError(f"{name}={given[name]!r} must be one of {', '.join(choices)}")
    if given["decimal_mark"] and given["target"] != VALUES:
        raise InputError("decimal_mark applies only to the numbers that the regression task predicts")
    if given["good_class"] is not None and given["target"] != ANOMALIES:
        raise InputError("good_class applies only to the anomaly task")
    values = {field.name: given[field.name] for field in fields(ReadOptions)}
    for name in ("include", "exclude"):
        values[name] = [given[name]] if isinstance(given[name], str) else list(given[name] or ())
    if given["pairs"] and not given["target"]:
        values["target"] = PAIRS
    if given["label_separator"] == "":
        values["label_separator"] = "none"
    return ReadOptions(**values)


def find_data(
    source: Source,
    *,
    holds_out: bool = True,
    lists_defects: bool = False,
    inherited: Collection[str] = (),
    **arguments: Any,
) -> LoadedData:
    """`load_images`, with how the data was read.

    Without `holds_out`, stored data gets no validation split. With `lists_defects`, an image whose annotation cannot be
    used is no error: it is left out, and listed in the result. An argument that does nothing is refused, unless it
    is `inherited` from an earlier run.
    """
    given = (load_images.__kwdefaults__ or {}) | arguments
    check_given_values({"data": source, **given})
    fraction = given["validation_share"] if given["validation_fraction"] is None else given["validation_fraction"]
    options = _parse_options(given)

    found = _read(source, options, given["streaming"])
    for error in find_unused_options(found, options):
        if error.name not in inherited:
            raise error
    found = replace(found, splits=_name_splits(found, given["train_split"], is_inherited="train_split" in inherited))
    if any(isinstance(split, IterableDataset) for split in found.splits.values()):
        return replace(found, splits=_standardise_streams(found.splits, options, fraction, given["split_seed"]))
    if given["streaming"]:
        raise InputError("streaming is for Parquet and WebDataset shards; loose images are read one by one anyway")

    splits = _standardise_stored(found, options)
    if options.target == BOXES and lacks_box_format(splits):
        raise InputError(_ask_for_box_format(source, options, splits))
    if options.skip_bad_images and splits:
        for defect in found.defects:
            logger.warning(f"Skipped: {defect}")
        found.defects.clear()
        splits = without_bad_rows(splits, found.label_map)
    elif found.defects and not (lists_defects and splits):
        raise InputError(_describe_defects(source, options, found.defects, can_be_skipped=bool(splits)))
    splits = with_validation(splits, fraction if holds_out else 0, given["split_seed"], options.hold_out_classes)
    return replace(found, splits=splits)


def _name_splits(found: LoadedData, train_split: str | None, is_inherited: bool) -> dict[str, Any]:
    splits = found.splits if found.folder else rename_splits(by_split_column(found.splits))
    trained = split_name(train_split or "")
    if "train" in splits:
        if train_split and trained != "train" and not is_inherited:
            raise UnusedOptionError("train_split", "would do nothing: the data has a train split", cause="data")
        return dict(splits)
    return {"train" if name == trained else name: split for name, split in splits.items()}


def _describe_defects(source: Source, options: ReadOptions, defects: list[str], can_be_skipped: bool) -> str:
    message = defects[0] if len(defects) == 1 else f"{defects[0]} (the first of {len(defects):,} defects)"
    if not can_be_skipped:
        return message
    message += ". To go on without such files, pass --skip_bad_images"
    if isinstance(source, str | os.PathLike):
        message += f":\n  {format_inspect_command(source, replace(options, skip_bad_images=True))}"
    return message


def _ask_for_box_format(source: Source, options: ReadOptions, splits: dict[str, Dataset]) -> str:
    lines = [f"the data does not say how it gives boxes; set box_format to {', '.join(BOX_FORMATS)}."]
    if isinstance(source, str | os.PathLike):
        for box_format in find_box_formats(splits):
            command = format_inspect_command(source, replace(options, box_format=box_format))
            lines += [f"The boxes fit their images as {box_format}:", f"  {command}"]
    return "\n".join(lines)


def _standardise_streams(splits: Mapping[str, Any], options: ReadOptions, fraction: float, seed: int) -> DatasetDict:
    if options.group_by:
        raise InputError("a stream cannot be grouped; put its validation images in shards of their own")
    if options.target == ANOMALIES:
        raise InputError("anomaly detection reads its images twice, which a stream cannot do; leave streaming off")
    streams = {name: each.to_iterable_dataset() if isinstance(each, Dataset) else each for name, each in splits.items()}
    if options.target == VALUES and all(stream.features for stream in streams.values()):
        streams = encode_streamed_values(streams, options)
        options = replace(options, label_column=None)
    columns = options.image_column, options.label_column, options.mask_column
    return DatasetDict(standardise_streams(streams, columns, fraction, seed, options.skip_bad_images))


def _standardise_stored(found: LoadedData, options: ReadOptions) -> dict[str, Dataset]:
    """Adds to the defects of `found` those of an `objects` column, and the rows that lack a number to predict."""
    splits = found.splits
    group_by = options.group_by
    root = str(found.folder.root.absolute()) if found.folder else None
    is_grouped_by_column = group_by and any(group_column(split, group_by) for split in splits.values())
    reads_boxes = options.target in (None, BOXES)
    if group_by and is_grouped_by_column:  # before other columns are dropped
        splits = {name: grouped_by(split, group_by, root, name == "train") for name, split in splits.items()}
    if found.folder:
        splits = encode_labels(splits, are_checked=True)
    elif options.target == VALUES:
        splits = standardise(encode_values(splits, options, found.defects), options.image_column, boxes=False)
    else:
        splits = standardise(splits, options.image_column, options.label_column, options.mask_column, boxes=reads_boxes)
        splits = without_withheld_masks(splits)
    if group_by and not is_grouped_by_column:
        splits = {name: grouped_by(split, group_by, root, name == "train") for name, split in splits.items()}
    if options.target == ANOMALIES:
        splits = mark_anomalies(splits, options.good_class)
    return encode_objects(splits, options.box_format, found.defects) if reads_boxes else splits


def _read(source: Source, options: ReadOptions, streaming: bool) -> LoadedData:
    if isinstance(source, Dataset | IterableDataset):
        source = {"train": source}
    if isinstance(source, Mapping) and all(isinstance(split, Dataset | IterableDataset) for split in source.values()):
        return LoadedData(source, "dataset", "the data is in memory")
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise InputError(f"data is a path, a Hub id, a Dataset or a dict of them by split, not a {kind}")
    if source == "digits" and not Path(source).exists():
        return LoadedData(load_digits(), "digits", "the digits are built in")
    with as_input_error(f"cannot read {source}", OSError):
        path = unzip(Path(source).expanduser())
        path.exists()  # raises for a name that is too long
    if path.is_file():
        if path.suffix.lower() not in SHARD_SUFFIXES:
            raise InputError(f"{source} is not a zip, Parquet or a .tar shard; give the folder that holds the images")
        return LoadedData(read_shards([path], path.parent, streaming), "shards", f"{path.name} is a shard")
    if path.is_dir():
        return _read_directory(source, path, options, streaming)
    if not is_hub_id(source):
        raise unknown_source(source)
    return read_hub(str(source), options.data_config, streaming, options.target in (None, MASKS))


def _read_directory(source: Source, path: Path, options: ReadOptions, streaming: bool) -> LoadedData:
    if any((path / name).is_file() for name in ("dataset_dict.json", "state.json")) and any(path.rglob("*.arrow")):
        with as_input_error(f"cannot read {source}", OSError, ValueError):
            found = replace(_read(load_from_disk(path), options, streaming), why="`datasets` saved this folder")
    else:
        files = visible_files(path)
        shards = shards_among(files)
        if not shards:
            return read_folder(source, path, files, options)
        found = LoadedData(read_shards(shards, path, streaming), "shards", f"the folder holds {len(shards):,} shards")
    label_maps = [*path.glob("id2label.json"), *path.glob("*/id2label.json")]
    if label_maps and options.target in (None, MASKS):
        return replace(found, label_map=read_label_map(label_maps[0]))
    return found
