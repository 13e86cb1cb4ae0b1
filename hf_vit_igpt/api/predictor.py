"""`Predictor`: a model that is loaded once and called on images."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..data.decoding import Decoded, decode_in_batches
from ..data.files import expand_images
from ..global_state import restore_global_state
from ..models.backbone import BackboneMixin
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt_sampling import evaluation_mode
from ..models.images import as_list
from ..tasks.results import Failure, Result, Results
from ..tasks.task import TaskInference
from .loading import Device, ModelSource, load_model


def _is_one(images: Any) -> bool:
    if isinstance(images, str | os.PathLike):
        return not os.path.isdir(os.path.expanduser(images))
    return not isinstance(images, Iterator) and any(image is images for image in as_list(images)[:1])


class Predictor:
    """A trained model of any task, ready for images.

    An image is a path, a file's bytes, a PIL image, an array or a tensor.

    Args:
        model: A folder, a Hub id, `owner/name@revision`, a `Run`, or a model in memory.
        processor: The image processor of a model in memory.
        device: Such as `"cpu"`, `"cuda:1"` or `"mps"`. The default is the accelerator, if there is one.
        optimize: A mode of `optimize`. `"fast"` also decodes large JPEG files at a reduced size.
        calibration_data: Images for static int8, as for `optimize`.
        batch_size: Images per pass.
        **options: Defaults for each call: `top_k`, a detector's `threshold`, an IPT's `restoration`, or a
            re-identification model's `gallery`.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        processor: VisionImageProcessor | None = None,
        device: Device = None,
        optimize: str | None = None,
        calibration_data: Any = None,
        batch_size: int = 16,
        **options: Any,
    ) -> None:
        with restore_global_state():
            self._loaded = load_model(model, processor, device, optimize, calibration_data)
        self.model, self.processor, task = self._loaded
        self.task = task and task.name
        self._inference = (task.inference if task else TaskInference)(self.model.config, self.processor)
        self._batch_size, self._is_fast, self._options = (
            self._inference.batch_size(batch_size),
            optimize == "fast",
            options,
        )
        if options:
            self._check(options)

    def __repr__(self) -> str:
        return f"Predictor({type(self.model).__name__}, task={self.task!r}, device={str(self.model.device)!r})"

    def __call__(self, images: Any, **options: Any) -> Any:
        """One image gives one result; a list, a batch or a folder gives a list. An unreadable image is an error."""
        results = Results()
        for result in self._results(expand_images(images), options, keeps_files=_is_one(images)):
            if isinstance(result, Failure):
                raise result.error
            results.append(result)
        return results[0] if _is_one(images) else results

    def stream(self, images: Any, **options: Any) -> Iterator[Result]:
        """Results one by one, in flat memory. An unreadable image gives one with an `error`, and the rest go on."""
        return self._results(expand_images(images), options, keeps_files=True)

    def embed(self, images: Any, *, layer: int = -1) -> np.ndarray:
        """Pooled features, (images, dimensions). Layer 0 is the embedded input, and -1 the last."""
        vectors = []
        for batch in decode_in_batches(self.processor, expand_images(images), self._batch_size):
            for image in batch:
                if image.error is not None:
                    raise image.error
            vectors.append(self._features(batch, layer))
        if not vectors:
            raise InputError("no images were given")
        return np.concatenate(vectors)

    def _check(self, options: dict[str, Any]) -> None:
        task = self._loaded.trained_task()
        task.check_options(options, task.predict_options)
        if options.get("top_k", 1) < 1:
            raise InputError(f"top_k={options['top_k']} must be at least 1")

    def _results(self, images: list[Any], options: dict[str, Any], keeps_files: bool) -> Iterator[Result]:
        self._check(options := self._options | {name: value for name, value in options.items() if value is not None})
        with evaluation_mode(self.model):
            options = self._inference.prepare(self.model, **options)
        is_reduced = self._is_fast and not self._loaded.trained_task().predicts_places
        batches = decode_in_batches(
            self.processor, images, self._batch_size, self.processor.min_side if is_reduced else None
        )
        return (result for batch in batches for result in self._predict(batch, options, keeps_files))

    def _predict(self, batch: list[Decoded], options: dict[str, Any], keeps_files: bool) -> Iterator[Result]:
        good = [image for image in batch if image.error is None]
        try:
            with evaluation_mode(self.model):
                found = iter(self._inference.predict(self.model, good, **options) if good else ())
        except InputError as error:  # a size that the model refuses
            if self.processor.output_size:
                raise
            found = iter([Failure(InputError(f"{good[0].path or 'an image'}: {error}"))])
        for image in batch:
            result = next(found) if image.error is None else Failure(image.error)
            result.path, result._pixels = image.path, image.pixels if keeps_files or image.path is None else None
            yield result

    def _features(self, images: Sequence[Decoded], layer: int) -> np.ndarray:
        backbone, inputs = self.model.base_model, self._inference.inputs(self.model, images)
        with evaluation_mode(self.model):
            if layer == -1:
                pooled = backbone(**inputs, pooled_only=True).pooler_output
            elif isinstance(backbone, BackboneMixin):
                (pooled,) = self.model.base_model.features(*inputs.values(), [layer], form="pooled")
            else:
                raise InputError(
                    f"layer does not apply to {type(self.model).__name__}, which gives its last layer alone"
                )
        return pooled.float().cpu().numpy()
