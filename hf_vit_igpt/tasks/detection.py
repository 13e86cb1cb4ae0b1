"""The `detection` task: a class and a box for every object."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict, IterableDataset
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from ..data.augmentation import BoxAugmenter
from ..data.classes import model_ids, warn_of_untrained_classes
from ..data.decoding import Decoded
from ..data.label_maps import LabelMap
from ..data.objects import BOX_FORMATS, object_classes, object_counts
from ..data.rows import Example, ImageRows, ObjectRows, seeded
from ..hub.model_card import pipeline_usage
from ..metrics.base import LocalMetric
from ..metrics.detection import AveragePrecision
from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor
from ..models.detr import QueryDETRForObjectDetection
from ..models.errors import InputError
from ..models.losses import IGNORED
from ..plots.boxes import draw_boxes
from .base.data import REFERENCES, Batch, TaskData
from .base.inference import Model, TaskInference
from .base.options import CROPS_AND_COLORS, FINE_TUNING, FLIPS, Option
from .base.results import Result, View
from .base.task import HIGHER, Task
from .base.training import Duration, TaskDefaults, TaskTraining

logger = logging.getLogger(__name__)


def _get_classes(dataset: Dataset) -> list[str]:
    if isinstance(dataset, IterableDataset):
        raise InputError("streaming does not apply to the detection task")
    if "objects" not in dataset.features:
        raise InputError(
            "the images have no boxes: give COCO, VOC, YOLO or a labelling tool's files, or an objects column"
        )
    names = object_classes(dataset)
    if names is None:
        raise InputError(
            f"an objects column does not say how it gives boxes; set box_format to {', '.join(BOX_FORMATS)}"
        )
    return names


def _pad_rows(rows: list[Tensor]) -> Tensor:
    """At least one row each, since a tensor with an empty axis upsets Trainer's gathering."""
    return pad_sequence([*rows, rows[0].new_zeros(1, rows[0].shape[1])], True, IGNORED)[:-1]


def _box_scale(pixels: Tensor) -> Tensor:
    """What turns an xyxy box in fractions of the image into one in pixels."""
    height, width = pixels.shape[-2:]
    return torch.tensor([width, height, width, height])


class DetectionData(TaskData):
    data_options = {"target": "boxes"}
    augmenter_class = BoxAugmenter
    augmenter: BoxAugmenter

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        names = _get_classes(data["train"])
        warn_of_untrained_classes(data)
        # The published checkpoints have this loss off, though they were trained with it.
        auxiliary = overrides.get("auxiliary_loss", True)
        return {"id2label": overrides.get("id2label") or dict(enumerate(names)), "auxiliary_loss": auxiliary}

    def can_score(self, dataset: Dataset) -> bool:
        return "objects" in dataset.features and any(False in objects["crowd"] for objects in dataset["objects"][:])

    def rows(self, dataset: Dataset) -> ImageRows:
        ids = model_ids(_get_classes(dataset), self.config, sorted(object_counts(dataset)))
        most = max(objects["crowd"].count(False) for objects in dataset["objects"][:])
        if most > self.config.num_queries:
            logger.warning(
                f"An image has {most} objects, but the model finds at most num_queries={self.config.num_queries}."
            )
        return ObjectRows(dataset, ids)

    def collate(self, examples: Sequence[Example]) -> Batch:
        images, labels, references = [], [], []
        for example in examples:
            pixels = self.processor.read(example.image)
            objects = example.objects or {}
            boxes = torch.tensor(objects["xyxy"]).view(-1, 4) / _box_scale(pixels)  # (objects, 4), from 0 to 1
            classes = torch.tensor(objects["label"])
            is_crowd = torch.tensor(objects["crowd"], dtype=torch.bool)
            references.append(torch.column_stack([classes, boxes, is_crowd]))
            if example.training:
                with seeded(example.seed):
                    image, boxes, is_visible = self.augmenter.with_boxes(pixels, boxes)
            else:
                image = self.processor.resize_and_crop(pixels)
                is_visible = torch.ones_like(is_crowd)
            images.append(image)
            targets = torch.column_stack([classes, box_convert(boxes, "xyxy", "cxcywh")])  # (objects, 5)
            labels.append(targets[is_visible & ~is_crowd])
        batch = {**self.processor.encode(images), "labels": _pad_rows(labels)}
        return batch if examples[0].training else batch | {REFERENCES: _pad_rows(references)}


