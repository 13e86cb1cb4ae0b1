"""Polygons, rotated boxes and run-length masks: the box around each, and a mask of them all."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from ..models.errors import InputError, as_input_error
from .objects import Annotation, check_size, upright_size

_ELLIPSE_POINTS = 64
_MAX_CLASSES = 255


def enclosing(points: Any) -> list[float]:
    corners = np.array(points, float).reshape(-1, 2)
    return [*corners.min(0).tolist(), *corners.max(0).tolist()]


def turned(points: Any, degrees: float, pivot: Sequence[float] | None = None) -> list[float]:
    """Clockwise on the screen, by default around their centre. The points come as x, y, x, y."""
    corners = np.array(points, float).reshape(-1, 2)
    centre = corners.mean(0) if pivot is None else np.array(pivot)
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return ((corners - centre) @ [[cosine, sine], [-sine, cosine]] + centre).round(9).ravel().tolist()


def rectangle(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, right, top, right, bottom, left, bottom]


def ellipse(x: float, y: float, x_radius: float, y_radius: float) -> list[float]:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    return np.stack([x + x_radius * np.cos(angles), y + y_radius * np.sin(angles)], 1).ravel().tolist()


def _covered(outline: Any, width: int, height: int, scale: tuple[int, int]) -> np.ndarray:
    """An outline is a list of polygons, COCO's run-length code, or a corner with the bits that lie there."""
    if isinstance(outline, tuple):
        left, top, bits = outline
        return np.pad(bits, ((top, height), (left, width)))[:height, :width]
    if isinstance(outline, dict):
        if list(outline["size"]) != [height, width]:
            raise ValueError(f"a run-length mask has the size {outline['size']}")
        is_packed = isinstance(outline["counts"], str)
        return coco_masks.decode(outline if is_packed else coco_masks.frPyObjects(outline, height, width)) > 0
    polygons = [(np.array(each, float).reshape(-1, 2) * scale).ravel().tolist() for each in outline if len(each) > 5]
    if not polygons:
        return np.zeros((height, width), bool)
    return coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, height, width))) > 0


def painted(image: Path, annotation: Annotation, ids: dict[str, int], is_relative: bool) -> dict[str, Any]:
    """A PNG file of class ids, as a dataset holds it. Small shapes lie on large ones."""
    if len(ids) > _MAX_CLASSES:
        raise InputError(f"{annotation.place}: polygons may have {_MAX_CLASSES - 1} classes, not {len(ids) - 1}")
    size = upright_size({"path": image, "bytes": None})
    width, height = size or (1, 1)  # decoding reports a bad file
    mask, areas = np.zeros((height, width), np.uint8), []
    if size is not None:
        check_size(annotation, size)
        for name, outline in zip(annotation.names, annotation.outlines, strict=False):
            if not outline:
                raise InputError(f"{annotation.place}: a {name!r} has a box but no outline, so it gives no mask")
            with as_input_error(f"{annotation.place}: an outline is damaged", TypeError, ValueError, KeyError):
                areas.append((_covered(outline, width, height, size if is_relative else (1, 1)), ids[name]))
    for area, index in sorted(areas, key=lambda each: -np.count_nonzero(each[0])):
        mask[area] = index
    Image.fromarray(mask).save(file := io.BytesIO(), "PNG", compress_level=1)
    return {"bytes": file.getvalue(), "path": annotation.place}
