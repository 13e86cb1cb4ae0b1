"""What the exporters share: inputs to try a model on, and the comparison that an export must pass."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError

TOLERANCE = 1e-4
LOSSY_TOLERANCE = 0.5  # relative to the outputs' norm: it catches a wrong network, and says nothing of accuracy


def trial_inputs(
    model: VisionPreTrainedModel, processor: VisionImageProcessor, batch_size: int, size: tuple[int, int] | None = None
) -> dict[str, Tensor]:
    """The processor's output for a batch of random images."""
    generator = torch.Generator().manual_seed(batch_size)
    size = size or processor.output_size or height_and_width(model.config.image_size)
    images = torch.randint(256, (batch_size, processor.num_channels, *size), dtype=torch.uint8, generator=generator)
    return processor.encode(list(images))


def calibration_inputs(example: dict[str, Tensor], image: Tensor, is_any_size: bool, **ids: int) -> list[Tensor]:
    """Inputs like `example` for one image, with no padding. A camera or view id that is not in `ids` is 0."""
    if not is_any_size:
        image = F.interpolate(image, example["pixel_values"].shape[-2:], mode="bilinear", antialias=True)
    inputs = []
    for name, example_value in example.items():
        if name == "pixel_values":
            value = image
        elif name == "pixel_mask":
            value = torch.ones_like(image[:, 0])
        else:
            value = torch.full_like(example_value, ids.get(name, 0))
        inputs.append(value.to(example_value.dtype))
    return inputs


def checked_difference(exported: Tensor, original: Tensor) -> float:
    """Return the largest difference, and refuse one that is over the tolerance or not a number.

    Rounding errors grow with the values, so outputs beyond 1 get a tolerance in proportion.
    """
    difference = float((exported - original).abs().max())
    if not difference <= TOLERANCE * max(1.0, float(original.abs().max())):
        raise InputError(f"the exported model's outputs differ by {difference:.2g}, so nothing was written")
    return difference
