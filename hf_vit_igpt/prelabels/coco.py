"""COCO, laid out as CVAT imports it: `images/` and `annotations/instances_default.json`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from ..models.images import read_header
from .kinds import Boxes, Mask, Prelabel
from .names import mirror_paths
from .writer import JsonList, PrelabelWriter


class CocoWriter(PrelabelWriter):
    def __init__(self, root: Path, files: Sequence[Path], class_names: Sequence[str]) -> None:
        super().__init__(root, files, class_names)
        self.paths = mirror_paths(files)
        # Ids start at 1, since many tools take the category 0 for "no class".
        self.category_ids = {name: number for number, name in enumerate(dict.fromkeys(class_names), start=1)}
        self.images: list[dict[str, Any]] = []
        categories = [{"id": number, "name": name, "supercategory": ""} for name, number in self.category_ids.items()]
        header = {"info": {"description": "Labelled by a model"}, "licenses": [], "categories": categories}
        before = json.dumps(header).removesuffix("}") + ', "annotations": '
        self.annotations = JsonList(self.prepare_path("annotations/instances_default.json"), before)

    def add(self, file: Path, prelabel: Prelabel) -> list[str]:
        header = read_header(file)
        image_id = len(self.images) + 1
        name = self.paths[file]
        self.images.append({"id": image_id, "file_name": name, "width": header.width, "height": header.height})
        assert isinstance(prelabel, Boxes | Mask)
        objects = self._describe_boxes(prelabel) if isinstance(prelabel, Boxes) else self._describe_mask(prelabel)
        for fields in objects:
            self.annotations.append({"id": self.annotations.length + 1, "image_id": image_id, "iscrowd": 0, **fields})
        return [self.copy(file, f"images/{name}")]

    def _describe_boxes(self, boxes: Boxes) -> Iterator[dict[str, Any]]:
        for box in boxes:
            yield {
                "category_id": self.category_ids[box.label],
                "bbox": [box.left, box.top, box.width, box.height],
                "area": round(box.width * box.height, 2),
                "segmentation": [],
                "score": box.score,
            }

    def _describe_mask(self, mask: Mask) -> Iterator[dict[str, Any]]:
        """One run-length mask for each class, as in COCO-Stuff."""
        for name, region in mask.regions(self.class_names):
            code = coco_masks.encode(np.asfortranarray(region, np.uint8))
            yield {
                "category_id": self.category_ids[name],
                "bbox": coco_masks.toBbox(code).tolist(),
                "area": int(coco_masks.area(code)),
                "segmentation": {"size": code["size"], "counts": code["counts"].decode()},
            }

    def finish(self) -> None:
        self.annotations.close(f', "images": {json.dumps(self.images)}}}')
