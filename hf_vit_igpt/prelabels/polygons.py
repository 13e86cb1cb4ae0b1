"""A mask as polygons, for a format that has neither bitmaps nor holes."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import find_contours


def _drop_collinear_points(ring: np.ndarray) -> np.ndarray:
    steps = np.roll(ring, -1, axis=0) - ring
    return ring[(steps != np.roll(steps, 1, axis=0)).any(axis=1)]


def _bridge_holes(outline: np.ndarray, holes: list[np.ndarray]) -> np.ndarray:
    """One ring that goes from the outline to each hole, around it, and back along the same line."""
    tree = KDTree(outline)
    detours: dict[int, list[np.ndarray]] = {}  # by the outline's point that they start from
    for hole in holes:
        distances, nearest = tree.query(hole)
        entry = int(distances.argmin())
        start = int(nearest[entry])
        detours.setdefault(start, []).extend([*hole[entry:], *hole[: entry + 1], outline[start]])
    return np.array([point for index, corner in enumerate(outline) for point in (corner, *detours.get(index, ()))])


def trace_polygons(region: np.ndarray) -> Iterator[np.ndarray]:
    """(points, 2) as x and y, for each connected part. A polygon holds the centres of exactly that part's pixels."""
    parts, _ = ndimage.label(region)
    for number, (rows, columns) in enumerate(ndimage.find_objects(parts), start=1):
        part = np.pad(parts[rows, columns] == number, 1)  # the margin closes every contour
        rings = [_drop_collinear_points(contour[:-1]) for contour in find_contours(part, 0.5)]
        outline, *holes = sorted(rings, key=lambda ring: ring[:, 0].min())
        ring = _bridge_holes(outline, holes) if holes else outline
        # Contours put a pixel's centre at a whole number, where images put its corner.
        yield ring[:, ::-1] + (columns.start - 0.5, rows.start - 0.5)
