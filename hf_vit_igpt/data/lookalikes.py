"""Groups of images that look alike without being copies, such as a burst or repeated exposures of one object.

One fixed encoder describes the images, whichever backbone is trained, so that runs on the same data share a split.
"""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import httpx
from PIL import Image
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import coo_array
from scipy.spatial.distance import squareform
from transformers import PreTrainedModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from ..models.errors import InputError
from .array_cache import ArrayCache
from .fingerprints import map_images, read_pixels, to_8_bits
from .image_keys import image_keys
from .neighbors import split_into_leaves
from .partitions import renumber_groups

logger = logging.getLogger(__name__)

ENCODER = "facebook/dinov2-small"
_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_WIDTH = 384
# The eighth block's patch tokens tell one object from another better than the last block's, which describe its kind.
_NUM_BLOCKS = 8
_IMAGE_SIDE = 140
_BATCH_SIZE = 16
_NUM_IMAGES_TIMED = 4
_IMAGES_PER_CACHE_FILE = 4096  # a stopped run loses the work on at most this many

# Clusters are joined up to each of these cosine distances in turn. At the last, one object's exposures fall together.
_DISTANCES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
_CLOSE_DISTANCE = 0.3
_MAX_LOOSE_CLUSTER = 50  # a larger cluster of images that are not close is a kind of object, and no burst


class EncoderUnavailableError(InputError):
    """The encoder is not in the cache, and cannot be downloaded."""


def load_encoder() -> PreTrainedModel:
    from transformers import Dinov2Model  # only needed here, and slow to import

    load = partial(Dinov2Model.from_pretrained, ENCODER, revision=_REVISION, dtype=torch.float32, use_safetensors=True)
    try:
        encoder = load(local_files_only=True)
    except OSError:
        try:
            # Without a network, one request fails at once, where `from_pretrained` would retry for most of a minute.
            get_hf_file_metadata(hf_hub_url(ENCODER, "config.json", revision=_REVISION))
            encoder = load()
        except (OSError, httpx.HTTPError) as error:
            raise EncoderUnavailableError(
                f"group_by=lookalikes needs {ENCODER}, which is not in the cache and could not be downloaded: {error}"
            ) from error
    encoder.encoder.layer = encoder.encoder.layer[:_NUM_BLOCKS]
    return encoder.eval()


def find_lookalikes(
    dataset: Dataset, classes: np.ndarray, device: torch.device | str = "cpu", deadline: float | None = None
) -> np.ndarray:
    """A group number for each row. Only images of one class share a group.

    `deadline`, by `time.monotonic`, changes no group. A pass that will end after it only gets a warning.
    """
    keys, first_rows, key_of_row = np.unique(image_keys(dataset), return_index=True, return_inverse=True)
    features = np.zeros((len(keys), _WIDTH), np.float32)
    cache = ArrayCache("lookalikes", f"{ENCODER} {_REVISION} {_NUM_BLOCKS} {_IMAGE_SIDE}")
    missing = np.flatnonzero(~cache.fill(keys, features))
    if len(missing):
        encoder = load_encoder().to(device)
        if deadline is not None:
            _warn_if_late(encoder, len(missing), deadline)
        for start in range(0, len(missing), _IMAGES_PER_CACHE_FILE):
            part = missing[start : start + _IMAGES_PER_CACHE_FILE]
            description = f"Grouping look-alikes ({start:,} of {len(missing):,} done)"
            features[part] = _encode_images(encoder, dataset.select(first_rows[part]), description)
            was_read = part[features[part].any(axis=1)]
            cache.save(keys[was_read], features[was_read])
    return cluster_features(features[key_of_row], classes)


