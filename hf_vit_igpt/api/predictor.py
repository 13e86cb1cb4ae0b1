"""`Predictor`: a model that is loaded once and called on images."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..data.decoding import Decoded, decode_in_batches
from ..data.files import expand_lazily, is_lazy
from ..global_state import restore_global_state
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.evaluation import evaluation_mode
from ..models.images import as_list
from ..ranges import checks_arguments
from ..tasks.base.features import EmbeddedBatch, embed_in_batches
from ..tasks.base.inference import TaskInference
from ..tasks.base.options import COMMON_SAMPLE_OPTIONS, Option
from ..tasks.base.results import Failure, Result, Results
from ..tasks.loading import Device, ModelSource, load_model
from ..tasks.similarity.search import GALLERY, SEARCH_OPTIONS, SimilaritySearch, check_search_options


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What a model can do, for a program that builds an interface to it.

    An option's `choices` are this model's, and its `default` is the predictor's own where one was given.
    """

    task: str | None  # None for a backbone
    main_metric: str | None
    class_names: list[str]
    predict_options: tuple[Option, ...]
    sample_options: tuple[Option, ...]  # empty for a model that generates no images
    page_tabs: tuple[str, ...]
    explains_results: bool  # whether `explain` shows why the model gave a result
    searches_gallery: bool = False  # whether its results are the most similar images of a gallery


