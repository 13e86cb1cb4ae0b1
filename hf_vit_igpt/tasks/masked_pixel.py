"""The `masked-pixel` task: iGPT's BERT objective."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForMaskedImageModeling

from ..data.rows import Example
from ..models.igpt_heads import random_mask
from ..models.losses import IGNORED
from .drawing import SampleRequest
from .pixels import PixelTask

_USAGE = """
from transformers import AutoImageProcessor, AutoModelForMaskedImageModeling

SOURCE
processor = AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=True)
model = AutoModelForMaskedImageModeling.from_pretrained(name, revision=revision, trust_remote_code=True)
pixels = processor("photo.jpg", return_tensors="pt")["input_ids"]
processor.decode(model.fill(pixels, processor.region(keep=0.75)))[0].save("filled.png")
"""


class MaskedPixel(PixelTask):
    name = "masked-pixel"
    auto_class = AutoModelForMaskedImageModeling
    hub_task, usage = "image-to-image", _USAGE
    unsupported = (*PixelTask.unsupported, "num_preview_images")
    remark = (
        "Likelihoods are over this model's palette indices, for hidden pixels given all the others: they do not "
        "compare across palettes, image sizes or objectives."
    )

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        tokens = self.tokens(examples)
        generators = (torch.Generator().manual_seed(example.seed + 1) for example in examples)
        hidden = torch.stack([random_mask(tokens.shape[1:], self.config.mask_ratio, each) for each in generators])
        return {"input_ids": tokens, "bool_masked_pos": hidden, "labels": tokens.where(hidden, IGNORED)}

    def predict(self, model: Any, pictures: Sequence[Tensor], outputs: Sequence[Path]) -> list[dict[str, Any]]:
        """A pseudo-likelihood: every pixel is hidden once, in passes that each hide about `mask_ratio`."""
        tokens = self.inputs(model, pictures)["input_ids"]
        num_passes = math.ceil(1 / self.config.mask_ratio)
        turns = torch.randperm(tokens.shape[1], generator=torch.Generator().manual_seed(0)) % num_passes
        nats = torch.zeros(len(tokens), device=tokens.device)
        for turn in range(num_passes):
            hidden = (turns == turn).to(tokens.device).expand_as(tokens)
            logits = model(tokens, bool_masked_pos=hidden).logits
            nats += self.summarise(logits, {"labels": tokens.where(hidden, IGNORED)})[0]
        return self.likelihood_records(nats / tokens.shape[1])

    def draw(self, model: Any, request: SampleRequest) -> Image.Image:
        if not request.complete:
            raise ValueError("a masked-pixel model fills parts of pictures and draws none from nothing: use --complete")
        if request.label is not None:
            raise ValueError("a masked-pixel model takes no label")
        originals = self.processor(request.complete)["input_ids"]
        region = self.processor.region(request.keep, request.mask)
        chunks = originals.repeat_interleave(request.num_images or 6, dim=0).split(request.batch_size)
        options = request.choice_options()
        return self.completion_sheet(originals, region, torch.cat([model.fill(c, region, **options) for c in chunks]))
