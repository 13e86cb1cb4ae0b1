"""The `segmentation` task: a class for every pixel."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from PIL import Image
from torch import Tensor

from ..data.augmentation import Augmentation
from ..data.decoding import Decoded
from ..data.label_maps import LabelMap
from ..data.labels import format_list
from ..data.mask_encoding import MaskEncoding, MaskStatistics, find_mask_encoding, iterate_masks, summarize_masks
from ..data.masks import BLACK_AND_WHITE, UNLABELLED_ID, UNUSED, are_ids, check_mask_size, name_mask, read_class_ids
from ..data.rows import TEACHER, Example, ImageRows, seeded
from ..hub.model_card import pipeline_usage
from ..metrics.base import LocalMetric
from ..metrics.segmentation import MeanIoU, class_areas
from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor, resize_mask
from ..models.errors import InputError
from ..models.losses import IGNORED
from ..models.vit_segmentation import PatchViTForSemanticSegmentation
from ..plots.masks import class_colors, draw_overlay, mask_image, tint_by_class
from .base.data import REFERENCES, Batch, TaskData
from .base.inference import Model, TaskInference
from .base.options import CROPS_AND_COLORS, FINE_TUNING, FLIPS
from .base.results import Result, View
from .base.task import HIGHER, Task
from .base.training import Duration, TaskDefaults, TaskTraining

logger = logging.getLogger(__name__)

_NO_MASKS = "the images have no masks: put images/ and masks/ folders side by side, or name the column with mask_column"
_MASKS_CHECKED_FIRST = 50


def _without_crop(processor: VisionImageProcessor) -> VisionImageProcessor:
    """A mask must cover the whole image. Changed in place, so that the saved processor agrees."""
    if processor.do_center_crop:
        processor.size = processor.crop_size
        processor.do_resize = True
        processor.do_center_crop = False
    return processor


def _are_black_and_white(dataset: Dataset) -> bool:
    """A few masks are enough to rule it out."""
    first = MaskStatistics(summarize_masks(islice(iterate_masks(dataset), _MASKS_CHECKED_FIRST)))
    if first.values.counts.keys() - {0} and not first.is_black_and_white:
        return False
    return MaskStatistics(summarize_masks(iterate_masks(dataset), len(dataset))).is_black_and_white


class SegmentationData(TaskData):
    data_options = {"target": "masks"}
    renumbers_classes = False

    def __init__(
        self, config: VisionConfig, processor: VisionImageProcessor, augmentation: Augmentation | None = None
    ) -> None:
        super().__init__(config, _without_crop(processor), augmentation)

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        if "mask" not in data["train"].features:
            raise InputError(_NO_MASKS)
        ignored = getattr(start, "semantic_loss_ignore_index", UNLABELLED_ID)
        ignored = overrides.get("semantic_loss_ignore_index", ignored)
        given_names = overrides.get("id2label")
        if given_names and (label_map is None or all(key.isdecimal() for key in label_map.names)):
            label_map = LabelMap("class_names", {str(index): name for index, name in given_names.items()}, is_sure=True)
        if values := overrides.get("mask_values"):
            encoding = MaskEncoding(names=values, values=values)
        else:
            encoding = find_mask_encoding(data, label_map, ignored)
        if given_names and not are_ids(encoding.values):
            if len(given_names) != len(encoding.names):
                found = format_list(encoding.values or ())
                raise InputError(f"class_names has {len(given_names)} names, but the masks have {found}")
            encoding = MaskEncoding(names=list(given_names.values()), values=encoding.values)
        if meanings := encoding.meanings():
            logger.warning(f"In the masks, {', '.join(f'{value} is {name}' for name, value in meanings.items())}.")
        fields: dict[str, Any] = {"id2label": dict(enumerate(encoding.names)), "mask_values": encoding.values}
        if ignored == UNLABELLED_ID < len(encoding.names) and (encoding.values or encoding.names)[ignored] != UNUSED:
            fields["semantic_loss_ignore_index"] = IGNORED  # 255 is a class, so no pixel is unlabelled
        return fields

    def check_label_map(self, label_map: LabelMap) -> None:
        values = self.config.mask_values or map(str, range(self.config.num_labels))
        label_map = label_map.with_background(self.config.num_labels - 1)
        for index, (value, name) in enumerate(zip(values, self.config.class_names, strict=False)):
            if name not in (label_map.names.get(value, name), value, f"LABEL_{index}"):
                raise InputError(
                    f"in {label_map.place} the masks' id {value} means {label_map.names[value]!r}, "
                    f"but the model's means {name!r}"
                )

    def can_score(self, dataset: Dataset) -> bool:
        return "mask" in dataset.features

    def rows(self, dataset: Dataset) -> ImageRows:
        if not self.can_score(dataset):
            raise InputError(_NO_MASKS)
        if getattr(self.processor, "do_reduce_labels", False):
            raise InputError(
                "the processor has do_reduce_labels=True, but a dataset's masks are read by the model's mask_values; "
                "turn it off, and give masks that hold the model's own class ids"
            )
        config = self.config
        may_be_white = config.mask_values is None and config.num_labels == 2 and isinstance(dataset, Dataset)
        if may_be_white and _are_black_and_white(dataset):
            logger.warning(f"The masks are black and white, so white is read as {config.class_names[1]!r}.")
            config.mask_values = BLACK_AND_WHITE
        return ImageRows(dataset)

    def _read_ids(self, mask: Any) -> Tensor:
        return read_class_ids(
            mask, self.config.mask_values, self.config.num_labels, self.config.semantic_loss_ignore_index
        )

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        count = self.config.num_labels
        masks = map(self._read_ids, iterate_masks(rows.source))
        areas = torch.stack([ids[(ids >= 0) & (ids < count)].bincount(minlength=count) for ids in masks]).sum(0)
        return areas / areas.sum()

    def _read(self, example: Example) -> tuple[Tensor, Tensor]:
        pixels = self.processor.read(example.image)
        if example.mask is None and example.soft_labels is not None:
            return pixels, torch.full(pixels.shape[-2:], self.config.semantic_loss_ignore_index)
        mask = self._read_ids(example.mask)
        check_mask_size(name_mask(example.mask), mask.shape, pixels.shape[-2:])
        return pixels, mask

    def _augment_soft_labels(self, pixels: Tensor, probabilities: Tensor, seed: int) -> Tensor:
        """Crop and flip the teacher's map as the image is, by augmenting a mask that holds the map's own indices."""
        indices = torch.arange(probabilities[0].numel()).view_as(probabilities[0])  # (map height, map width)
        index_mask = resize_mask(indices, (pixels.shape[1], pixels.shape[2]))
        with seeded(seed):
            _, augmented = self.augmenter(pixels, index_mask)
        return probabilities.flatten(1)[:, augmented]  # (classes, height, width)

    def collate(self, examples: Sequence[Example]) -> Batch:
        images, labels, whole_masks, soft_labels = [], [], [], []
        for example in examples:
            pixels, mask = self._read(example)
            if example.training:
                with seeded(example.seed):
                    image, label = self.augmenter(pixels, mask)
                if example.soft_labels is not None:
                    soft_labels.append(self._augment_soft_labels(pixels, example.soft_labels, example.seed))
            else:
                image = self.processor.resize_and_crop(pixels)
                label = self.processor.resize_and_crop_mask(mask)
                whole_masks.append(mask)
            images.append(self.config.resize_to_patches(image))
            labels.append(label)
        batch: Batch = {**self.processor.encode(images), "labels": torch.stack(labels)}  # type: ignore[arg-type]
        if whole_masks:
            batch[REFERENCES] = whole_masks
        if soft_labels:
            batch[TEACHER] = torch.stack(soft_labels)
        return batch


class SegmentationTraining(TaskTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 4,
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "min_crop_area": 0.6,
            "horizontal_flip": 0.5,
            "auto_bf16": False,
        }
        if not self.request.is_pretrained:
            return TaskDefaults(Duration(epochs=40, min_steps=1000), arguments)
        arguments.update(learning_rate=3e-5, layer_decay=0.8, head_learning_rate=2e-3, auto_bf16=True)
        return TaskDefaults(Duration(epochs=5, min_steps=200), arguments)


@dataclass(eq=False)
class Segmentation(Result):
    """`mask` is (height, width), and holds indices into `class_names`."""

    mask: np.ndarray = field(repr=False)
    class_names: list[str] = field(repr=False)

    @property
    def fractions(self) -> dict[str, float]:
        """How much of the image each class covers."""
        areas = np.bincount(self.mask.ravel()).tolist()
        return {self.class_names[index]: area / self.mask.size for index, area in enumerate(areas) if area}

    def _record(self) -> dict[str, Any]:
        return {"shares": self.fractions}

    def plot(self) -> Image.Image:
        return draw_overlay(self.input, self.mask, self.class_names)

    def render(self, key: str) -> Image.Image:
        return mask_image(self.mask, len(self.class_names)) if key == "mask" else self.plot()

    def view(self) -> View:
        colors = class_colors(len(self.class_names))
        legend = [(self.class_names[index], f"#{colors[index].tobytes().hex()}") for index in np.unique(self.mask)]
        return View([("", tint_by_class(self.input, self.mask, len(self.class_names)))], legend=legend)

    def files(self) -> dict[str, Image.Image]:
        return {"mask": self.render("mask")}


class SegmentationInference(TaskInference):
    def __init__(self, config: VisionConfig, processor: VisionImageProcessor) -> None:
        super().__init__(config, _without_crop(processor))

    def metric(self) -> LocalMetric:
        unused = [index for index, value in enumerate(self.config.mask_values or ()) if value == UNUSED]
        return MeanIoU(self.config.class_names, unused)

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        masks = batch[REFERENCES]
        config = self.config
        predicted = self.processor.post_process_semantic_segmentation(
            {"logits": logits}, [mask.shape for mask in masks]
        )
        areas = [
            class_areas(ids, mask, config.num_labels, config.semantic_loss_ignore_index)
            for ids, mask in zip(predicted, masks, strict=True)
        ]
        return torch.stack([claimed for claimed, _ in areas]), torch.stack([true for _, true in areas])

    def choices(self) -> dict[str, list[str]]:
        return {"label": self.config.class_names}

    def export_facts(self) -> dict[str, Any]:
        return super().export_facts() | {"output_kind": "mask", "colors": class_colors(self.config.num_labels).tolist()}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Segmentation]:
        sizes = [image.pixels.shape[-2:] for image in images]
        names = self.config.class_names
        masks = self.processor.post_process_semantic_segmentation(model(**self.inputs(model, images)), sizes)
        return [Segmentation(mask.cpu().numpy().astype(np.min_scalar_type(len(names))), names) for mask in masks]

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"mask": ".mask.png", "overlay": ".overlay.png"}


SEGMENTATION = Task(
    name="segmentation",
    model_classes=(PatchViTForSemanticSegmentation,),
    default_model="facebook/dinov2-small",
    metrics=dict.fromkeys(("mean_iou", "pixel_accuracy", "iou/"), HIGHER),
    data=SegmentationData,
    training=SegmentationTraining,
    inference=SegmentationInference,
    usage=pipeline_usage(
        "image-segmentation", 'for part in pipe(image):\n    print(part["label"], part["mask"].getbbox())'
    ),
    # RandAugment would warp the image alone, and mixing would leave pixels without one true class.
    training_arguments=(
        *(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "random_erasing"),
        *("label_smoothing_factor", "class_weights", "lora_rank"),
    ),
    needs_full_resolution=True,
    takes_teacher=True,
)
