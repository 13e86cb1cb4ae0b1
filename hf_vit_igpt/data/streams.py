"""Splits of data too large to store. The training split stays a stream; the held-out ones are copied to disk."""

import hashlib
import logging
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from datasets import Dataset, Features, Image, IterableDataset
from datasets.fingerprint import Hasher

from ..models.errors import InputError
from .bad_images import are_readable, image_columns
from .columns import IMAGE_COLUMNS, standard_columns
from .labels import class_names, encode_labels
from .rows import without_decoding
from .sources.archives import scratch_folder, scratch_folder_of_launch

logger = logging.getLogger(__name__)

_ROWS_FOR_VALIDATION = 10_000  # `validation_fraction` is of these


def standardise_streams(
    splits: Mapping[str, IterableDataset],
    columns: tuple[str | None, str | None, str | None],
    validation_fraction: float,
    seed: int,
    skip_bad: bool,
) -> dict[str, Any]:
    if not all(stream.features for stream in splits.values()):
        raise InputError("streaming needs Parquet or WebDataset shards, whose columns are known before they are read")
    streams = {
        name: without_decoding(standard_columns(without_decoding(stream), *columns)) for name, stream in splits.items()
    }
    if skip_bad:
        streams = {name: each.filter(are_readable, input_columns=image_columns(each)) for name, each in streams.items()}
    train = streams.pop("train", None)
    held_out = {name: _stored(stream) for name, stream in streams.items()}
    if train is not None and validation_fraction and "validation" not in held_out:
        candidates = train.shuffle(seed).take(_ROWS_FOR_VALIDATION)
        if rows := [row for row in candidates if _digest(row["image"], seed) < validation_fraction * 2**64]:
            held_out = {"validation": Dataset.from_list(rows, train.features), **held_out}
            taken = frozenset(_digest(row["image"], seed) for row in rows)
            train = train.filter(partial(_is_left, taken, seed), input_columns="image")
    standard = encode_labels(held_out) if train is None else _encode_with_stream(train, held_out)
    return {name: _decoded(split) for name, split in standard.items()}


def _stored(stream: IterableDataset) -> Dataset:
    """Of a launcher's processes, the first to come stores the split, and the others wait for it."""
    is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    folder = scratch_folder_of_launch() if is_shared else scratch_folder()
    name = Hasher.hash(stream) if is_shared else folder.name
    return Dataset.from_generator(stream.__iter__, stream.features, str(folder), fingerprint=name)


def _decoded(split: Any) -> Any:
    for name in IMAGE_COLUMNS & set(split.features):
        split = split.cast_column(name, Image())
    return split


def _digest(image: Any, seed: int) -> int:
    """A stream has no row numbers, so an image is known by its content."""
    content = image["bytes"] or image["path"].encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8, key=str(seed).encode()).digest())


def _is_left(taken: frozenset[int], seed: int, image: Any) -> bool:
    return _digest(image, seed) not in taken


def _hashable(label: Any) -> Any:
    return tuple(label) if isinstance(label, list) else label


def _relabel(ids: dict[Any, Any], label: Any) -> dict[str, Any]:
    return {"label": ids[_hashable(label)]}


def _encode_with_stream(train: IterableDataset, held_out: dict[str, Dataset]) -> dict[str, Any]:
    declared = [class_names(split) for split in (train, *held_out.values()) if "label" in split.features]
    if "label" not in train.features or (declared[0] and declared.count(declared[0]) == len(declared)):
        return {"train": train, **encode_labels(held_out)}
    logger.info("The shards declare no common classes, so all their labels are read once.")
    batches = train.select_columns("label").iter(1000)
    distinct = {_hashable(label): label for batch in batches for label in batch["label"]}
    columns = {"image": [None] * len(distinct), "label": list(distinct.values())}
    stand_in = Dataset.from_dict(columns, Features({name: train.features[name] for name in columns}))
    splits = encode_labels({"train": stand_in, **held_out})
    if "label" not in splits["train"].features:
        return splits | {"train": train.remove_columns("label")}
    relabel = partial(_relabel, dict(zip(distinct, splits["train"]["label"][:], strict=True)))
    features = Features({**train.features, "label": splits["train"].features["label"]})
    return splits | {"train": train.map(relabel, input_columns="label", features=features)}