def _warn_if_late(encoder: PreTrainedModel, num_images: int, deadline: float) -> None:
    blank_images = [np.zeros((_IMAGE_SIDE, _IMAGE_SIDE, 3), np.uint8)] * _NUM_IMAGES_TIMED
    _encode_batch(encoder, blank_images[:1])  # warms up
    started = time.monotonic()
    _encode_batch(encoder, blank_images)
    seconds = (time.monotonic() - started) / _NUM_IMAGES_TIMED * num_images
    if time.monotonic() + seconds > deadline:
        logger.warning(
            f"The time limit is too short for one pass over the images: grouping look-alikes alone takes about "
            f"{seconds:,.0f} seconds. --group_by duplicates, or a column or a pattern, would skip that. A longer "
            "--time_limit would help too, as would fewer images (--include or --exclude) or a GPU (--device)."
        )


def _read_resized(image: Any) -> np.ndarray | None:
    """The whole image as a square, (height, width, 3). None if it cannot be read, which training reports."""
    try:
        pixels = read_pixels(image, min_side=2 * _IMAGE_SIDE)
    except InputError:
        return None
    return np.asarray(to_8_bits(pixels).convert("RGB").resize((_IMAGE_SIDE, _IMAGE_SIDE), Image.Resampling.BICUBIC))


def _encode_images(encoder: PreTrainedModel, dataset: Dataset, description: str) -> np.ndarray:
    """(images, width). An image that cannot be read gets zeros."""
    features = np.zeros((len(dataset), _WIDTH), np.float32)
    batch: dict[int, np.ndarray] = {}
    for row, image in enumerate(map_images(_read_resized, [dataset], description)):
        if image is not None:
            batch[row] = image
        if batch and (len(batch) == _BATCH_SIZE or row == len(dataset) - 1):
            features[list(batch)] = _encode_batch(encoder, list(batch.values()))
            batch = {}
    return features


@torch.inference_mode()
def _encode_batch(encoder: PreTrainedModel, images: Sequence[np.ndarray]) -> np.ndarray:
    normalized = (np.stack(images) / 255 - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD
    pixel_values = torch.from_numpy(normalized).permute(0, 3, 1, 2).to(torch.float32).to(encoder.device)
    tokens = encoder(pixel_values).last_hidden_state  # (batch, 1 + patches, width)
    return tokens[:, 1:].mean(dim=1).cpu().numpy()


def cluster_features(features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A group number for each row, by the cosine of the centred features within each class."""
    vectors = features - features.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    groups = np.zeros(len(features), np.int64)
    for class_id in np.unique(classes):
        rows = np.flatnonzero(classes == class_id)
        groups[rows] = rows[_cluster_class(vectors[rows])]
    return renumber_groups(groups)


def _cluster_class(vectors: np.ndarray) -> np.ndarray:
    """Join ever more distant clusters, except where the result would be so large that it is much of the class."""
    rng = np.random.default_rng(0)
    clusters = np.arange(len(vectors))
    for distance in _DISTANCES:
        joined = _join_clusters(vectors, clusters, distance, rng)
        is_close = distance <= _CLOSE_DISTANCE
        max_size = len(vectors) / 2 if is_close else min(len(vectors) / 3, _MAX_LOOSE_CLUSTER)
        is_too_large = np.bincount(joined)[joined] > max_size
        clusters = renumber_groups(np.where(is_too_large, len(vectors) + clusters, joined))
    return clusters


def _join_clusters(vectors: np.ndarray, clusters: np.ndarray, distance: float, rng: np.random.Generator) -> np.ndarray:
    """Average linkage of the clusters, up to `distance`. Single linkage would chain most images together.

    Linkage takes quadratic time, so it runs within each leaf of a random tree. Neighbours that one tree parts are
    likely to meet in the next call, which draws another tree.
    """
    weights = 1 / np.bincount(clusters)[clusters]
    means = coo_array((weights.astype(np.float32), (clusters, np.arange(len(clusters))))).tocsr() @ vectors
    joined = np.arange(len(means))
    for leaf in split_into_leaves(means, rng):
        if len(leaf) < 2:
            continue
        # The dot product of two clusters' mean vectors is the mean cosine between their images.
        distances = (1 - means[leaf] @ means[leaf].T).clip(min=0)
        tree = linkage(squareform(distances, checks=False), "average")
        joined[leaf] = leaf[fcluster(tree, distance, "distance") - 1]
    return renumber_groups(joined)[clusters]
