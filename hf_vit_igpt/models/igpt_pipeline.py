"""The `image-completion` pipeline."""

from typing import Any

import torch
from PIL import Image
from transformers import Pipeline

_OPTIONS = ("num_images", "keep", "mask", "seed", "temperature", "top_k", "top_p")


class ImageCompletionPipeline(Pipeline):
    """Gives `num_images` completions of each image, at its processed size. The top fraction `keep` of the rows stays.

    A masked-pixel model can inpaint the bright part of a `mask` image instead.
    """

    _load_image_processor = True
    _load_processor = _load_feature_extractor = _load_tokenizer = _load_video_processor = False

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        unknown = sorted(options.keys() - set(_OPTIONS))
        if unknown:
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
        **sampling: Any,
    ) -> dict[str, Any]:
        size = tuple(inputs["image_sizes"][0].tolist()) if "image_sizes" in inputs else None
        if size is not None:
            sampling["image_size"] = size
        region = self.image_processor.region(keep, mask, size).to(self.device)
        pixels = inputs["input_ids"].repeat_interleave(num_images, dim=0)
        sampling["generator"] = None if seed is None else torch.Generator().manual_seed(seed)
        completed = self.model._complete(pixels, region, **sampling)
        return {"ids": completed.unflatten(0, (-1, num_images)), "size": size}  # (images, completions, pixels)

    def postprocess(self, outputs: dict[str, Any]) -> list[Image.Image]:
        return self.image_processor.decode(outputs["ids"][0], outputs["size"])