class DetectionTraining(TaskTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        is_pretrained = self.request.is_pretrained
        # The presets with bottleneck blocks start from ImageNet weights, frozen or not.
        has_trained_resnet = (
            is_pretrained or model.config.num_frozen_stages > 0 or model.config.resnet_block == "bottleneck"
        )
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": 2 if is_pretrained else 4,
            "per_device_eval_batch_size": 4,
            "learning_rate": 1e-4 if has_trained_resnet else 5e-4,
            "weight_decay": 1e-4,
            "max_grad_norm": 0.1,
            "min_crop_area": 0.6,
            "horizontal_flip": 0.5,
        }
        if has_trained_resnet:
            arguments["backbone_learning_rate"] = 1e-5
        if not is_pretrained:
            return TaskDefaults(Duration(epochs=100, min_steps=5000), arguments)
        arguments["head_learning_rate"] = 5e-4
        return TaskDefaults(Duration(epochs=10, min_steps=2000), arguments)


@dataclass(eq=False)
class Detection(Result):
    """The surest object first. `boxes` is (objects, 4): left, top, right and bottom, in pixels."""

    boxes: np.ndarray
    labels: list[str]
    scores: np.ndarray
    class_names: list[str] = field(repr=False)

    def _record(self) -> dict[str, Any]:
        rows = zip(self.labels, self.scores.tolist(), self.boxes.round(1).tolist(), strict=True)
        return {"objects": [{"label": label, "score": score, "box": box} for label, score, box in rows]}

    def plot(self) -> Image.Image:
        return draw_boxes(self.input, self._record()["objects"], self.class_names)

    def view(self) -> View:
        counts = ", ".join(f"{count} {label}" for label, count in Counter(self.labels).most_common())
        return View([(counts or "No object reaches that score", self.plot())])


class DetectionInference(TaskInference):
    def metric(self) -> LocalMetric:
        return AveragePrecision(self.config.class_names)

    def summarise(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        found = self.processor.post_process_object_detection({"logits": logits[0], "pred_boxes": logits[1]}, -1)
        rows = [torch.column_stack([each["labels"], each["boxes"], each["scores"]]) for each in found]
        return _pad_rows(rows), batch[REFERENCES]

    def choices(self) -> dict[str, list[str]]:
        return {"label": self.config.class_names}

    def export_facts(self) -> dict[str, Any]:
        return super().export_facts() | {"output_kind": "boxes"}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Detection]:
        outputs = model(**self.inputs(model, images))
        names = self.config.class_names
        results = []
        found = self.processor.post_process_object_detection(outputs, options["threshold"])
        for image, objects in zip(images, found, strict=True):
            order = objects["scores"].argsort(descending=True, stable=True)
            boxes, labels, scores = (objects[key][order].cpu() for key in ("boxes", "labels", "scores"))
            boxes = boxes.double().clamp(0, 1) * _box_scale(image.pixels)
            results.append(Detection(boxes.numpy(), [names[label] for label in labels], scores.numpy(), names))
        return results

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"drawing": ".boxes.png"} if options.get("draw") else {}


DETECTION = Task(
    name="detection",
    model_classes=(QueryDETRForObjectDetection,),
    default_model="facebook/detr-resnet-50",
    metrics=dict.fromkeys(("map", "map_50", "map_75", "mar_100", "ap/"), HIGHER),
    data=DetectionData,
    training=DetectionTraining,
    inference=DetectionInference,
    usage=pipeline_usage("object-detection", "print(pipe(image))"),
    training_arguments=(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "lora_rank"),
    trains_in_fp16=False,  # one overflow in the costs would stop the matching
    predict_options=(
        Option(
            name="threshold",
            type=float,
            help="the minimum score of a detected object",
            default=0.5,
            minimum=0,
            maximum=1,
            label="Minimum score",
        ),
        Option(
            name="draw",
            type=bool,
            help="draw the detected boxes on copies of the images",
            default=False,
            is_for_files=True,
        ),
    ),
    needs_full_resolution=True,
)
