"""The `masked-pixel` task: iGPT's BERT objective."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import Example
from ..hub.model_card import auto_class_usage
from ..models.errors import InputError
from ..models.igpt_heads import IGPTForMaskedImageModeling, random_mask
from ..models.losses import IGNORED
from .base.data import Batch, TaskData
from .base.inference import Model, SampleRequest
from .base.results import Samples
from .base.task import Task
from .next_pixel import PIXEL_METRICS, PIXEL_SAMPLE_OPTIONS, PIXEL_TRAINING_ARGUMENTS
from .next_pixel.inference import NextPixelInference
from .next_pixel.training import PixelTraining


class MaskedPixelData(TaskData):
    def collate(self, examples: Sequence[Example]) -> Batch:
        tokens = self.collate_inputs(examples)["input_ids"]
        generators = [torch.Generator().manual_seed(example.seed + 1) for example in examples]
        masks = [random_mask(tokens.shape[1:], self.config.mask_ratio, generator) for generator in generators]
        hidden = torch.stack(masks)  # (batch, pixels)
        return {"input_ids": tokens, "bool_masked_pos": hidden, "labels": tokens.where(hidden, IGNORED)}


class MaskedPixelInference(NextPixelInference):
    def surprise(self, model: Model, inputs: Batch) -> Tensor:
        """A pseudo-likelihood: every pixel is hidden once, in passes that each hide about `mask_ratio`."""
        tokens = inputs["input_ids"]
        num_passes = math.ceil(1 / self.config.mask_ratio)
        order = torch.randperm(tokens.shape[1], generator=torch.Generator().manual_seed(0))
        pass_of_pixel = order % num_passes
        nats = torch.zeros(tokens.shape, device=tokens.device)
        for index in range(num_passes):
            hidden = (pass_of_pixel == index).to(tokens.device).expand_as(tokens)
            logits = model(tokens, bool_masked_pos=hidden).logits
            nats += F.cross_entropy(logits.float().mT, tokens.where(hidden, IGNORED), reduction="none")
        return nats

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        if not request.complete:
            raise InputError("a masked-pixel model inpaints images and generates none from nothing: use --complete")
        return super().generate(model, request)


MASKED_PIXEL = Task(
    name="masked-pixel",
    model_classes=(IGPTForMaskedImageModeling,),
    default_model="igpt-wave-nano",
    metrics=PIXEL_METRICS,
    data=MaskedPixelData,
    training=PixelTraining,
    inference=MaskedPixelInference,
    usage=auto_class_usage(
        "image-to-image",
        "AutoModelForMaskedImageModeling",
        'pixels = processor("photo.jpg", return_tensors="pt")["input_ids"]\n'
        'processor.decode(model.fill(pixels, processor.region(keep=0.75)))[0].save("filled.png")',
    ),
    training_arguments=PIXEL_TRAINING_ARGUMENTS,
    sample_options=PIXEL_SAMPLE_OPTIONS,
    page_tabs=("inpaint", "complete", "predict"),
    remark=(
        "Likelihoods are over this model's palette indices, for hidden pixels given all the others: they do not "
        "compare across palettes, image sizes or objectives."
    ),
)
