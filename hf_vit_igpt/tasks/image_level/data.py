"""A model's inputs: whole images or, where its lower blocks are frozen, their cached tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...data.rows import Example
from ...models.base_config import height_and_width
from ...models.base_processor import VisionImageProcessor
from ...models.vit_classification import PatchViTForImageClassification
from ..base.data import Batch, TaskData
from ..base.inference import Model
from ..base.tokens import View


@dataclass(frozen=True)
class PlainView:
    """The image as the processor shows it at inference."""

    def render(self, processor: VisionImageProcessor, pixels: Tensor) -> Tensor:
        return processor.encode([processor.resize_and_crop(pixels)])["pixel_values"][0]


class ImageLevelData(TaskData):
    def can_cache_tokens(self, model: Model) -> bool:
        """Patch dropout comes before the frozen blocks, and cached tokens must lie on the config's grid."""
        if not isinstance(model, PatchViTForImageClassification) or model.config.patch_dropout:
            return False
        return self.processor.output_size == height_and_width(model.config.image_size)

    def token_layers(self, model: Model) -> tuple[int, ...]:
        if not self.can_cache_tokens(model):
            return ()
        num_frozen = 0
        for block in model.base_model.blocks:
            if any(parameter.requires_grad for parameter in block.parameters()):
                break
            num_frozen += 1
        return (num_frozen,) if num_frozen else ()

    def token_views(self, example: Example) -> Sequence[View]:
        return [PlainView()]

    def collate_inputs(self, examples: Sequence[Example]) -> Batch:
        if self.token_cache is None:
            return super().collate_inputs(examples)
        tokens = self.token_cache.get_many([(example.image, PlainView()) for example in examples])
        (layer,) = self.token_cache.layers
        return {"cached_tokens": torch.cat(tokens), "cached_layer": layer}  # (batch, tokens, width)
