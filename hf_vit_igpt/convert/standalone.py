"""A folder that works alone: a checked graph, its settings, and `predict.py`."""

import inspect
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..models import box_merging, image_files
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.detr_processor import QueryDETRImageProcessor
from ..models.errors import InputError
from . import standalone_predict
from .checking import LOSSY_TOLERANCE, calibration_inputs, checked_difference, trial_inputs

logger = logging.getLogger(__name__)

SCRIPT_NAME = "predict.py"
Runner = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]  # from named inputs to a graph's outputs

_NUM_COMPARED = 8  # calibration images on which an int8 graph is checked
_SCRIPT_INPUTS = {"pixel_values", "pixel_mask", "input_ids"}  # those that the script can make from an image


def script_source() -> str:
    """`standalone_predict`, with the source of our modules in place of their imports, so that it is one file."""
    source = inspect.getsource(standalone_predict)
    for module in (box_merging, image_files):
        name = module.__name__.rpartition(".")[2]
        before, _, rest = source.partition(f"from ..models.{name} import ")
        _imported_names, _, after = rest.partition("\n")
        source = before + inspect.getsource(module) + "\n" + after
    return source


class Exported(nn.Module):
    """A model with the interface of its graph: tensors in, tensors out.

    `calibration` holds the `pixel_values` of one image each, for a graph in static int8.
    """

    def __init__(
        self, model: VisionPreTrainedModel, processor: VisionImageProcessor, calibration: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.model = model
        self.processor = processor
        self.is_any_size = isinstance(processor, QueryDETRImageProcessor) and not processor.output_size
        self.example = model._export_inputs(trial_inputs(model, processor, 2))
        self.output_names = list(self.outputs(self.example))
        first = {name: value[:1] for name, value in self.example.items()}
        self.samples = [calibration_inputs(first, image, self.is_any_size) for image in calibration]

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's exported outputs and, if it has the parts for them, `unfamiliar` as 0 or 1 and `interval`."""
        outputs = self._outputs_with_unfamiliar(inputs)
        if self.model.intervals is not None:
            outputs["interval"] = self.model.intervals(outputs["logits"])
        return outputs

    def _outputs_with_unfamiliar(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.model.ood_detector is None:
            return self.model._export_outputs(**inputs)
        features: list[Tensor] = []  # the detector reads what the classifier reads
        with self.model.classifier.register_forward_pre_hook(lambda _, args: features.append(args[0])):
            outputs = self.model._export_outputs(**inputs)
        return outputs | {"unfamiliar": self.model.ood_detector(features[0]).float()}

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        named = dict(zip(self.example, inputs, strict=True))
        return tuple(self.outputs(named).values())

    def _run_both(self, run: Runner, inputs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each output of the graph with the model's. `unfamiliar` is left out, as rounding can flip it."""
        found = run({name: value.numpy() for name, value in zip(self.example, inputs, strict=True)})
        outputs = zip(self.output_names, found, self(inputs), strict=True)
        return [(torch.from_numpy(graph), model) for name, graph, model in outputs if name != "unfamiliar"]

    def compared(self, run: Runner) -> dict[str, Any]:
        """Compare the graph with the model, and refuse it if they differ too much. `export` returns the result."""
        errors = self._compare_int8(run) if self.samples else self._compare_float(run)
        return {"inputs": list(self.example), "outputs": self.output_names, **errors}

    def _compare_int8(self, run: Runner) -> dict[str, float]:
        pairs = [pair for inputs in self.samples[:_NUM_COMPARED] for pair in self._run_both(run, inputs)]
        found = torch.cat([graph.flatten() for graph, _ in pairs])
        expected = torch.cat([model.flatten() for _, model in pairs])
        relative_error = float((found - expected).norm() / expected.norm())
        if not relative_error <= LOSSY_TOLERANCE:  # also true for NaN
            raise InputError(f"int8 changes the outputs by {relative_error:.0%}, so nothing was written")
        return {"largest_difference": float((found - expected).abs().max()), "relative_error": relative_error}

    def _compare_float(self, run: Runner) -> dict[str, float]:
        """On shapes other than the traced one, which shows whether a size was frozen into the graph."""
        other_size = (75, 130) if self.is_any_size else None
        differences = []
        for batch_size, size in ((1, None), (3, other_size)):
            inputs = self.model._export_inputs(trial_inputs(self.model, self.processor, batch_size, size))
            for found, expected in self._run_both(run, list(inputs.values())):
                differences.append(checked_difference(found, expected))
        return {"largest_difference": max(differences)}

    def _graph_size(self) -> tuple[int, int] | None:
        if self.is_any_size:
            return None
        return self.processor.output_size or height_and_width(self.model.config.image_size)

    def write_settings(self, folder: Path, runtime: str, task: str | None, facts: dict[str, Any]) -> None:
        """Write the config and the processor and, if the graph needs nothing but an image, the script.

        `facts` are for the script's postprocessor, which their `output_kind` chooses.
        """
        self.model.config.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        if not self.example.keys() <= _SCRIPT_INPUTS:
            return
        size = self._graph_size()
        if size and not self.processor.output_size and "tile_overlap" not in facts:
            logger.warning(
                f"The model reads images of any shape, but {SCRIPT_NAME} resizes them to {size[0]}x{size[1]}."
            )
        settings = {
            **self.processor.to_dict(),
            "num_channels": self.processor.num_channels,
            "has_alpha": self.processor.has_alpha,
            "deep_rescale_factor": self.processor.deep_rescale_factor,
            "task": task,
            "runtime": runtime,
            "inputs": list(self.example),
            "outputs": self.output_names,
            "graph_size": size,
            **facts,
        }
        if self.model.label_thresholds is not None:
            settings["label_thresholds"] = self.model.label_thresholds.thresholds.tolist()
        if task is None:  # a backbone
            settings["output_kind"] = "embedding"
        (folder / standalone_predict.SETTINGS_NAME).write_text(json.dumps(settings, indent=1))
        (folder / SCRIPT_NAME).write_text(script_source(), encoding="utf-8")
