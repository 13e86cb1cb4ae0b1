"""`Run`: what `train` returns."""

import html
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from ..console import format_number, format_score
from ..data.splits import SPLITS
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..outputs.ownership import PAGE_NAME, checkpoints_in
from ..tasks import get_task
from ..tasks.base.leaks import describe_leaks
from ..tasks.base.results import Plotted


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
    _plot: Image.Image | None = field(default=None, repr=False)
    _recipe: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _fold_record: bytes | None = field(default=None, repr=False)

    def plot(self) -> Image.Image:
        """The learning curves. A run that took no steps gives the first plot of its report."""
        if self._plot is None:
            raise InputError("this run has no curves: it took no steps, or is not the first of several processes")
        return self._plot

    def to_dict(self) -> dict[str, Any]:
        return self.scores

    def summary(self) -> list[str]:
        """The sentences that `train` prints at its end."""
        lines = []
        for split in SPLITS:
            if split in self.scores:
                lines += self._describe_scores(split)
        if not lines:
            lines.append("No image was held out, so the model has no score.")
        if self.output_dir is not None:
            lines += _describe_folder(self.output_dir)
        return lines

    def _describe_scores(self, split: str) -> list[str]:
        task = get_task(self.scores["task"])
        scores = self.scores[split]
        # A split may lack what the main metric needs, as one of good images alone has no AUROC.
        metric = next(name for name in (task.main_metric_for(self.model.config), *task.metrics) if name in scores)
        line = f"{split.capitalize()} {format_score(metric, scores[metric])}"
        interval = scores.get(f"{metric}_interval")
        if interval is not None:
            line += f" (95%: {format_number(interval[0])} to {format_number(interval[1])})"
        how = ", each scored out of fold" if "folds" in scores else ""
        lines = [
            f"{line}, on {scores['num_images']:,} images{how}.",
            describe_leaks(split, scores, metric),
            task.inference.score_warning(split, scores),
        ]
        return [line for line in lines if line is not None]

    def _repr_html_(self) -> str | None:
        if not self.scores:
            return None
        text = "".join(f"<p>{html.escape(line)}</p>" for line in self.summary())
        return text if self._plot is None else text + self._html_image()


def _describe_folder(folder: Path) -> list[str]:
    model_size = _format_size(folder.glob("model*.safetensors"))
    lines = [f"The model ({model_size}) is in {folder}, and its report in {folder / 'report' / PAGE_NAME}."]
    checkpoints = checkpoints_in(folder)
    if checkpoints:
        size = _format_size(file for checkpoint in checkpoints for file in checkpoint.rglob("*"))
        lines.append(f"Only resuming needs {', '.join(checkpoint.name for checkpoint in checkpoints)} ({size}).")
    return lines


def _format_size(files: Iterable[Path]) -> str:
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    return f"{megabytes:,.0f} MB" if megabytes >= 10 else f"{megabytes:.2f} MB"
