"""How well a gallery is ranked for each query, by Market-1501's rules."""

import numpy as np

from ..models.errors import InputError
from .base import VectorMetric

NO_CAMERA = -1
QUERY, GALLERY, BOTH = range(3)
_RANKS = (1, 5, 10)
_PAIRS_PER_CHUNK = 2_000_000


class RetrievalScores(VectorMetric):
    """mAP and CMC, from unit vectors (predictions) and each image's identity, camera and role (references).

    A query does not see itself, or its identity from its own camera. One that is left with no match is skipped.
    """

    def score(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        identities, cameras, roles = references.T
        queries = np.flatnonzero(roles != GALLERY)
        gallery = np.flatnonzero(roles != QUERY)
        gallery_vectors = predictions[gallery]
        precisions = []
        first_ranks = []
        num_chunks = 1 + len(queries) * len(gallery) // _PAIRS_PER_CHUNK
        for chunk in np.array_split(queries, num_chunks):
            similarities = predictions[chunk] @ gallery_vectors.T  # (queries, gallery)
            ranked = gallery[(-similarities).argsort(1, kind="stable")]
            query = chunk[:, None]
            is_same_identity = identities[ranked] == identities[query]
            is_same_camera = (cameras[ranked] == cameras[query]) & (cameras[query] != NO_CAMERA)
            is_ignored = (ranked == query) | (is_same_identity & is_same_camera)
            for is_match, ignored in zip(is_same_identity, is_ignored, strict=True):
                ranks = 1 + np.flatnonzero(is_match[~ignored])
                if len(ranks):
                    precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
                    first_ranks.append(ranks[0])
        if not precisions:
            raise InputError(
                "no query has a match to find: an identity needs two images, from different cameras if any"
            )
        curve = {f"rank{rank}": float(np.mean(np.array(first_ranks) <= rank)) for rank in _RANKS}
        return {"map": float(np.mean(precisions)), **curve, "num_queries": len(precisions)}
