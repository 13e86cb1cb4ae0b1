"""COCO JSON: boxes, perhaps rotated, and polygons or run-length masks."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...models.errors import InputError, NotFoundError
from ..evidence.folder import Folder
from ..evidence.twins import twins_in
from ..files import composed
from ..label_maps import check_one_id_each
from ..objects import Annotation
from ..shapes import enclosing, rectangle, turned
from .annotations import Annotations, Entry, annotation_layout

logger = logging.getLogger(__name__)


def _box(found: dict[str, Any]) -> Any:
    degrees = (found.get("attributes") or {}).get("rotation") or found.get("rotation")
    if degrees and len(found["bbox"]) == 4:
        left, top, width, height = found["bbox"]
        points = turned(rectangle(left, top, left + width, top + height), float(degrees))
    elif not found.get("bbox") and isinstance(found.get("segmentation"), list) and found["segmentation"]:
        points = [value for polygon in found["segmentation"] for value in polygon]
    else:
        return found["bbox"]
    left, top, right, bottom = enclosing(points)
    return [left, top, right - left, bottom - top]


def _entries(file: Path, content: dict[str, Any], names: dict[Any, str], folder: Folder) -> Iterator[Entry]:
    by_image: dict[Any, list[dict]] = {image["id"]: [] for image in content["images"]}
    if len(by_image) < len(content["images"]) or len(names) < len(content["categories"]):
        raise InputError(f"{file} gives two images, or two categories, the same id")
    for found in content["annotations"]:
        for key, known in (("image_id", by_image), ("category_id", names)):
            if found[key] not in known:
                raise InputError(f"{file} has an annotation with the {key} {found[key]!r}, which it does not list")
        by_image[found["image_id"]].append(found)
    check_one_id_each(file, names, {found["category_id"] for found in content["annotations"]})
    split = folder.split_of(file, by_name=True)
    for image in content["images"]:
        objects = by_image[image["id"]]
        annotation = Annotation(
            f"{file}, image {image['file_name']}",
            list(map(_box, objects)),
            [names[found["category_id"]] for found in objects],
            [bool(int(found.get("iscrowd") or 0)) for found in objects],
            (float(image.get("width") or 0), float(image.get("height") or 0)),
            [found.get("segmentation") for found in objects],
        )
        yield Entry(folder.find(image["file_name"], file, split, twins_in(folder).mask_files), annotation, split)


def _parse(folder: Folder) -> Annotations | None:
    files = folder.with_suffix(".json")
    entries: list[Entry] = []
    classes: list[str] = []
    unmatched = []
    # COCO's own download has captions and keypoints of the same images.
    for file in [file for file in files if file.name.startswith("instances_")] or files:
        text = file.read_bytes()
        # A file that is named as COCO is read whatever it holds, so one that was cut short is not passed over.
        named = file.name.startswith("instances_") or file.name.endswith(".coco.json")
        if not named and not all(key in text.replace(b"\0", b"") for key in (b'"images"', b'"annotations"')):
            continue
        try:
            content = json.loads(text)
            if isinstance(content, list) and not named:  # another tool's export
                continue
            categories = sorted(content["categories"], key=lambda category: category["id"])
            names = {category["id"]: composed(str(category["name"])) for category in categories}
            if content["images"] and not any(folder.named(image["file_name"]) for image in content["images"]):
                unmatched.append(file)  # COCO's annotations come in one download, and its images split by split
                continue
            entries += _entries(file, content, names, folder)
        except InputError:
            raise
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is not valid COCO JSON: {error}") from error
        except KeyError as error:
            raise InputError(f"{file} is not valid COCO JSON: it lacks a {error} key") from error
        classes += names.values()
    for file in unmatched:
        message = f"none of the images that {file} names is in {folder.root}"
        if not entries:
            raise NotFoundError(message)
        logger.warning(f"An annotation file was left out: {message}")
    return Annotations(entries, "xywh", classes)


COCO = annotation_layout("coco", _parse)
