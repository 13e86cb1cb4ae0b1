"""The size and the crop with which a pretrained ViT classifier sees its images."""

from itertools import islice

import numpy as np
from datasets import Dataset

from ...data.objects import upright_size
from ...data.rows import download_if_remote
from ...data.summary import shuffled_images
from ...models.base_processor import VisionImageProcessor
from ...models.vit_classification import PatchViTForImageClassification
from ...models.vit_processor import PatchViTImageProcessor
from ..base.inference import Model

REDUCED_SCALE = 0.75  # of the side, which is about half the work
_MIN_SIDE_TO_REDUCE = 192  # pixels
_MAX_CROPPED_ASPECT_RATIO = 1.25  # past this, a centre crop loses too much of the image
_NUM_IMAGES_MEASURED = 100


def as_resizable(model: Model, processor: VisionImageProcessor) -> PatchViTImageProcessor | None:
    """The processor, if the model is a ViT whose images are large enough to be reduced. Otherwise None."""
    if not isinstance(model, PatchViTForImageClassification) or not isinstance(processor, PatchViTImageProcessor):
        return None
    if processor.output_size is None or min(processor.output_size) < _MIN_SIDE_TO_REDUCE:
        return None
    return processor


def squash_if_oblong(processor: PatchViTImageProcessor, images: Dataset) -> PatchViTImageProcessor:
    """Resize oblong images whole, with no centre crop, since what tells the classes apart may lie at an end."""
    if not processor.do_center_crop:
        return processor
    aspect_ratios = []
    for image in islice(shuffled_images(images), _NUM_IMAGES_MEASURED):
        image = download_if_remote(image)
        size = upright_size(image) if isinstance(image, dict) else None
        if size is not None:
            aspect_ratios.append(max(size) / min(size))
    if aspect_ratios and np.median(aspect_ratios) > _MAX_CROPPED_ASPECT_RATIO:
        return processor.replace(size=processor.crop_size, do_resize=True)
    return processor


def scale_processor(processor: PatchViTImageProcessor, scale: float, patch_size: int) -> PatchViTImageProcessor:
    """A processor that shows the same part of an image in fewer pixels, and in whole patches."""
    assert processor.output_size is not None
    old_height, old_width = processor.output_size
    height = max(1, round(old_height * scale / patch_size)) * patch_size
    width = max(1, round(old_width * scale / patch_size)) * patch_size
    if not processor.do_center_crop:
        return processor.replace(size=(height, width))
    size_before_crop = {name: round(side * height / old_height) for name, side in processor.size.items()}
    return processor.replace(size=size_before_crop, crop_size=(height, width))
