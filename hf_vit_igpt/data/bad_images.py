"""Finding the rows whose files cannot be decoded, to refuse them early or to leave them out."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from datasets import Dataset, Image
from tqdm.auto import tqdm

from ..models.errors import FileError, InputError
from ..models.images import decode_image
from .rows import download_if_remote, without_decoding

logger = logging.getLogger(__name__)


def image_columns(split: Any) -> list[str]:
    return [name for name, feature in split.features.items() if isinstance(feature, Image)]


def _images_by_row(dataset: Dataset, split: str) -> Iterator[list[Any]]:
    columns = image_columns(dataset)
    for row in tqdm(without_decoding(dataset), f"Checking {split}", unit="image", leave=False, delay=2):
        yield [row[name] for name in columns]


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


def without_bad_images(dataset: Dataset, split: str) -> Dataset:
    # Not `filter`, whose cache would hide a file that has been repaired since.
    kept = [index for index, images in enumerate(_images_by_row(dataset, split)) if are_readable(*images)]
    if not kept:
        raise InputError(f"no image of the {split} split can be read")
    if len(kept) < len(dataset):
        logger.warning(f"Skipped {len(dataset) - len(kept)} of the {len(dataset):,} images of the {split} split.")
    return dataset.select(kept)
