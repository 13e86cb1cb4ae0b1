"""`TaskInference`: how a task turns a model's outputs into scores and results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from ...data.decoding import Decoded
from ...data.rows import ImageRows
from ...metrics.base import LocalMetric
from ...models.backbone import BackboneMixin
from ...models.base_config import VisionConfig
from ...models.base_model import VisionPreTrainedModel
from ...models.base_processor import VisionImageProcessor
from ...models.errors import InputError, UnusedOptionError
from ...models.igpt_sampling import Progress
from ...models.images import to_pil
from ...models.vit import PatchViTModel
from ...plots.page import Report
from .data import REFERENCES, Batch
from .explanation import Explanation, pooled_attention
from .results import Result, Samples

Model = VisionPreTrainedModel

_MAX_EXPLAINED_SIDE = 1024


@dataclass
class SampleRequest:
    num_images: int | None = None  # for each image to complete, or in all
    seed: int = 0
    batch_size: int = 64
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    label: str | None = None
    guidance_scale: float = 1.0
    animation: Any = None  # the file, if one is wanted
    complete: Sequence[Any] = ()
    keep: float = 0.5
    mask: Any = None
    image_size: int | Sequence[int] | None = None
    interpolate: int | None = None  # images in a row
    progress: Progress = field(default_factory=lambda: iter)

    def __post_init__(self) -> None:
        if self.temperature == 0:
            for name in ("top_k", "top_p"):
                if getattr(self, name) is not None:
                    raise UnusedOptionError(name, "would do nothing with temperature=0, which takes the likeliest")


class TaskInference:
    """The postprocessor of a task. It writes no file. This base class also serves a backbone, which has no task."""

    def __init__(self, config: VisionConfig, processor: VisionImageProcessor) -> None:
        self.config = config
        self.processor = processor

    def batch_size(self, wanted: int) -> int:
        """Images that keep their shape go one by one, since padding would make a result depend on its batch."""
        return wanted if self.processor.output_size else 1

    def inputs(self, model: Model, images: Iterable[Decoded]) -> dict[str, Tensor]:
        resized = [self.config.resize_to_patches(self.processor.resize_and_crop(image.pixels)) for image in images]
        return {name: value.to(model.device) for name, value in self.processor.encode(resized).items()}

    def embed(self, model: Model, images: Sequence[Decoded], layer: int = -1) -> Tensor:
        """The backbone's pooled features, (images, dimensions). Layer 0 is the embedded input, and -1 the last."""
        backbone = model.base_model
        inputs = self.inputs(model, images)
        if layer == -1:
            return backbone(**inputs, pooled_only=True).pooler_output.float()
        if not isinstance(backbone, BackboneMixin):
            raise InputError(f"layer does not apply to {type(model).__name__}, which gives its last layer alone")
        (pooled,) = model.base_model.features(**inputs, layers=[layer], form="pooled")
        return pooled.float()

    def embed_for_search(self, model: Model, images: Sequence[Decoded]) -> Tensor:
        """The vectors by which a query is matched with the images of a gallery."""
        return self.embed(model, images)

    # Scoring

    def metric(self) -> LocalMetric:
        raise NotImplementedError

    def postprocess(self, model: Model, outputs: Any) -> Any:
        """Add what the model holds beside its main outputs, such as thresholds. `summarise` gets the result."""
        return outputs

    def summarise(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The metric's predictions and references, one small row per image. Several main outputs come as a tuple."""
        raise NotImplementedError

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run the model on a batch, and summarise its outputs."""
        inputs = {name: value for name, value in batch.items() if name not in (REFERENCES, "labels")}
        main_outputs = itemgetter(*model.main_outputs)(model(**inputs))
        return self.summarise(self.postprocess(model, main_outputs), batch)

    @staticmethod
    def confidence_intervals(scores: Mapping[str, Any], groups: np.ndarray) -> dict[str, list[float]]:
        """95% intervals, each under the name `<metric>_interval`. `groups` has the group of each scored image."""
        return {}

    @staticmethod
    def score_warning(split: str, scores: Mapping[str, Any]) -> str | None:
        """A sentence for the user, if these scores should not be trusted."""
        return None

    def keep_for_report(self, predictions: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        """What `report` gets of a batch's summary. It stays in memory for the whole split."""
        return predictions, references

    def report(self, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        """Tables and plots that explain a score. The task lists their names in `report_files`."""
        raise NotImplementedError

    def report_with_model(self, model: Model, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        """Override this in place of `report` to run the model again, such as to draw its worst predictions."""
        return self.report(rows, predictions, references)

    # Prediction

    def choices(self) -> dict[str, list[str]]:
        """The values that this model has for an option, by the option's name. Those of `label` are its classes."""
        return {}

    def option_defaults(self) -> dict[str, Any]:
        """The defaults of the options of `predict` that differ from model to model."""
        return {}

    def prepare(self, model: Model, **options: Any) -> dict[str, Any]:
        """Make the options ready for `predict`. Each declared option is there, with its default if none was given."""
        return options

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> Sequence[Result]:
        raise NotImplementedError

    def suffixes(self, **options: Any) -> dict[str, str]:
        """What the command saves for each image: the key for `Result.render`, and how the file's name ends."""
        return {}

    def explains(self, model: Model) -> bool:
        """Whether `explain` shows why the model gave a result, and not just where it looks."""
        return False

    def explain(self, model: Model, pixels: Tensor, label: str | None) -> Explanation:
        """`pixels` is an image from `processor.read`. By default this gives a ViT's attention rollout."""
        if not isinstance(model.base_model, PatchViTModel):
            raise InputError(
                f"explain shows a ViT's attention or a pixel model's surprise, but this is a {type(model).__name__}"
            )
        if label is not None:
            raise InputError(f"label={label!r} is not among the model's classes: it is no classifier")
        pixel_values = self.inputs(model, [Decoded(None, pixels)])["pixel_values"]
        return self._draw_over_image(model, pixels, pixel_values, pooled_attention(model.base_model, pixel_values))

    def _draw_over_image(self, model: Model, pixels: Tensor, pixel_values: Tensor, heat: Tensor) -> Explanation:
        """`heat` has a value for each token, (1, tokens)."""
        grid = model.base_model.as_grid(heat[..., None], pixel_values)[0, 0]  # (rows, columns)
        if self.processor.do_center_crop:  # the model never saw the margins
            pixels = self.config.resize_to_patches(self.processor.resize_and_crop(pixels))
        image = to_pil(pixels)
        image.thumbnail((_MAX_EXPLAINED_SIDE, _MAX_EXPLAINED_SIDE))
        return Explanation(image=image, heat=grid.float().cpu().numpy())

    def export_facts(self) -> dict[str, Any]:
        """What the `predict.py` of an export needs to know for this task."""
        return {"labels": self.choices().get("label")}

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        raise NotImplementedError
