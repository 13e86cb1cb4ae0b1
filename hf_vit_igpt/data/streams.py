"""Splits of data too large to store. The training split stays a stream; the held-out ones are copied to disk."""

import hashlib
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from datasets import Dataset, Features, Image, IterableDataset
from datasets.fingerprint import Hasher

from ..distributed import local_world_size
from ..models.errors import InputError
from .bad_images import are_readable, image_columns
from .columns import IMAGE_COLUMNS, standard_columns
from .labels import class_names, encode_labels
from .rows import without_decoding
from .sources.archives import scratch_folder, scratch_folder_of_launch

logger = logging.getLogger(__name__)

_ROWS_FOR_VALIDATION = 10_000  # `validation_fraction` is a fraction of this many rows, as a stream has no length
_HASH_BYTES = 8


def standardise_streams(
    splits: Mapping[str, IterableDataset],
    columns: tuple[str | None, str | None, str | None],
    validation_fraction: float,
    seed: int,
    skip_bad: bool,
) -> dict[str, Dataset | IterableDataset]:
    """Give streams the standard columns and class ids. `columns` names the image, label and mask columns."""
    if not all(stream.features for stream in splits.values()):
        raise InputError("streaming needs Parquet or WebDataset shards, whose columns are known before they are read")
    streams = {name: _standardise_stream(stream, columns, skip_bad) for name, stream in splits.items()}
    train = streams.pop("train", None)
    held_out = {name: _store(stream) for name, stream in streams.items()}
    if train is None:
        standard = encode_labels(held_out)
    else:
        if validation_fraction and "validation" not in held_out:
            train, validation = _split_off_validation(train, validation_fraction, seed)
            if validation is not None:
                held_out = {"validation": validation, **held_out}
        standard = _encode_labels_with_stream(train, held_out)
    return {name: _with_decoding(split) for name, split in standard.items()}


def _standardise_stream(
    stream: IterableDataset, columns: tuple[str | None, str | None, str | None], skip_bad: bool
) -> IterableDataset:
    stream = standard_columns(without_decoding(stream), *columns)
    stream = without_decoding(stream)
    if skip_bad:
        stream = stream.filter(are_readable, input_columns=image_columns(stream))
    return stream


def _store(stream: IterableDataset) -> Dataset:
    """Copy a stream to disk. Of a launcher's processes, the first to come does so, and the others wait for it."""
    if local_world_size() > 1:
        folder = scratch_folder_of_launch()
        fingerprint = Hasher.hash(stream)
    else:
        folder = scratch_folder()
        fingerprint = folder.name
    return Dataset.from_generator(stream.__iter__, stream.features, str(folder), fingerprint=fingerprint)


def _with_decoding(split: Dataset | IterableDataset) -> Dataset | IterableDataset:
    for name in IMAGE_COLUMNS & set(split.features):
        split = split.cast_column(name, Image())
    return split


def _split_off_validation(train: IterableDataset, fraction: float, seed: int) -> tuple[IterableDataset, Dataset | None]:
    """A stream has no row numbers, so a hash of each image's content chooses it, and later keeps it out of training."""
    candidates = train.shuffle(seed).take(_ROWS_FOR_VALIDATION)
    hash_limit = fraction * 256**_HASH_BYTES
    rows = [row for row in candidates if _hash_image(row["image"], seed) < hash_limit]
    if not rows:
        return train, None
    validation_hashes = frozenset(_hash_image(row["image"], seed) for row in rows)
    remaining = train.filter(partial(_is_training_image, validation_hashes, seed), input_columns="image")
    return remaining, Dataset.from_list(rows, train.features)


def _hash_image(image: dict[str, Any], seed: int) -> int:
    content = image["bytes"] or image["path"].encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=_HASH_BYTES, key=str(seed).encode()).digest())


def _is_training_image(validation_hashes: frozenset[int], seed: int, image: dict[str, Any]) -> bool:
    return _hash_image(image, seed) not in validation_hashes


def _encode_labels_with_stream(
    train: IterableDataset, held_out: dict[str, Dataset]
) -> dict[str, Dataset | IterableDataset]:
    """`encode_labels` for splits of which one is a stream."""
    if "label" not in train.features or _declare_same_classes(train, held_out):
        return {"train": train, **encode_labels(held_out)}
    logger.info("The shards declare no common classes, so all their labels are read once.")
    distinct_labels = {}
    for batch in train.select_columns("label").iter(1000):
        for label in batch["label"]:
            distinct_labels[_as_key(label)] = label

    # A table with one row for each distinct label takes the stream's place in `encode_labels`.
    columns = {"image": [None] * len(distinct_labels), "label": list(distinct_labels.values())}
    label_table = Dataset.from_dict(columns, Features({name: train.features[name] for name in columns}))
    splits = encode_labels({"train": label_table, **held_out})
    encoded = splits["train"]
    if "label" not in encoded.features:
        return splits | {"train": train.remove_columns("label")}
    class_ids = dict(zip(distinct_labels, encoded["label"][:], strict=True))
    features = Features({**train.features, "label": encoded.features["label"]})
    return splits | {"train": train.map(partial(_encode_label, class_ids), input_columns="label", features=features)}


def _declare_same_classes(train: IterableDataset, held_out: dict[str, Dataset]) -> bool:
    declared = class_names(train)
    if not declared:
        return False
    return all(class_names(split) == declared for split in held_out.values() if "label" in split.features)


def _as_key(label: Any) -> Any:
    """An image with several labels has a list, which cannot be a dict's key."""
    return tuple(label) if isinstance(label, list) else label


def _encode_label(class_ids: dict[Any, Any], label: Any) -> dict[str, Any]:
    return {"label": class_ids[_as_key(label)]}
