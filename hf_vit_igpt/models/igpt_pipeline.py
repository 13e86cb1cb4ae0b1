"""The `image-completion` pipeline."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import Pipeline

from .igpt_config import MASKED

_OPTIONS = ("num_images", "keep", "mask", "seed", "temperature", "top_k", "top_p")


class ImageCompletionPipeline(Pipeline):
    """Gives `num_images` endings for each picture, at the model's size, with the top share `keep` of its rows kept.

    A masked-pixel model can redraw the bright part of a `mask` picture instead.
    """

    _load_image_processor = True
    _load_processor = _load_feature_extractor = _load_tokenizer = _load_video_processor = False

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            raise TypeError(f"image-completion has no option {unknown[0]}; it has {', '.join(_OPTIONS)}")
        return {}, options, {}

    def preprocess(self, image: Any) -> Any:
        return self.image_processor(image, return_tensors="pt")

    def _forward(
        self,
        inputs: Any,
        num_images: int = 1,
        keep: float = 0.5,
        mask: Any = None,
        seed: int | None = None,
        **choice: Any,
    ) -> dict[str, Tensor]:
        region = self.image_processor.region(keep, mask).to(self.device)
        pixels = inputs["input_ids"].repeat_interleave(num_images, dim=0)
        choice["generator"] = None if seed is None else torch.Generator().manual_seed(seed)
        if self.model.config.objective == MASKED:
            drawn = self.model.fill(pixels, region, **choice)
        elif mask is None:
            drawn = self.model.sample(len(pixels), prefix=pixels[:, ~region], **choice)
        else:
            raise ValueError("a next-pixel model can only continue downwards; filling a mask needs a masked-pixel one")
        return {"ids": drawn.unflatten(0, (-1, num_images))}  # (pictures, endings, pixels)

    def postprocess(self, outputs: dict[str, Tensor]) -> list[Image.Image]:
        return self.image_processor.decode(outputs["ids"][0])
