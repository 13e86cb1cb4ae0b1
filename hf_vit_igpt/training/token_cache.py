"""The token cache: a backbone's frozen layers run once on each image, however many epochs, folds and runs follow."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from ..data.image_keys import image_key
from ..data.rows import Example, ImageRows, TrainingRow
from ..data.workers import read_batches
from ..distributed import local_rank, local_world_size
from ..models.base_processor import VisionImageProcessor
from ..models.evaluation import evaluation_mode
from ..models.vit import PatchViTModel
from ..models.vit_config import ViTLayersConfig
from ..tasks.base.features import fast_autocast
from ..tasks.base.tokens import View
from .token_files import CAP_VARIABLE, TokenFiles

logger = logging.getLogger(__name__)

_FORMAT = 1  # raise it whenever the same image, view and weights come to give other tokens
_IMAGES_PER_BATCH = 8
_MAX_TOKENS_PER_PASS = 2304  # larger batches fall out of a CPU's cache, and are slower for each image
_MAX_TOKENS_PER_ACCELERATOR_PASS = 16384


def modules_below(backbone: PatchViTModel, layer: int) -> list[nn.Module]:
    """All that `layer` is computed by."""
    return [backbone.embeddings, *backbone.blocks[:layer]]


class TokenCache:
    """A `TokenSource`. The layers up to the deepest of `layers` must not change while it is in use."""

    def __init__(self, backbone: PatchViTModel, processor: VisionImageProcessor, layers: Sequence[int]) -> None:
        self.backbone = backbone
        self.layers = tuple(layers)
        self._files = TokenFiles(_fingerprint(backbone, processor, self.layers))
        self._renderer = _Renderer(processor, self._files)

    def fill(
        self,
        rows: ImageRows,
        views_of: Callable[[Example], Sequence[View]],
        *,
        training: bool = False,
        num_workers: int | None = None,
    ) -> None:
        # The processes of one host share its disk, so each takes a part of the images.
        indices: Sequence[Any] = range(local_rank(), len(rows), local_world_size())
        if training:
            indices = [TrainingRow(seed=0, epoch=0, row=index, weight=1) for index in indices]
        batches = read_batches(
            Subset(rows, indices),
            _IMAGES_PER_BATCH,
            _MissingViews(self._renderer, views_of),
            "Caching tokens",
            self.backbone.device,
            num_workers,
        )
        for rendered in batches:
            self._compute(rendered)
            if self._files.is_full:
                logger.warning(
                    f"The token cache in {self._files.root} is full, so the frozen layers run again at each use of "
                    f"the remaining images. Free some of that disk, or raise {CAP_VARIABLE}."
                )
                return

    def get(self, image: Any, view: View) -> Tensor:
        return self.get_many([(image, view)])[0]

    def get_many(self, pairs: Sequence[tuple[Any, View]]) -> list[Tensor]:
        names = [self._renderer.name(image, view) for image, view in pairs]
        tokens: dict[str, Tensor] = {}
        rendered: dict[str, Tensor] = {}
        for name, (image, view) in dict(zip(names, pairs, strict=True)).items():
            cached = self._files.load(name)
            if cached is None:
                rendered |= self._renderer.render(image, [view])
            else:
                tokens[name] = cached
        tokens |= self._compute(rendered)
        return [tokens[name] for name in names]

    def _compute(self, rendered: dict[str, Tensor]) -> dict[str, Tensor]:
        """From each view's `pixel_values` to its tokens, which are also saved."""
        tokens = {}
        for names in self._group_into_passes(rendered):
            pixel_values = torch.stack([rendered[name] for name in names]).to(self.backbone.device)
            with evaluation_mode(self.backbone), fast_autocast(self.backbone):
                layers = self.backbone.features(pixel_values, self.layers, norm=False)
            batch = torch.stack(layers, dim=1).to("cpu", torch.bfloat16)  # (batch, layers, tokens, width)
            for name, view_tokens in zip(names, batch, strict=True):
                tokens[name] = view_tokens
                self._files.save(name, view_tokens)
        return tokens

    def _group_into_passes(self, rendered: dict[str, Tensor]) -> list[list[str]]:
        names_by_size = defaultdict(list)
        for name, pixel_values in rendered.items():
            names_by_size[pixel_values.shape[-2:]].append(name)
        max_tokens = _MAX_TOKENS_PER_PASS if self.backbone.device.type == "cpu" else _MAX_TOKENS_PER_ACCELERATOR_PASS
        passes = []
        for (height, width), names in names_by_size.items():
            num_rows, num_columns = self.backbone.config.patch_grid(height, width)
            batch_size = max(1, max_tokens // (num_rows * num_columns))
            passes += [names[start : start + batch_size] for start in range(0, len(names), batch_size)]
        return passes


class _Renderer:
    """Names and renders the views of images. It holds no weights, so DataLoader workers can take a copy."""

    def __init__(self, processor: VisionImageProcessor, files: TokenFiles) -> None:
        self.processor = processor
        self.files = files
        self._key_by_path: dict[str, int] = {}

    def name(self, image: Any, view: View) -> str:
        description = f"{self._image_key(image)} {type(view).__module__} {view!r}"
        return hashlib.sha256(description.encode()).hexdigest()[:32]

    def render(self, image: Any, views: Sequence[View]) -> dict[str, Tensor]:
        pixels = self.processor.read(image)
        return {self.name(image, view): view.render(self.processor, pixels) for view in views}

    def _image_key(self, image: Any) -> int:
        """A file is hashed once, and not in every epoch."""
        is_file = isinstance(image, dict) and image.get("bytes") is None
        if not is_file:
            return image_key(image)
        if image["path"] not in self._key_by_path:
            self._key_by_path[image["path"]] = image_key(image)
        return self._key_by_path[image["path"]]


@dataclass
class _MissingViews:
    """A collator that renders the views whose tokens are not cached. It decodes no image that has them all."""

    renderer: _Renderer
    views_of: Callable[[Example], Sequence[View]]

    def __call__(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        rendered: dict[str, Tensor] = {}
        for example in examples:
            missing = [view for view in self.views_of(example) if not self._is_cached(example.image, view)]
            if missing:
                rendered |= self.renderer.render(example.image, missing)
        return rendered

    def _is_cached(self, image: Any, view: View) -> bool:
        return self.renderer.files.touch(self.renderer.name(image, view))


def _fingerprint(backbone: PatchViTModel, processor: VisionImageProcessor, layers: tuple[int, ...]) -> str:
    """A hash of all that the tokens depend on, apart from the image and its view."""
    architecture = [getattr(backbone.config, name) for name in ViTLayersConfig.__annotations__]
    with fast_autocast(backbone):
        is_bf16 = torch.is_autocast_enabled(backbone.device.type)
    settings = (_FORMAT, layers, architecture, is_bf16, processor.to_json_string())
    digest = hashlib.sha256(repr(settings).encode())
    for module in modules_below(backbone, max(layers)):
        for tensor in module.state_dict().values():
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
