"""The `segmentation` task: a class for every pixel."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from torch import Tensor

from ..data.archives import unzipped
from ..data.augmentation import Augmentation
from ..data.decoding import Decoded
from ..data.loading import Source
from ..data.rows import Example, ImageRows, seeded
from ..hub.model_card import pipeline_usage
from ..metrics.base import LocalMetric
from ..metrics.segmentation import MeanIoU, class_areas
from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.images import read_mask
from ..models.vit_segmentation import PatchViTForSemanticSegmentation
from .results import Segmentation
from .task import (
    CROPS_AND_COLORS,
    FINE_TUNING,
    FLIPS,
    HIGHER,
    REFERENCES,
    Batch,
    Duration,
    Learning,
    Model,
    Task,
    Use,
)

_NO_MASKS = "the images have no masks: put images/ and masks/ folders side by side, or name the column with mask_column"
_UNLABELLED = 255
_MASKS_OF_A_STREAM = 1000  # an id that only later masks hold is refused when it comes


def _pixel_counts(rows: ImageRows) -> Counter[int]:
    counts: Counter[int] = Counter()
    for row in rows.rows.shuffle(0).take(_MASKS_OF_A_STREAM) if rows.is_stream else rows.rows:
        ids, areas = read_mask(rows.example(row, (0,), training=False).mask).unique(return_counts=True)
        counts.update(dict(zip(ids.tolist(), areas.tolist(), strict=True)))
    return counts


def _read_class_names(source: Source) -> dict[int, str]:
    folder = unzipped(Path(source).expanduser()) if isinstance(source, str | Path) else None
    file = folder and next(chain(folder.glob("id2label.json"), folder.glob("*/id2label.json")), None)
    if file is None:
        return {}
    try:
        return {int(key): str(name) for key, name in json.loads(file.read_text(encoding="utf-8-sig")).items()}
    except (AttributeError, ValueError) as error:
        raise InputError(f'{file} must map ids to names, as in {{"0": "sky", "1": "road"}}') from error


def _without_crop(processor: VisionImageProcessor) -> VisionImageProcessor:
    """A mask must cover the whole image. Changed in place, so that the saved processor agrees."""
    if processor.do_center_crop:
        processor.size, processor.do_resize, processor.do_center_crop = processor.crop_size, True, False
    return processor


class SegmentationLearning(Learning):
    renumbers_classes = False

    def __init__(
        self, config: VisionConfig, processor: VisionImageProcessor, augmentation: Augmentation | None = None
    ) -> None:
        super().__init__(config, _without_crop(processor), augmentation)

    @classmethod
    def config_for(
        cls, data: DatasetDict, source: Source, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        if "mask" not in data["train"].features:
            raise InputError(_NO_MASKS)
        ignored = overrides.get("semantic_loss_ignore_index", getattr(start, "semantic_loss_ignore_index", _UNLABELLED))
        splits = [ImageRows(split) for split in data.values() if "mask" in split.features]
        found = {index for rows in splits for index in _pixel_counts(rows)} - {ignored}
        names = overrides.get("id2label") or _read_class_names(source)
        names = {index: name for index, name in names.items() if index != ignored}
        if names and (unnamed := sorted(found - names.keys())):
            raise InputError(f"the masks hold ids that have no class name: {', '.join(map(str, unnamed[:10]))}")
        if len(found) < 2:
            raise InputError(
                f"the masks hold only the class ids {sorted(found)}, since {ignored} means unlabelled. "
                "Save black-and-white masks as 0 and 1, not 0 and 255"
            )
        return {"id2label": {index: names.get(index, str(index)) for index in range(max(found | set(names)) + 1)}}

    def check_source(self, source: Source) -> None:
        ours = self.config.id2label
        for index, name in _read_class_names(source).items():
            if ours.get(index, name) not in (name, str(index), f"LABEL_{index}"):
                raise InputError(f"the masks' id {index} means {name!r}, but the model's means {ours[index]!r}")

    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        fine_tuning = {"learning_rate": 3e-5, "layer_decay": 0.8, "head_learning_rate": 2e-3}
        return Duration(5, 200) if pretrained else Duration(40, 1000), {
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 4,
            **(fine_tuning if pretrained else {"learning_rate": 1e-3}),
            "weight_decay": 0.05,
            "min_crop_area": 0.6,
            "horizontal_flip": 0.5,
            "auto_bf16": pretrained,
        }

    def can_score(self, dataset: Dataset) -> bool:
        return "mask" in dataset.features

    def rows(self, dataset: Dataset) -> ImageRows:
        if not self.can_score(dataset):
            raise InputError(_NO_MASKS)
        return ImageRows(dataset)

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        counts = _pixel_counts(rows)
        areas = torch.tensor([float(counts[index]) for index in range(self.config.num_labels)])
        return areas / areas.sum()

    def _read(self, example: Example) -> tuple[Tensor, Tensor]:
        pixels, mask = self.processor.read(example.image), read_mask(example.mask)
        name = (example.mask.get("path") if isinstance(example.mask, dict) else None) or "a mask"
        if mask.shape != pixels.shape[-2:]:
            raise InputError(f"{name} has the size {tuple(mask.shape)}, but its image has {tuple(pixels.shape[-2:])}")
        stray = (mask != self.config.semantic_loss_ignore_index) & ((mask < 0) | (mask >= self.config.num_labels))
        if stray.any():
            raise InputError(
                f"{name} holds the id {int(mask[stray][0])}; the model has {self.config.num_labels} classes"
            )
        return pixels, mask

    def collate(self, examples: Sequence[Example]) -> Batch:
        frames, labels, whole_masks = [], [], []
        for example in examples:
            pixels, mask = self._read(example)
            if example.training:
                with seeded(example.seed):
                    frame, label = self.augmenter(pixels, mask)
            else:
                frame, label = self.processor.frame(pixels), self.processor.frame_mask(mask)
                whole_masks.append(mask)
            frames.append(self.config._fitted(frame))
            labels.append(label)
        batch = {**self.processor.encode(frames), "labels": torch.stack(labels)}  # type: ignore[arg-type]
        return batch | ({REFERENCES: whole_masks} if whole_masks else {})


class SegmentationUse(Use):
    def __init__(self, config: VisionConfig, processor: VisionImageProcessor) -> None:
        super().__init__(config, _without_crop(processor))

    def metric(self) -> LocalMetric:
        return MeanIoU(self.config.class_names)

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        masks, config = batch[REFERENCES], self.config
        predicted = self.processor.post_process_semantic_segmentation(
            {"logits": logits}, [mask.shape for mask in masks]
        )
        areas = [
            class_areas(ids, mask, config.num_labels, config.semantic_loss_ignore_index)
            for ids, mask in zip(predicted, masks, strict=True)
        ]
        return torch.stack([claimed for claimed, _ in areas]), torch.stack([true for _, true in areas])

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Segmentation]:
        sizes, names = [image.pixels.shape[-2:] for image in images], self.config.class_names
        masks = self.processor.post_process_semantic_segmentation(model(**self.inputs(model, images)), sizes)
        return [Segmentation(mask.cpu().numpy().astype(np.min_scalar_type(len(names))), names) for mask in masks]

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"mask": ".mask.png", "overlay": ".overlay.png"}


SEGMENTATION = Task(
    name="segmentation",
    model_classes=(PatchViTForSemanticSegmentation,),
    default_model="facebook/dinov2-small",
    metrics=dict.fromkeys(("mean_iou", "pixel_accuracy", "iou/"), HIGHER),
    learning=SegmentationLearning,
    use=SegmentationUse,
    usage=pipeline_usage(
        "image-segmentation", 'for part in pipe("photo.jpg"):\n    print(part["label"], part["mask"].getbbox())'
    ),
    # RandAugment would warp the image alone, and mixing would leave pixels without one true class.
    training_options=(
        *(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "random_erasing"),
        *("label_smoothing_factor", "class_weights", "lora_rank"),
    ),
    predicts_places=True,
)
