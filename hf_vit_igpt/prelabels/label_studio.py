"""Label Studio: `tasks.json` with a prediction for each image, and the labelling interface in `label_config.xml`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from ..data.run_lengths import encode_brush
from ..models.images import read_header
from .kinds import Boxes, Mask, Prelabel, Tags
from .names import mirror_paths
from .writer import JsonList, PrelabelWriter

logger = logging.getLogger(__name__)

_CONTROL_OF_KIND = {Boxes: "RectangleLabels", Mask: "BrushLabels", Tags: "Choices"}
_SHOWN_BY_BROWSERS = (".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".webp")


class LabelStudioWriter(PrelabelWriter):
    def __init__(self, root: Path, files: Sequence[Path], class_names: Sequence[str]) -> None:
        super().__init__(root, files, class_names)
        self.paths = mirror_paths(files)
        self.tasks = JsonList(self.prepare_path("tasks.json"))
        if unshown := [file for file in files if file.suffix.lower() not in _SHOWN_BY_BROWSERS]:
            logger.warning(f"A browser may not show {len(unshown):,} of the images, such as {unshown[0]}")

    def add(self, file: Path, prelabel: Prelabel) -> list[str]:
        if not self.tasks.length:
            self._write_interface(prelabel)
        control = _CONTROL_OF_KIND[type(prelabel)].lower()
        results = [
            {"id": f"r{number}", "from_name": "label", "to_name": "image", "type": control, **fields}
            for number, fields in enumerate(self._describe(file, prelabel), start=1)
        ]
        prediction: dict[str, Any] = {"model_version": "hf-vit-igpt", "result": results}
        if scores := [result["score"] for result in results if "score" in result]:
            prediction["score"] = min(scores)  # sorting by it brings the doubtful images to the top
        name = self.copy(file, f"images/{self.paths[file]}")
        self.tasks.append({"data": {"image": f"/data/local-files/?d={quote(name)}"}, "predictions": [prediction]})
        return [name]

    def _describe(self, file: Path, prelabel: Prelabel) -> Iterator[dict[str, Any]]:
        if isinstance(prelabel, Tags):
            if prelabel.scores:
                yield {"value": {"choices": list(prelabel.scores)}, "score": min(prelabel.scores.values())}
            return
        header = read_header(file)
        image = {"original_width": header.width, "original_height": header.height, "image_rotation": 0}
        if isinstance(prelabel, Mask):
            for name, region in prelabel.regions(self.class_names):
                yield image | {"value": {"brushlabels": [name], "format": "rle", "rle": encode_brush(region)}}
            return
        for box in prelabel:
            value = {
                "rectanglelabels": [box.label],
                "x": 100 * box.left / header.width,
                "y": 100 * box.top / header.height,
                "width": 100 * box.width / header.width,
                "height": 100 * box.height / header.height,
                "rotation": 0,
            }
            yield image | {"value": value, "score": box.score}

    def _write_interface(self, example: Prelabel) -> None:
        view = ElementTree.Element("View")
        ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
        control = ElementTree.SubElement(view, _CONTROL_OF_KIND[type(example)], name="label", toName="image")
        if isinstance(example, Tags):
            control.set("choice", "multiple" if example.is_multi_label else "single")
        for name in dict.fromkeys(self.class_names):
            ElementTree.SubElement(control, "Choice" if isinstance(example, Tags) else "Label", value=name)
        ElementTree.indent(view)
        text = ElementTree.tostring(view, encoding="unicode")
        self.prepare_path("label_config.xml").write_text(f"{text}\n", encoding="utf-8")

    def finish(self) -> None:
        self.tasks.close()
