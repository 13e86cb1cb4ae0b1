"""A gallery: the unit vectors of some images, computed now or read from a file that `embed` wrote."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.errors import InputError
from ...outputs.vectors import VECTOR_READERS, read_vectors
from ..base.features import EmbeddedBatch

logger = logging.getLogger(__name__)

Embedder = Callable[[Sequence[Any]], Iterator[EmbeddedBatch]]

_NUM_CHECKED_IMAGES = 3
_MAX_PATHS_TRIED = 1000
# `optimize` moves an image's embedding by less than this, and another model or another layer by more.
_MIN_SIMILARITY_TO_SAVED = 0.95


@dataclass(frozen=True, kw_only=True)
class Gallery:
    images: Sequence[Any]  # a `Path`, or an image in memory
    indices: Sequence[int]  # for each vector, its place in `images`, of which some may be unreadable
    vectors: Tensor  # (vectors, dimensions)
    saved_file: Path | None = None

    def locate(self, index: int) -> Any:
        """The image to show. A relative path in a saved file may start from that file's folder."""
        image = self.images[index]
        if self.saved_file is None or os.path.exists(image):
            return image
        return self.saved_file.parent / image


def is_embeddings_file(source: Any) -> bool:
    return isinstance(source, Path) and source.suffix.lower() in VECTOR_READERS


def embed_gallery(images: Sequence[Any], embed: Embedder) -> Gallery:
    errors = []
    vectors = []
    for batch in embed(images):
        errors += [image.error for image in batch.images]
        if batch.vectors is not None:
            vectors.append(F.normalize(batch.vectors))
    for error in filter(None, errors):
        logger.warning(f"Left out of the gallery: {error}")
    if not vectors:
        raise InputError("the gallery has no image that can be read")
    readable = [index for index, error in enumerate(errors) if error is None]
    return Gallery(images=images, indices=readable, vectors=torch.cat(vectors))


def read_gallery(file: Path, embed: Embedder, device: torch.device) -> Gallery:
    paths, saved = read_vectors(file)
    vectors = torch.from_numpy(saved)
    F.normalize(vectors, out=vectors)
    images = [Path(path) for path in paths]
    gallery = Gallery(images=images, indices=range(len(images)), vectors=vectors.to(device), saved_file=file)
    _check_same_model(gallery, embed)
    return gallery


def check_dimensions(gallery: Gallery, vectors: Tensor) -> None:
    if vectors.shape[1] != gallery.vectors.shape[1]:
        raise InputError(
            f"{gallery.saved_file} has embeddings of {gallery.vectors.shape[1]} dimensions, and this model's have "
            f"{vectors.shape[1]}; write it again with this model's `embed`"
        )


def _check_same_model(gallery: Gallery, embed: Embedder) -> None:
    """Embed a few of the images again. Another model's vectors would give matches that look fine and mean nothing."""
    candidates = islice(gallery.indices, _MAX_PATHS_TRIED)
    present = (index for index in candidates if os.path.isfile(gallery.locate(index)))
    similarities = []
    for index in islice(present, _NUM_CHECKED_IMAGES):
        (batch,) = embed([gallery.locate(index)])
        if batch.vectors is not None:
            check_dimensions(gallery, batch.vectors)
            similarities.append(float(F.normalize(batch.vectors)[0] @ gallery.vectors[index]))
    if not similarities:
        logger.warning(
            f"The images that {gallery.saved_file} lists are not here, such as {gallery.images[0]}. Matches are not "
            "drawn, and it could not be checked that this model wrote the file."
        )
    elif max(similarities) < _MIN_SIMILARITY_TO_SAVED:
        raise InputError(
            f"{gallery.saved_file} does not hold this model's embeddings of its images: it is from another model or "
            "another layer, or the images have changed. Write it again with `embed`, without --layer"
        )
