"""The `segmentation` task: a class for every pixel."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from torch import Tensor
from transformers import AutoModelForSemanticSegmentation

from ..data.archives import unzipped
from ..data.rows import Example, ImageRows, seeded
from ..metrics.base import LocalMetric
from ..metrics.segmentation import MeanIoU, class_areas
from ..models.images import read_mask, to_pil
from ..plots.masks import mask_picture, overlay
from ..training.task import REFERENCES, Task

_NO_MASKS = "the images have no masks: put images/ and masks/ folders side by side, or name the column with mask_column"
_UNLABELLED = 255
_MASKS_OF_A_STREAM = 1000  # an id that only later masks hold is refused when it comes

_USAGE = """
from transformers import pipeline

SOURCE
segment = pipeline("image-segmentation", name, revision=revision, trust_remote_code=True)
for part in segment("photo.jpg"):
    print(part["label"], part["mask"].getbbox())
"""


def _pixel_counts(rows: ImageRows) -> Counter[int]:
    counts: Counter[int] = Counter()
    for row in rows.rows.shuffle(0).take(_MASKS_OF_A_STREAM) if rows.is_stream else rows.rows:
        ids, areas = read_mask(rows.example(row, (0,), training=False).mask).unique(return_counts=True)
        counts.update(dict(zip(ids.tolist(), areas.tolist(), strict=True)))
    return counts


def _read_class_names(source: Any) -> dict[int, str]:
    folder = unzipped(Path(source).expanduser()) if isinstance(source, str | Path) else None
    file = folder and next(chain(folder.glob("id2label.json"), folder.glob("*/id2label.json")), None)
    if file is None:
        return {}
    try:
        return {int(key): str(name) for key, name in json.loads(file.read_text(encoding="utf-8-sig")).items()}
    except (AttributeError, ValueError) as error:
        raise ValueError(f'{file} must map ids to names, as in {{"0": "sky", "1": "road"}}') from error


class Segmentation(Task):
    name = "segmentation"
    auto_class = AutoModelForSemanticSegmentation
    main_metric = "mean_iou"
    predicts_places = True
    other_metrics = ("pixel_accuracy", "iou/")
    renumbers_classes = False
    hub_task, usage = "image-segmentation", _USAGE
    # RandAugment warps the picture alone, and the rest leave pixels without one true class.
    unsupported = ("randaugment_magnitude", "mixup_alpha", "cutmix_alpha", "patch_dropout", "num_preview_images")

    def __init__(self, config: Any, processor: Any) -> None:
        if processor.do_center_crop:
            # A mask must cover the whole picture. Changed in place, so that the saved processor agrees.
            processor.size, processor.do_resize, processor.do_center_crop = processor.crop_size, True, False
        super().__init__(config, processor)

    @classmethod
    def config_for(cls, data: DatasetDict, source: Any, overrides: dict[str, Any]) -> dict[str, Any]:
        if "mask" not in data["train"].features:
            raise ValueError(_NO_MASKS)
        ignored = overrides.get("semantic_loss_ignore_index", _UNLABELLED)
        splits = [ImageRows(split) for split in data.values() if "mask" in split.features]
        found = {index for rows in splits for index in _pixel_counts(rows)} - {ignored}
        names = overrides.get("id2label") or _read_class_names(source)
        names = {index: name for index, name in names.items() if index != ignored}
        if names and (unnamed := sorted(found - names.keys())):
            raise ValueError(f"the masks hold ids that have no class name: {', '.join(map(str, unnamed[:10]))}")
        if len(found) < 2:
            raise ValueError(
                f"the masks hold only the class ids {sorted(found)}, since {ignored} means unlabelled. "
                "Save black-and-white masks as 0 and 1, not 0 and 255"
            )
        return {"id2label": {index: names.get(index, str(index)) for index in range(max(found | set(names)) + 1)}}

    def check_source(self, source: Any) -> None:
        ours = self.config.id2label
        for index, name in _read_class_names(source).items():
            if ours.get(index, name) not in (name, str(index), f"LABEL_{index}"):
                raise ValueError(f"the masks' id {index} means {name!r}, but the model's means {ours[index]!r}")

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        epochs, least_steps = (5, 200) if pretrained else (40, 1000)
        rates = {"learning_rate": 3e-5, "layer_decay": 0.8, "head_learning_rate": 2e-3}
        return {
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 4,
            "num_train_epochs": max(epochs, math.ceil(least_steps / math.ceil(num_images / 4))),
            **(rates if pretrained else {"learning_rate": 1e-3}),
            "weight_decay": 0.05,
            "min_crop_area": 0.6,
            "horizontal_flip": 0.5,
            "auto_bf16": pretrained,
        }

    def can_score(self, dataset: Dataset) -> bool:
        return "mask" in dataset.features

    def rows(self, dataset: Dataset) -> ImageRows:
        if not self.can_score(dataset):
            raise ValueError(_NO_MASKS)
        return ImageRows(dataset)

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        counts = _pixel_counts(rows)
        areas = torch.tensor([float(counts[index]) for index in range(self.config.num_labels)])
        return areas / areas.sum()

    def _read(self, example: Example) -> tuple[Tensor, Tensor]:
        pixels, mask = self.processor.read(example.image), read_mask(example.mask)
        name = (example.mask.get("path") if isinstance(example.mask, dict) else None) or "a mask"
        if mask.shape != pixels.shape[-2:]:
            raise ValueError(f"{name} has the size {tuple(mask.shape)}, but its image has {tuple(pixels.shape[-2:])}")
        stray = (mask != self.config.semantic_loss_ignore_index) & ((mask < 0) | (mask >= self.config.num_labels))
        if stray.any():
            raise ValueError(
                f"{name} holds the id {int(mask[stray][0])}; the model has {self.config.num_labels} classes"
            )
        return pixels, mask

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        frames, labels, whole_masks = [], [], []
        for example in examples:
            pixels, mask = self._read(example)
            if example.training:
                with seeded(example.seed):
                    frame, label = self.augmenter(pixels, mask)
            else:
                frame, label = self.processor.frame(pixels), self.processor.frame_mask(mask)
                whole_masks.append(mask)
            frames.append(frame)
            labels.append(label)
        batch = {**self.processor.encode(frames), "labels": torch.stack(labels)}  # type: ignore[arg-type]
        return batch | ({REFERENCES: whole_masks} if whole_masks else {})

    def metric(self) -> LocalMetric:
        return MeanIoU(self.config.class_names)

    def summarise(self, logits: Tensor, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        masks, config = batch[REFERENCES], self.config
        predicted = self.processor.post_process_semantic_segmentation(
            {"logits": logits}, [mask.shape for mask in masks]
        )
        areas = [
            class_areas(ids, mask, config.num_labels, config.semantic_loss_ignore_index)
            for ids, mask in zip(predicted, masks, strict=True)
        ]
        return torch.stack([claimed for claimed, _ in areas]), torch.stack([true for _, true in areas])

    def predict(self, model: Any, pictures: Sequence[Tensor], outputs: Sequence[Path]) -> list[dict[str, Any]]:
        sizes = [picture.shape[-2:] for picture in pictures]
        masks = self.processor.post_process_semantic_segmentation(model(**self.inputs(model, pictures)), sizes)
        names, records = self.config.class_names, []
        for picture, mask, stem in zip(pictures, masks, outputs, strict=True):
            ids, files = mask.cpu().numpy(), {kind: f"{stem}.{kind}.png" for kind in ("mask", "overlay")}
            stem.parent.mkdir(parents=True, exist_ok=True)
            mask_picture(ids, len(names)).save(files["mask"])
            overlay(to_pil(picture), ids, names).save(files["overlay"])
            shares = (mask.flatten().bincount() / mask.numel()).tolist()
            records.append({**files, "shares": {names[index]: share for index, share in enumerate(shares) if share}})
        return records
