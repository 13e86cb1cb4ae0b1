"""Finding the rows whose files cannot be decoded, to refuse them early or to leave them out."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from datasets import Dataset, Image
from tqdm.auto import tqdm

from ..models.images import open_image
from .rows import fetched, undecoded

logger = logging.getLogger(__name__)


def picture_columns(split: Any) -> list[str]:
    return [name for name, feature in split.features.items() if isinstance(feature, Image)]


def _pictures_by_row(dataset: Dataset, split: str) -> Iterator[list[Any]]:
    columns = picture_columns(dataset)
    for row in tqdm(undecoded(dataset), f"Checking {split}", unit="image", leave=False):
        yield [row[name] for name in columns]


def _decode(pictures: Iterable[Any]) -> None:
    for picture in pictures:
        open_image(fetched(picture))


def are_readable(*pictures: Any) -> bool:
    try:
        _decode(pictures)
    except OSError as error:
        logger.warning(f"Skipped: {error}")
        return False
    return True


def check_readable(dataset: Dataset, split: str) -> None:
    for pictures in _pictures_by_row(dataset, split):
        try:
            _decode(pictures)
        except OSError as error:
            raise OSError(f"{error}. To go on without such files, pass --skip_bad_images") from error


def without_bad_images(dataset: Dataset, split: str) -> Dataset:
    # Not `filter`, whose cache would hide a file that has been repaired since.
    kept = [index for index, pictures in enumerate(_pictures_by_row(dataset, split)) if are_readable(*pictures)]
    if not kept:
        raise ValueError(f"no image of the {split} split can be read")
    if len(kept) < len(dataset):
        logger.warning(f"Skipped {len(dataset) - len(kept)} of the {len(dataset):,} images of the {split} split.")
    return dataset.select(kept)
