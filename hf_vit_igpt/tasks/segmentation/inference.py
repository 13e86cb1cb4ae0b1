"""From a segmenter's logits to masks and scores."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data.decoding import Decoded
from ...data.masks import UNUSED
from ...data.rows import ImageRows
from ...metrics.base import LocalMetric
from ...metrics.segmentation import MeanIoU, class_areas, find_background
from ...models.base_config import VisionConfig
from ...models.base_processor import VisionImageProcessor, resize
from ...models.errors import InputError
from ...models.evaluation import evaluation_mode
from ...models.images import read_image
from ...models.mask_resizing import resize_and_argmax
from ...plots.masks import class_colors, count_pixels, draw_overlay, mask_image, tint_by_class
from ...plots.page import Report
from ...prelabels.kinds import Mask
from ..base.data import REFERENCES, Batch
from ..base.inference import Model, TaskInference
from ..base.results import Result, View
from .data import SegmentationData, reads_tiles, without_crop
from .report import MaskedImage, segmentation_report

logger = logging.getLogger(__name__)

_NOTABLE_NUM_TILES = 16


@dataclass(eq=False)
class Segmentation(Result):
    """`mask` is (height, width), and holds indices into `class_names`."""

    mask: np.ndarray = field(repr=False)
    class_names: list[str] = field(repr=False)

    @property
    def fractions(self) -> dict[str, float]:
        """How much of the image each class covers."""
        areas = count_pixels(self.mask, len(self.class_names)).tolist()
        return {self.class_names[index]: area / self.mask.size for index, area in enumerate(areas) if area}

    def _record(self) -> dict[str, Any]:
        return {"shares": self.fractions}

    def plot(self) -> Image.Image:
        pixels = read_image(self.path) if self._pixels is None else self._pixels
        return draw_overlay(pixels, self.mask, self.class_names, find_background(self.class_names))

    def render(self, key: str) -> Image.Image:
        return mask_image(self.mask, len(self.class_names)) if key == "mask" else self.plot()

    def view(self) -> View:
        names = self.class_names
        background = find_background(names)
        colors = class_colors(len(names))
        tinted = [index for index in np.unique(self.mask) if index != background]
        legend = [(names[index], f"#{colors[index].tobytes().hex()}") for index in tinted]
        return View([("", tint_by_class(self.input, self.mask, len(names), background))], legend=legend)

    def files(self) -> dict[str, Image.Image]:
        return {"mask": self.render("mask")}

    def to_prelabel(self) -> Mask:
        return Mask(self.mask)


class SegmentationInference(TaskInference):
    def __init__(self, config: VisionConfig, processor: VisionImageProcessor) -> None:
        super().__init__(config, without_crop(processor))
        self._has_noted_scale = False

    def inputs(self, model: Model, images: Iterable[Decoded]) -> dict[str, Tensor]:
        """For the backbone alone, as in `embed` and `explain`, a whole image must fit in one tile."""
        if self.processor.scale is None:
            return super().inputs(model, images)
        resized = [resize(image.pixels, self.config.tile_size, self.processor.resample) for image in images]
        return {name: value.to(model.device) for name, value in self.processor.encode(resized).items()}

    # Scoring

    def metric(self) -> LocalMetric:
        unused = [index for index, value in enumerate(self.config.mask_values or ()) if value == UNUSED]
        return MeanIoU(self.config.class_names, unused)

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        masks = batch[REFERENCES]
        sizes = [mask.shape for mask in masks]
        return self._count_areas(self.processor.post_process_semantic_segmentation({"logits": logits}, sizes), masks)

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.processor.scale is None or not reads_tiles(self.config) or "cached_tokens" in batch:
            return super().assess(model, batch)
        masks = batch[REFERENCES]
        predicted = []
        for image, mask in zip(batch["pixel_values"], masks, strict=True):
            bands = model.logit_bands(image, encode=lambda tiles: tiles)
            predicted.append(resize_and_argmax(bands, image.shape[1], out=torch.empty_like(mask)))
        return self._count_areas(predicted, masks)

    def _count_areas(self, predicted: Sequence[Tensor], masks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        config = self.config
        areas = [
            class_areas(ids, mask, config.num_labels, config.semantic_loss_ignore_index)
            for ids, mask in zip(predicted, masks, strict=True)
        ]
        return torch.stack([claimed for claimed, _ in areas]), torch.stack([true for _, true in areas])

    def report_with_model(self, model: Model, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        task_data = SegmentationData(self.config, self.processor)

        def segment_row(row: int) -> MaskedImage:
            pixels, truth = task_data.read(rows[row])
            with evaluation_mode(model):
                (predicted,) = self._segment(model, self.processor, [Decoded(None, pixels)])
            return MaskedImage(pixels=pixels, truth=truth.numpy(), predicted=predicted)

        return segmentation_report(self.config, rows.source, predictions.numpy(), references.numpy(), segment_row)

    # Prediction

    def choices(self) -> dict[str, list[str]]:
        return {"label": self.config.class_names}

    def export_facts(self) -> dict[str, Any]:
        config = self.config
        facts = super().export_facts() | {
            "output_kind": "mask",
            "colors": class_colors(config.num_labels).tolist(),
            "background": find_background(config.class_names),
        }
        if reads_tiles(config) and self.processor.scale is not None:
            facts["tile_overlap"] = config.tile_overlap
        return facts

    def prepare(self, model: Model, max_patches: int | None = None, **options: Any) -> dict[str, Any]:
        if max_patches is None:
            return {"processor": self.processor}
        if self.processor.scale is None:
            raise InputError(f"max_patches does not apply to this model, which sees {self.processor.describe_size()}")
        return {"processor": self.processor.replace(max_pixels=max_patches * self.config.patch_size**2)}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Segmentation]:
        processor = options.get("processor", self.processor)
        for image in images:
            self._note_scale(processor, image)
        return [Segmentation(mask, self.config.class_names) for mask in self._segment(model, processor, images)]

    def _note_scale(self, processor: VisionImageProcessor, image: Decoded) -> None:
        """Say once at what scale a large image is read, since a scan and a photo need different ones."""
        height, width = image.pixels.shape[-2:]
        tile_height, tile_width = self.config.tile_size
        is_large = height * width > _NOTABLE_NUM_TILES * tile_height * tile_width
        if processor.scale is None or not is_large or self._has_noted_scale:
            return
        self._has_noted_scale = True
        scaled_height, scaled_width = processor.scaled_size(height, width)
        logger.warning(
            f"An image of {height}x{width} pixels is read at {scaled_height / height:.2f} times its resolution, as "
            f"{scaled_height * scaled_width // self.config.patch_size**2:,} patches. If its objects are then larger or "
            "smaller than in training, change max_patches."
        )

    def _segment(self, model: Model, processor: VisionImageProcessor, images: Sequence[Decoded]) -> list[np.ndarray]:
        """Each image's class ids at its own size, in the smallest type that holds them."""
        id_type = np.min_scalar_type(self.config.num_labels)
        masks = [np.empty(image.pixels.shape[-2:], id_type) for image in images]
        if not reads_tiles(self.config) or processor.output_size:
            logits = model(**super().inputs(model, images)).logits
            for image_logits, mask in zip(logits, masks, strict=True):
                resize_and_argmax([image_logits], image_logits.shape[1], out=torch.from_numpy(mask))
            return masks

        def encode(tiles: Tensor) -> Tensor:
            return processor.encode(list(tiles))["pixel_values"].to(model.device)

        for image, mask in zip(images, masks, strict=True):
            scaled = processor.resize_and_crop(image.pixels)
            resize_and_argmax(model.logit_bands(scaled, encode), scaled.shape[1], out=torch.from_numpy(mask))
        return masks

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"mask": ".mask.png", "overlay": ".overlay.png"}
