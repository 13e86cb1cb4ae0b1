"""Finding the rows whose files cannot be decoded, to refuse them early or to leave them out."""

import logging
from typing import Any

from datasets import Dataset, Image
from tqdm.auto import tqdm

from ..models.images import open_image
from .rows import fetched, undecoded

logger = logging.getLogger(__name__)


def picture_columns(split: Any) -> list[str]:
    return [name for name, feature in split.features.items() if isinstance(feature, Image)]


def are_readable(*pictures: Any) -> bool:
    try:
        for picture in pictures:
            open_image(fetched(picture))
    except OSError as error:
        logger.warning(f"Skipped: {error}")
        return False
    return True


def check_readable(dataset: Dataset, split: str) -> None:
    columns = picture_columns(dataset)
    for row in tqdm(undecoded(dataset), f"Checking {split}", unit="image", leave=False):
        try:
            for name in columns:
                open_image(fetched(row[name]))
        except OSError as error:
            raise OSError(f"{error}. To go on without such files, pass --skip_bad_images") from error


def without_bad_images(dataset: Dataset, split: str) -> Dataset:
    columns = picture_columns(dataset)
    rows = tqdm(undecoded(dataset), f"Checking {split}", unit="image", leave=False)
    # Not `filter`, whose cache would hide a file that has been repaired since.
    kept = [index for index, row in enumerate(rows) if are_readable(*(row[name] for name in columns))]
    if not kept:
        raise ValueError(f"no image of the {split} split can be read")
    if len(kept) < len(dataset):
        logger.warning(f"Skipped {len(dataset) - len(kept)} of the {len(dataset):,} images of the {split} split.")
    return dataset.select(kept)
