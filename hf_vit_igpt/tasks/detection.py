"""The `detection` task: a class and a box for every object."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict, IterableDataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert
from transformers import AutoModelForObjectDetection

from ..data.augmentation import BoxAugmenter
from ..data.objects import BOX_FORMATS, object_classes, object_counts
from ..data.rows import Example, ImageRows, ObjectRows, seeded
from ..metrics.base import LocalMetric
from ..metrics.detection import AveragePrecision
from ..models.images import to_pil
from ..models.losses import IGNORED
from ..plots.boxes import draw_boxes
from ..training.task import REFERENCES, Task
from .classes import model_ids, warn_of_untrained_classes

logger = logging.getLogger(__name__)

_USAGE = """
from transformers import pipeline

SOURCE
detect = pipeline("object-detection", name, revision=revision, trust_remote_code=True)
print(detect("photo.jpg"))
"""


def _classes(dataset: Any) -> list[str]:
    if isinstance(dataset, IterableDataset):
        raise ValueError("streaming does not apply to the detection task")
    if "objects" not in dataset.features:
        raise ValueError("the images have no boxes: give COCO JSON, Pascal VOC or YOLO files, or an objects column")
    if (names := object_classes(dataset)) is None:
        raise ValueError(
            f"an objects column does not say how it gives boxes; set box_format to {', '.join(BOX_FORMATS)}"
        )
    return names


def _padded(rows: list[Tensor]) -> Tensor:
    """At least one row each, since a tensor with an empty axis upsets Trainer's gathering."""
    return pad_sequence([*rows, rows[0].new_zeros(1, rows[0].shape[1])], True, IGNORED)[:-1]


class Detection(Task):
    name = "detection"
    auto_class = AutoModelForObjectDetection
    main_metric = "map"
    other_metrics = ("map_50", "map_75", "mar_100", "ap/")
    hub_task, usage = "object-detection", _USAGE
    predicts_places = True
    data_options = {"boxes": True}
    predict_options = ("threshold", "draw")
    augmenter_class = BoxAugmenter
    augmenter: BoxAugmenter
    unsupported = (
        *("random_shift", "randaugment_magnitude", "random_erasing", "mixup_alpha", "cutmix_alpha"),
        *("label_smoothing_factor", "class_weights", "patch_dropout", "num_preview_images"),
    )

    @classmethod
    def config_for(cls, data: DatasetDict, source: Any, overrides: dict[str, Any]) -> dict[str, Any]:
        names = _classes(data["train"])
        warn_of_untrained_classes(data)
        # The published checkpoints have this loss off, though they were trained with it.
        auxiliary = overrides.get("auxiliary_loss", True)
        return {"id2label": overrides.get("id2label") or dict(enumerate(names)), "auxiliary_loss": auxiliary}

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        epochs, least_steps = (10, 1000) if pretrained else (100, 5000)
        # The presets with bottleneck blocks start from ImageNet weights, frozen or not.
        has_trained_resnet = pretrained or self.config.num_frozen_stages > 0 or self.config.resnet_block == "bottleneck"
        return {
            "per_device_train_batch_size": 2 if pretrained else 4,
            "per_device_eval_batch_size": 4 if self.processor.output_size else 1,
            "num_train_epochs": max(epochs, math.ceil(least_steps / math.ceil(num_images / 4))),
            "learning_rate": 1e-4 if has_trained_resnet else 5e-4,
            **({"backbone_learning_rate": 1e-5} if has_trained_resnet else {}),
            **({"head_learning_rate": 5e-4} if pretrained else {}),
            "weight_decay": 1e-4,
            "max_grad_norm": 0.1,
            "min_crop_area": 0.6,
            "horizontal_flip": 0.5,
        }

    def scoring_batch_size(self, wanted: int) -> int:
        # Padding reaches into the ResNet's border cells, so a picture's boxes would depend on its batch.
        return wanted if self.processor.output_size else 1

    def can_score(self, dataset: Dataset) -> bool:
        return "objects" in dataset.features and any(False in objects["crowd"] for objects in dataset["objects"][:])

    def rows(self, dataset: Dataset) -> ImageRows:
        ids = model_ids(_classes(dataset), self.config, sorted(object_counts(dataset)))
        most = max(objects["crowd"].count(False) for objects in dataset["objects"][:])
        if most > self.config.num_queries:
            logger.warning(
                f"A picture has {most} objects, but the model finds at most num_queries={self.config.num_queries}."
            )
        return ObjectRows(dataset, ids)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        frames, labels, references = [], [], []
        for example in examples:
            pixels, objects = self.processor.read(example.image), example.objects or {}
            boxes = torch.tensor(objects["xyxy"]).view(-1, 4) / torch.tensor(pixels.shape[:0:-1]).repeat(2)
            classes, crowds = torch.tensor(objects["label"]), torch.tensor(objects["crowd"], dtype=torch.bool)
            references.append(torch.column_stack([classes, boxes, crowds]))
            if example.training:
                with seeded(example.seed):
                    frame, boxes, shows = self.augmenter.with_boxes(pixels, boxes)
            else:
                frame, shows = self.processor.frame(pixels), torch.ones_like(crowds)
            frames.append(frame)
            labels.append(torch.column_stack([classes, box_convert(boxes, "xyxy", "cxcywh")])[shows & ~crowds])
        batch = {**self.processor.encode(frames), "labels": _padded(labels)}
        return batch if examples[0].training else batch | {REFERENCES: _padded(references)}

    def metric(self) -> LocalMetric:
        return AveragePrecision(self.config.class_names)

    def summarise(self, logits: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        found = self.processor.post_process_object_detection({"logits": logits[0], "pred_boxes": logits[1]}, -1)
        rows = [torch.column_stack([each["labels"], each["boxes"], each["scores"]]) for each in found]
        return _padded(rows), batch[REFERENCES]

    def _objects(self, found: dict[str, Tensor], size: Sequence[int]) -> list[dict[str, Any]]:
        boxes = found["boxes"].cpu().double().clamp(0, 1) * torch.tensor(size).flip(0).repeat(2)
        names, rows = (
            self.config.class_names,
            zip(found["labels"].tolist(), found["scores"].tolist(), boxes, strict=True),
        )
        objects = [
            {"label": names[label], "score": score, "box": box.round(decimals=1).tolist()} for label, score, box in rows
        ]
        return sorted(objects, key=lambda each: -each["score"])

    def predict(
        self,
        model: Any,
        pictures: Sequence[Tensor],
        outputs: Sequence[Path],
        threshold: float = 0.5,
        draw: bool = False,
    ) -> list[dict[str, Any]]:
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold={threshold} must be from 0 to 1")
        size, found, records = self.scoring_batch_size(len(pictures)), [], []
        for start in range(0, len(pictures), size):
            answers = model(**self.inputs(model, pictures[start : start + size]))
            found += self.processor.post_process_object_detection(answers, threshold)
        for picture, each, stem in zip(pictures, found, outputs, strict=True):
            record: dict[str, Any] = {"objects": self._objects(each, picture.shape[1:])}
            if draw:
                record["drawing"] = f"{stem}.boxes.png"
                stem.parent.mkdir(parents=True, exist_ok=True)
                draw_boxes(to_pil(picture), record["objects"], self.config.class_names).save(record["drawing"])
            records.append(record)
        return records
