"""Operations on groupings. A grouping is an array with a number for each row, which the rows of a group share."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def renumber_groups(groups: np.ndarray) -> np.ndarray:
    """The same groups, numbered from 0 in the order of their first rows."""
    _, first_rows, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.unique(first_rows[inverse], return_inverse=True)[1]


def merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The groups in which rows are together if either grouping has them together."""
    first = np.unique(first, return_inverse=True)[1]
    second = np.unique(second, return_inverse=True)[1]
    # A graph with a node for each group of either kind, in which every row links its two groups.
    num_nodes = 2 * len(first)
    links = coo_array((np.ones(len(first), bool), (first, len(first) + second)), shape=(num_nodes, num_nodes))
    _, components = connected_components(links, directed=False)
    return np.unique(components[first], return_inverse=True)[1]
