"""Finding the rows whose files cannot be decoded, to refuse them early or to leave them out."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from datasets import Dataset, Image
from tqdm.auto import tqdm

from ..models.errors import FileError, InputError
from ..models.images import decode_image
from .anomalies import DEFECT_MASK
from .label_maps import LabelMap
from .mask_encoding import check_masks
from .rows import download_if_remote, without_decoding

logger = logging.getLogger(__name__)


def image_columns(split: Any) -> list[str]:
    return [name for name, feature in split.features.items() if isinstance(feature, Image)]


def _images_by_row(dataset: Dataset, split: str) -> Iterator[list[Any]]:
    columns = image_columns(dataset)
    for row in tqdm(without_decoding(dataset), f"Checking {split}", unit="image", leave=False, delay=2):
        yield [row[name] for name in columns if name != DEFECT_MASK or row[name] is not None]


def _decode(images: Iterable[Any]) -> None:
    for image in images:
        decode_image(download_if_remote(image))


def are_readable(*images: Any) -> bool:
    try:
        _decode(images)
    except FileError as error:
        logger.warning(f"Skipped: {error}")
        return False
    return True


def check_readable(dataset: Dataset, split: str) -> None:
    for images in _images_by_row(dataset, split):
        try:
            _decode(images)
        except FileError as error:
            raise FileError(f"{error}. To go on without such files, pass --skip_bad_images") from error


def without_bad_rows(splits: Mapping[str, Dataset], label_map: LabelMap | None) -> dict[str, Dataset]:
    """Without the rows whose files cannot be decoded, or whose mask fits neither its image nor the classes."""
    bad_masks = check_masks(splits, label_map).defects
    for defect in bad_masks.values():
        logger.warning(f"Skipped: {defect}")
    usable = {}
    for name, split in splits.items():
        # Not `filter`, whose cache would hide a file that has been repaired since.
        rows = enumerate(_images_by_row(split, name))
        kept = [row for row, images in rows if (name, row) not in bad_masks and are_readable(*images)]
        if not kept:
            raise InputError(f"no image of the {name} split can be read")
        if len(kept) < len(split):
            logger.warning(f"Skipped {len(split) - len(kept)} of the {len(split):,} images of the {name} split.")
        usable[name] = split.select(kept)
    return usable
