"""What the exporters share: inputs to try a model on, and the comparison that an export must pass."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError

TOLERANCE = 1e-4
LOSSY_TOLERANCE = 0.5  # of the outputs' size: it catches a wrong network, and says nothing of accuracy


def trial_inputs(
    model: VisionPreTrainedModel, processor: VisionImageProcessor, batch_size: int, size: tuple[int, int] | None = None
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(batch_size)
    size = size or processor.output_size or height_and_width(model.config.image_size)
    frames = torch.randint(256, (batch_size, processor.num_channels, *size), dtype=torch.uint8, generator=generator)
    return processor.encode(list(frames))


def calibration_inputs(example: dict[str, Tensor], image: Tensor, is_any_size: bool, **ids: int) -> list[Tensor]:
    """A call like `example` on one image, with no padding. An id that is not given is 0."""
    if not is_any_size:
        image = F.interpolate(image, example["pixel_values"].shape[-2:], mode="bilinear", antialias=True)
    known = {"pixel_values": image, "pixel_mask": torch.ones_like(image[:, 0])}
    return [
        known.get(name, torch.full_like(value, ids.get(name, 0))).to(value.dtype) for name, value in example.items()
    ]


def checked_difference(exported: Tensor, original: Tensor) -> float:
    """Rounding grows with the values, so outputs beyond 1 get a tolerance in proportion."""
    difference = float((exported - original).abs().max())
    if not difference <= TOLERANCE * max(1.0, float(original.abs().max())):
        raise InputError(f"the exported model's outputs differ by {difference:.2g}, so nothing was written")
    return difference
