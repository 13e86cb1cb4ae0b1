"""Giving a Hub dataset, shards or a stream the standard column of values."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from datasets import ClassLabel, Dataset, Features, IterableDataset, Value

from ..models.errors import InputError
from .columns import holds_images
from .labels import UNLABELLED
from .options import ReadOptions
from .rows import without_decoding
from .splits import GROUP
from .values import VALUES_COLUMN, ReadValues, choose_value_columns, read_values, target_names

_ROWS_SEEN = 1000  # to choose the columns


def _other_columns(split: Dataset | IterableDataset) -> list[str]:
    return [name for name, feature in split.features.items() if not holds_images(feature) and name != GROUP]


def _decode_classes(features: Features, columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """A `ClassLabel` of ages holds the position of each age in its list, and not the age."""
    decoded = dict(columns)
    for name, cells in columns.items():
        if isinstance(features[name], ClassLabel):
            names = features[name].names
            decoded[name] = [None if cell in (None, UNLABELLED) else names[cell] for cell in cells]
    return decoded


def _sample(split: Dataset | IterableDataset, names: list[str]) -> dict[str, list[Any]]:
    columns = split.select_columns(names).with_format(None)
    if isinstance(columns, Dataset):
        batch = columns[:: 1 + len(columns) // _ROWS_SEEN]
    else:
        batch = next(columns.iter(_ROWS_SEEN))
    return _decode_classes(split.features, batch)


def _choose(splits: Mapping[str, Any], options: ReadOptions) -> list[str]:
    first = splits.get("train", next(iter(splits.values())))
    names = _other_columns(first)
    columns = _sample(first, names) if names else {}
    return choose_value_columns(columns, options.label_column, options.group_by, "the data")


def _feature(names: list[str]) -> dict[str, Value]:
    return dict.fromkeys(names, Value("float64"))


def _is_withheld(values: ReadValues) -> bool:
    """A test split on the Hub may hold blanks, or -1, in place of its numbers."""
    numbers = {number for row in values.rows.values() for number in row.values()}
    return numbers <= {UNLABELLED} and len(values.blank_rows) == len(values.faults)


def _read_columns(split: Dataset, headings: list[str]) -> dict[str, list[Any]]:
    return _decode_classes(split.features, split.select_columns(headings).with_format(None)[:])


def encode_values(splits: Mapping[str, Dataset], options: ReadOptions, defects: list[str]) -> dict[str, Dataset]:
    """Keep the images and the groups, and add the values. A row that lacks a number is dropped, and is a defect."""
    if any(map(target_names, splits.values())):
        return dict(splits)
    headings = _choose(splits, options)
    holders = {name: split for name, split in splits.items() if headings and set(headings) <= set(split.features)}
    encoded = {name: split.remove_columns(_other_columns(split)) for name, split in splits.items()}
    for name, split in holders.items():
        place = f"row {{}} of the {name} split".format
        values = read_values(_read_columns(split, headings), place, options.decimal_mark)
        if name == "test" and _is_withheld(values):
            continue
        defects += values.faults.values()
        rows = sorted(values.rows)
        if not rows:
            del encoded[name]
            continue
        kept = encoded[name].select(rows) if values.faults else encoded[name]
        encoded[name] = kept.add_column(
            VALUES_COLUMN, [values.rows[row] for row in rows], feature=_feature(values.names)
        )
    return encoded


def _encode_batch(features: Features, headings: list[str], options: ReadOptions, batch: Any) -> dict[str, list[Any]]:
    columns = _decode_classes(features, {name: batch[name] for name in headings})
    values = read_values(columns, lambda _: "a row of the stream", options.decimal_mark or ".")
    if values.faults and not options.skip_bad_images:
        raise InputError(f"{next(iter(values.faults.values()))}. To go on without such rows, pass --skip_bad_images")
    rows = sorted(values.rows)
    images = {name: [batch[name][row] for row in rows] for name in features if holds_images(features[name])}
    return images | {VALUES_COLUMN: [values.rows[row] for row in rows]}


def encode_streamed_values(streams: Mapping[str, IterableDataset], options: ReadOptions) -> dict[str, IterableDataset]:
    """`encode_values` for streams, whose rows are checked as they come."""
    if any(map(target_names, streams.values())):
        return dict(streams)
    headings = _choose(streams, options)
    encoded = {}
    for name, stream in streams.items():
        others = _other_columns(stream)
        encoded[name] = stream.remove_columns(others)
        if not headings or not set(headings) <= set(stream.features):
            continue
        sample = read_values(_sample(stream, headings), lambda _: "a row of the stream", options.decimal_mark or ".")
        if name == "test" and _is_withheld(sample):
            continue
        undecoded = without_decoding(stream)
        features = Features({column: undecoded.features[column] for column in encoded[name].features})
        features[VALUES_COLUMN] = _feature(sample.names)
        encode = partial(_encode_batch, undecoded.features, headings, options)
        # One row at a time, so that the stream holds no more images in memory than it did.
        encoded[name] = undecoded.map(encode, batched=True, batch_size=1, remove_columns=others, features=features)
    return encoded
