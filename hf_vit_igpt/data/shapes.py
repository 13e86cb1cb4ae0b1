"""Polygons, rotated boxes and run-length masks: the box around each, and a mask of them all."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from ..models.errors import InputError, as_input_error
from .masks import UNLABELLED_ID, read_region
from .objects import Annotation, check_size, upright_size

BACKGROUND, IGNORED_REGION = "background", "__ignore__"
OBJECT = "object"  # the class of objects whose files name none
_ELLIPSE_POINTS = 64


@dataclass
class Bitmap:
    """A brush mask, cut to its box."""

    left: int
    top: int
    bits: np.ndarray  # (height, width)


def enclose(points: Any) -> list[float]:
    """The xyxy box around them. Points come as x, y, x, y, or as pairs."""
    corners = np.array(points, float).reshape(-1, 2)
    return [*corners.min(0).tolist(), *corners.max(0).tolist()]


def rotate(points: Any, degrees: float, pivot: Any = None) -> list[float]:
    """Clockwise on the screen, by default around their centre."""
    corners = np.array(points, float).reshape(-1, 2)
    centre = corners.mean(0) if pivot is None else np.array(pivot)
    cosine = np.cos(np.radians(degrees))
    sine = np.sin(np.radians(degrees))
    return ((corners - centre) @ [[cosine, sine], [-sine, cosine]] + centre).round(9).ravel().tolist()


def rectangle(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, right, top, right, bottom, left, bottom]


def ellipse(x: float, y: float, x_radius: float, y_radius: float) -> list[float]:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    return np.stack([x + x_radius * np.cos(angles), y + y_radius * np.sin(angles)], 1).ravel().tolist()


def _encode(outline: Any, width: int, height: int, scale: tuple[int, int]) -> dict[str, Any]:
    """As COCO's packed run-length code. An outline is such a code, a Bitmap, a mask's file or a list of polygons."""
    if isinstance(outline, list):
        polygons = [np.array(each, float).reshape(-1, 2) * scale for each in outline if len(each) > 5]
        flat = [polygon.ravel().tolist() for polygon in polygons] or [[0.0] * 6]
        return coco_masks.merge(coco_masks.frPyObjects(flat, height, width))
    if isinstance(outline, Bitmap):
        bits = np.pad(outline.bits, ((outline.top, height), (outline.left, width)))[:height, :width]
        outline = coco_masks.encode(np.asfortranarray(bits, np.uint8))
    elif isinstance(outline, Path):
        outline = coco_masks.encode(np.asfortranarray(read_region(outline), np.uint8))
    if list(outline["size"]) != [height, width]:
        raise ValueError(f"it has the size {outline['size']}, but its image has {[height, width]}")
    return coco_masks.frPyObjects(outline, height, width) if isinstance(outline["counts"], list) else outline


def _paint(image: Path, annotation: Annotation, ids: dict[str, int], is_relative: bool) -> np.ndarray:
    """(height, width) of class ids. Within a layer, small shapes lie on large ones."""
    size = upright_size({"path": str(image), "bytes": None})
    if size is None:
        raise InputError(f"cannot read {image}")
    check_size(annotation, size)
    width, height = size
    regions = []
    for shape in annotation.shapes:
        if not shape.outline:
            raise InputError(f"{annotation.place}: a {shape.name!r} has a box but no outline, so it gives no mask")
        with as_input_error(f"{annotation.place}: an outline is damaged", TypeError, ValueError, KeyError):
            regions.append((shape, _encode(shape.outline, width, height, size if is_relative else (1, 1))))
    mask = np.full((height, width), ids.get(BACKGROUND, 0), np.uint8)
    for shape, code in sorted(regions, key=lambda each: (each[0].layer, -int(coco_masks.area(each[1])))):
        mask[coco_masks.decode(code) > 0] = UNLABELLED_ID if shape.name == IGNORED_REGION else ids[shape.name]
    return mask


def covers_image(image: Path, annotation: Annotation, is_relative: bool) -> bool:
    """Whether the shapes leave no pixel to the background."""
    ids = {shape.name: 1 for shape in annotation.shapes} | {BACKGROUND: 0}
    try:
        return bool(_paint(image, annotation, ids, is_relative).all())
    except InputError:  # it is reported when its mask is painted
        return False


def paint_mask(image: Path, annotation: Annotation, ids: dict[str, int], is_relative: bool) -> dict[str, Any]:
    """A PNG file of class ids, as a dataset holds it."""
    if len(ids) > UNLABELLED_ID:
        raise InputError(f"{annotation.place}: polygons may have {UNLABELLED_ID - 1} classes, not {len(ids) - 1}")
    file = io.BytesIO()
    Image.fromarray(_paint(image, annotation, ids, is_relative)).save(file, "PNG", compress_level=1)
    return {"bytes": file.getvalue(), "path": annotation.place}
