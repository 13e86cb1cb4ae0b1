"""`Run`: what `train` returns."""

import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from ..data.splits import SPLITS
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..outputs.ownership import PAGE_NAME, checkpoints_in
from ..tasks import get_task
from ..tasks.results import Plotted
from ..training.console import score_text
from .report_page import too_few
from .splitting import SplitRecord


def _size(files: Any) -> str:
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    return f"{megabytes:,.{0 if megabytes >= 10 else 2}f} MB"


@dataclass(eq=False)
class Run(Plotted):
    """A finished run. It can stand wherever a model is asked for, as in `Predictor(run)`.

    Attributes:
        scores: What `hf-vit-igpt train` prints. Of several processes, only the first has any.
        output_dir: None if no file was kept.
        model: The trained model.
        processor: Its image processor.
    """

    scores: dict[str, Any]
    output_dir: Path | None
    model: VisionPreTrainedModel = field(repr=False)
    processor: VisionImageProcessor = field(repr=False)
    _curves: Image.Image | None = field(default=None, repr=False)
    _split: SplitRecord | None = field(default=None, repr=False)

    def plot(self) -> Image.Image:
        """The learning curves or, of a head that took no steps, the confusion matrix."""
        if self._curves is None:
            raise InputError("this run has no curves: it took no steps, or is not the first of several processes")
        return self._curves

    def to_dict(self) -> dict[str, Any]:
        return self.scores

    def _summary(self) -> list[str]:
        metric, lines = get_task(self.scores["task"]).main_metric, []
        for split in ("cross_validation", *SPLITS):
            if scores := self.scores.get(split):
                bounds = " (95%: {:.3f} to {:.3f})".format(*each) if (each := scores.get("accuracy_interval")) else ""
                name = split.capitalize().replace("_", "-")
                lines.append(
                    f"{name} {score_text(metric, scores[metric])}{bounds}, on {scores['num_images']:,} images."
                )
                lines += filter(None, [too_few(split, scores)])
        lines = lines or ["No image was held out, so the model has no score."]
        if (folder := self.output_dir) is not None:
            size = _size(folder.glob("model*.safetensors"))
            lines.append(f"The model ({size}) is in {folder}, and its report in {folder / 'report' / PAGE_NAME}.")
            if checkpoints := checkpoints_in(folder):
                size = _size(file for checkpoint in checkpoints for file in checkpoint.rglob("*"))
                lines.append(f"Only resuming needs {', '.join(each.name for each in checkpoints)} ({size}).")
        return lines

    def _repr_html_(self) -> str | None:
        return (
            "".join(f"<p>{html.escape(line)}</p>" for line in self._summary())
            + (self._html_image() if self._curves else "")
            if self.scores
            else None
        )
