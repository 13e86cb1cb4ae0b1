"""Approximate nearest neighbours by random projection trees.

In hundreds of dimensions scikit-learn's searches compare every pair, which takes hours for a million images. Here
vectors are compared only within the leaves of a few trees, so the time grows about linearly.
"""

from collections.abc import Iterator

import numpy as np

LEAF_SIZE = 2048
_NUM_TREES = 12


def split_into_leaves(
    vectors: np.ndarray, rng: np.random.Generator, leaf_size: int = LEAF_SIZE
) -> Iterator[np.ndarray]:
    """Yield sets of at most `leaf_size` rows. Rows whose vectors are close are likely to be in one set."""
    pending = [np.arange(len(vectors))]
    while pending:
        rows = pending.pop()
        if len(rows) <= leaf_size:
            yield rows
            continue
        # The line through two of the vectors follows what varies among them, however alike they all are.
        first, second = vectors[rng.choice(rows, 2, replace=False)].astype(np.float32)
        positions = np.einsum("ij,j->i", vectors[rows], first - second)
        pending += np.array_split(rows[positions.argsort(kind="stable")], 2)


def find_neighbors(
    vectors: np.ndarray, groups: np.ndarray, count: int, leaf_size: int = LEAF_SIZE
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the `count` rows of other groups that have the largest dot products with it, best first.

    Returns those rows and the products, each (rows, count). Where there are too few, the product is minus infinity.
    """
    neighbors = np.zeros((len(vectors), count), np.int64)
    scores = np.full((len(vectors), count), -np.inf, np.float32)
    rng = np.random.default_rng(0)
    num_trees = 1 if len(vectors) <= leaf_size else _NUM_TREES
    for _ in range(num_trees):
        for rows in split_into_leaves(vectors, rng, leaf_size):
            leaf = vectors[rows].astype(np.float32)
            products = leaf @ leaf.T
            products[groups[rows, None] == groups[rows]] = -np.inf
            for _ in range(count):
                columns = products.argmax(axis=1)
                best = (np.arange(len(rows)), columns)
                _keep_if_closer(neighbors, scores, rows, rows[columns], products[best])
                products[best] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")
    return np.take_along_axis(neighbors, order, axis=1), np.take_along_axis(scores, order, axis=1)


def _keep_if_closer(
    neighbors: np.ndarray, scores: np.ndarray, rows: np.ndarray, offered: np.ndarray, offered_scores: np.ndarray
) -> None:
    """Replace each row's worst neighbour by the offered one, if that is closer and was not found before."""
    worst = scores[rows].argmin(axis=1)
    is_known = ((neighbors[rows] == offered[:, None]) & np.isfinite(scores[rows])).any(axis=1)
    is_kept = (offered_scores > scores[rows, worst]) & ~is_known
    neighbors[rows[is_kept], worst[is_kept]] = offered[is_kept]
    scores[rows[is_kept], worst[is_kept]] = offered_scores[is_kept]