class Predictor:
    """A trained model of any task, or a backbone, ready for images.

    An image is a path, a file's bytes, a PIL image, an array or a tensor.

    Args:
        model: A folder, a Hub id, `owner/name@revision`, a `Run`, or a model in memory.
        processor: The image processor of a model in memory.
        device: Such as `"cpu"`, `"cuda:1"` or `"mps"`. The default is the accelerator, if there is one.
        optimize: A mode of `optimize`. `"fast"` also decodes large JPEG files at a reduced size.
        calibration_data: Images for static int8, as for `optimize`.
        batch_size: Images per pass.
        **options: Defaults for each call: `top_k`, a `threshold`, or an IPT's `restoration`. With a `gallery`, any
            model gives its most similar images: it is a folder, a list of images, or a file that `embed` wrote.
    """

    @checks_arguments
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
        self._inference = self._loaded.make_inference()
        self._is_fast = optimize == "fast"
        self.model = self._loaded.model
        self.processor = self._loaded.processor
        self.task = None if self._loaded.task is None else self._loaded.task.name
        self.batch_size = self._inference.batch_size(batch_size)
        self._search = SimilaritySearch(self._inference, self.batch_size)
        self.options = {name: value for name, value in options.items() if value is not None}
        if self.task is None:  # a backbone's gallery may come with a call
            check_search_options(self.options)
        else:
            self._complete_options({})

    def __repr__(self) -> str:
        return f"Predictor({type(self.model).__name__}, task={self.task!r}, device={str(self.model.device)!r})"

    def __call__(self, images: Any, **options: Any) -> Any:
        """One image gives one result; a list, a batch or a folder gives a list. An unreadable image is an error."""
        is_single = _is_single_image(images)
        results = Results()
        for result in self._predict(expand_lazily(images), options, keeps_pixels=is_single):
            if isinstance(result, Failure):
                raise result.error
            results.append(result)
        return results[0] if is_single else results

    def stream(self, images: Any, **options: Any) -> Iterator[Result]:
        """Results one by one, in flat memory. An unreadable image gives one with an `error`, and the rest go on.

        A generator is read one batch at a time, so it may be endless.
        """
        return self._predict(expand_lazily(images), options, keeps_pixels=True)

    def embed(self, images: Any, *, layer: int = -1) -> np.ndarray:
        """Pooled features, (images, dimensions). Layer 0 is the embedded input, and -1 the last."""
        vectors = []
        for batch in self._embed_in_batches(images, layer):
            for image in batch.images:
                if image.error is not None:
                    raise image.error
            assert batch.vectors is not None
            vectors.append(batch.vectors.cpu())
        if not vectors:
            raise InputError("no images were given")
        return torch.cat(vectors).numpy()

    def describe(self) -> ModelInfo:
        """The model's task, classes and options."""
        task = self._loaded.task
        if task is None or self._searches({}):
            return self._describe_search()
        choices = self._inference.choices()

        def applies(option: Option) -> bool:
            return option.needs_choices_for is None or option.needs_choices_for in choices

        def with_choices(option: Option) -> Option:
            return replace(option, choices=tuple(choices.get(option.name, option.choices)))

        defaults = self._inference.option_defaults() | self.options
        predict_options = [
            replace(with_choices(option), default=defaults.get(option.name, option.default))
            for option in task.predict_options
            if applies(option)
        ]
        sample_options = (*task.sample_options, *COMMON_SAMPLE_OPTIONS) if task.sample_options else ()
        return ModelInfo(
            task=task.name,
            main_metric=task.main_metric_for(self.model.config),
            class_names=choices.get("label", []),
            predict_options=tuple(predict_options),
            sample_options=tuple(with_choices(option) for option in sample_options if applies(option)),
            page_tabs=task.page_tabs,
            explains_results=self._inference.explains(self.model),
        )

    def output_suffixes(self) -> dict[str, str]:
        """The images that `hf-vit-igpt predict` writes: the key for a result's `render`, and each name's ending."""
        return self._postprocessor({}).suffixes(**self._complete_options({}))

    def _describe_search(self) -> ModelInfo:
        task = self._loaded.task
        main_metric = None  # a classifier's accuracy, say, tells nothing of its search
        if task is not None and GALLERY in task.predict_options:
            main_metric = task.main_metric
        options = [replace(option, default=self.options.get(option.name, option.default)) for option in SEARCH_OPTIONS]
        return ModelInfo(
            task=self.task,
            main_metric=main_metric,
            class_names=[],
            predict_options=tuple(options),
            sample_options=(),
            page_tabs=("predict",),
            explains_results=False,
            searches_gallery=True,
        )

    def _searches(self, call_options: dict[str, Any]) -> bool:
        """Whether a gallery is given, or the model's task does nothing but search one."""
        task = self._loaded.task
        has_gallery = GALLERY.name in self.options or call_options.get(GALLERY.name) is not None
        return has_gallery or (task is not None and GALLERY in task.predict_options)

    def _postprocessor(self, call_options: dict[str, Any]) -> TaskInference:
        return self._search if self._searches(call_options) else self._inference

    def _complete_options(self, call_options: dict[str, Any]) -> dict[str, Any]:
        """The options of one call, over the predictor's own, over the model's and the task's defaults."""
        given = self.options | {name: value for name, value in call_options.items() if value is not None}
        if self._searches(call_options):
            check_search_options(given)
            return {option.name: option.default for option in SEARCH_OPTIONS} | given
        task = self._loaded.trained_task()
        task.check_values(given, task.predict_options)
        defaults = {option.name: option.default for option in task.predict_options}
        return defaults | self._inference.option_defaults() | given

    def _embed_in_batches(self, images: Any, layer: int) -> Iterator[EmbeddedBatch]:
        embed = partial(self._inference.embed, self.model, layer=layer)
        return embed_in_batches(self.model, self.processor, expand_lazily(images), embed, self.batch_size)

    def _predict(self, images: Iterable[Any], call_options: dict[str, Any], keeps_pixels: bool) -> Iterator[Result]:
        """The options are checked at once, and the images are read as the results are asked for."""
        postprocessor = self._postprocessor(call_options)
        with evaluation_mode(self.model):
            options = postprocessor.prepare(self.model, **self._complete_options(call_options))
        run = partial(self._run_model, postprocessor, options)
        may_reduce = False
        if self._is_fast and postprocessor is not self._search:  # a gallery is decoded at its full size
            may_reduce = not self._loaded.trained_task().needs_full_resolution
        min_side = self.processor.min_side if may_reduce else None
        batches = decode_in_batches(self.processor, images, self.batch_size, min_side)
        return (result for batch in batches for result in self._predict_batch(batch, run, keeps_pixels))

    def _predict_batch(
        self, batch: list[Decoded], run: Callable[[list[Decoded]], list[Result]], keeps_pixels: bool
    ) -> Iterator[Result]:
        readable = [image for image in batch if image.error is None]
        predictions = iter(run(readable) if readable else ())
        for image in batch:
            result = next(predictions) if image.error is None else Failure(image.error)
            result.path = image.path
            if keeps_pixels or image.path is None:
                result._pixels = self.processor.without_alpha(image.pixels)
            yield result

    def _run_model(self, postprocessor: TaskInference, options: dict[str, Any], images: list[Decoded]) -> list[Result]:
        try:
            with evaluation_mode(self.model):
                return list(postprocessor.predict(self.model, images, **options))
        except InputError as error:
            if self.processor.output_size:
                raise
            # Images that keep their shape go one by one, so this one has a size that the model refuses.
            return [Failure(InputError(f"{images[0].path or 'an image'}: {error}"))]


def _is_single_image(images: Any) -> bool:
    if isinstance(images, str | os.PathLike):
        return not os.path.isdir(os.path.expanduser(images))
    if is_lazy(images):
        return False
    listed = as_list(images)
    return len(listed) == 1 and listed[0] is images
