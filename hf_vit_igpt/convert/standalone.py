"""A folder that works alone: a checked graph, its settings, and `predict.py`."""

import json
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..metrics.familiarity import Familiarity
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.detr_processor import QueryDETRImageProcessor
from ..models.errors import InputError
from . import standalone_predict
from .checking import LOSSY_TOLERANCE, calibration_inputs, checked_difference, trial_inputs

logger = logging.getLogger(__name__)

SCRIPT_NAME, SETTINGS_NAME = "predict.py", "export_config.json"
Runner = Callable[[dict[str, Any]], Sequence[Any]]  # from named arrays to a graph's outputs
_NUM_COMPARED = 8


class Exported(nn.Module):
    """A model as its graph has it, with tensors in and out. `calibration` holds `pixel_values` of one image each."""

    def __init__(
        self, model: VisionPreTrainedModel, processor: VisionImageProcessor, calibration: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.model, self.processor = model, processor
        self.is_any_size = isinstance(processor, QueryDETRImageProcessor) and not processor.output_size
        self.example = model._export_inputs(trial_inputs(model, processor, 2))
        summary = getattr(model.config, "familiarity", None) if model.base_model is not model else None
        self.familiarity = summary and Familiarity.from_dict(summary)
        self.output_names = list(self.outputs(self.example))
        first = {name: value[:1] for name, value in self.example.items()}
        self.samples = [calibration_inputs(first, image, self.is_any_size) for image in calibration]

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.familiarity:
            return self.model._export_outputs(**inputs)
        read: list[Tensor] = []
        with self.model.classifier.register_forward_pre_hook(lambda _, given: read.append(given[0])):
            outputs = self.model._export_outputs(**inputs)
        similarity = F.linear(F.normalize(read[0]), self.familiarity.directions).norm(dim=1)
        return outputs | {"unfamiliar": (similarity < self.familiarity.threshold).float()}

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.outputs(dict(zip(self.example, inputs, strict=True))).values())

    def _pairs(self, run: Runner, inputs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        found = run({name: value.numpy() for name, value in zip(self.example, inputs, strict=True)})
        outputs = zip(self.output_names, found, self(inputs), strict=True)
        return [(torch.from_numpy(made), own) for name, made, own in outputs if name != "unfamiliar"]

    def compared(self, run: Runner) -> dict[str, Any]:
        """What `export` returns. A graph that is too far from the model is refused."""
        names = {"inputs": list(self.example), "outputs": self.output_names}
        if self.samples:
            pairs = [pair for inputs in self.samples[:_NUM_COMPARED] for pair in self._pairs(run, inputs)]
            found, expected = (torch.cat([each.flatten() for each in side]) for side in zip(*pairs, strict=True))
            if not (error := float((found - expected).norm() / expected.norm())) <= LOSSY_TOLERANCE:
                raise InputError(f"int8 changes the outputs by {error:.0%}, so nothing was written")
            return names | {"largest_difference": float((found - expected).abs().max()), "relative_error": error}
        differences = []
        for batch_size, size in ((1, None), (3, (75, 130) if self.is_any_size else None)):  # none that was traced
            trial = self.model._export_inputs(trial_inputs(self.model, self.processor, batch_size, size))
            differences += [checked_difference(*pair) for pair in self._pairs(run, [*trial.values()])]
        return names | {"largest_difference": max(differences)}

    def write_settings(self, folder: Path, runtime: str, task: str | None, facts: dict[str, Any]) -> None:
        """`facts` are what the task's part of the script reads."""
        self.model.config.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        if task not in standalone_predict.TASKS or not set(self.example) <= {"pixel_values", "pixel_mask", "input_ids"}:
            return
        size = (
            None if self.is_any_size else self.processor.output_size or height_and_width(self.model.config.image_size)
        )
        if size and not self.processor.output_size and "tile_overlap" not in facts:
            logger.warning(
                f"The model reads images of any shape, but {SCRIPT_NAME} resizes them to {size[0]}x{size[1]}."
            )
        settings = {
            "task": task,
            "runtime": runtime,
            "inputs": list(self.example),
            "outputs": self.output_names,
            "graph_size": size,
            "num_channels": self.processor.num_channels,
        }
        (folder / SETTINGS_NAME).write_text(json.dumps(settings | facts, indent=1))
        shutil.copyfile(standalone_predict.__file__, folder / SCRIPT_NAME)
