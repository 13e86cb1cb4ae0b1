"""How the trainer feeds a task from the token cache, where the layers that the task would cache are frozen."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from ..data.augmentation import Augmentation
from ..data.rows import ImageRows
from ..models.vit import PatchViTModel
from .feeding import FeedingMixin
from .overrides import override_attributes
from .token_cache import TokenCache, modules_below

_MIN_TIME_LIMIT = 1e-3


class CachedTokensMixin(FeedingMixin):
    @contextmanager
    def _use_token_cache(self) -> Iterator[None]:
        """Only for the duration of training, so that later scores come from the pixels, as `evaluate` gives them."""
        layers = self._cacheable_layers()
        if not layers:
            yield
            return
        assert self.task_data is not None
        started = time.monotonic()
        cache = TokenCache(self.network.base_model, self.processing_class, layers)
        num_workers = self.args.dataloader_num_workers or None
        cache.fill(self.train_dataset, self.task_data.token_views, training=True, num_workers=num_workers)
        if isinstance(self.eval_dataset, ImageRows) and self.args.eval_strategy != "no":
            cache.fill(self.eval_dataset, self.task_data.token_views, num_workers=num_workers)

        time_limit = self.args.time_limit
        if time_limit is not None:
            time_limit = max(time_limit - (time.monotonic() - started), _MIN_TIME_LIMIT)
        # Tokens that are missing from the cache need the model, which no worker has.
        without_workers = {
            "dataloader_num_workers": 0,
            "dataloader_prefetch_factor": None,
            "dataloader_persistent_workers": False,
        }
        with (
            override_attributes(self.task_data, token_cache=cache),
            override_attributes(self.args, time_limit=time_limit, **without_workers),
        ):
            yield

    def _cacheable_layers(self) -> tuple[int, ...]:
        """Empty if the frozen layers' output could differ between two uses of an image, or has only one use."""
        backbone = self.network.base_model
        if self.task_data is None or not isinstance(backbone, PatchViTModel):
            return ()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:  # a process cannot run sharded weights on its own
            return ()
        self.train_dataset = self._as_rows(self.train_dataset)
        if not isinstance(self.train_dataset, ImageRows) or self.train_dataset.is_stream or self._changes_pixels():
            return ()
        layers = self.task_data.token_layers(self.network)
        if not layers:
            return ()
        frozen_modules = modules_below(backbone, max(layers))
        if any(parameter.requires_grad for module in frozen_modules for parameter in module.parameters()):
            return ()
        return layers

    def _changes_pixels(self) -> bool:
        """Whether training shows images in ways that the task's views do not cover."""
        assert self.task_data is not None
        if self.args.progressive_resizing < 1:
            return True
        uncovered = [field for field in fields(Augmentation) if field.name not in self.task_data.cached_augmentations]
        return any(getattr(self.args, field.name) != field.default for field in uncovered)
