"""Our models as ONNX graphs with a free batch size."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..extras import import_extra
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from .checking import checked_difference, trial_inputs
from .runtime import onnxruntime


class _Positional(nn.Module):
    def __init__(self, model: VisionPreTrainedModel, input_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model._export_outputs(**dict(zip(self.input_names, inputs, strict=True))).values())


@torch.no_grad()
def to_onnx(model: VisionPreTrainedModel, processor: VisionImageProcessor, folder: Path) -> dict[str, Any]:
    import_extra("onnxscript", "onnx")
    file = folder / "model.onnx"
    inputs = model._export_inputs(trial_inputs(model, processor, 2))
    graph, output_names = _Positional(model, list(inputs)).eval(), list(model._export_outputs(**inputs))
    with warnings.catch_warnings(action="ignore"):  # the exporter's remarks on its own internals
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
            verbose=False,
        )
    for node in program.model.graph.all_nodes():  # type: ignore[union-attr]
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file)  # type: ignore[union-attr]

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    differences: list[float] = []
    for batch_size in (1, 3):  # neither is the size that was traced
        trial = model._export_inputs(trial_inputs(model, processor, batch_size))
        outputs = session.run(output_names, {name: value.numpy() for name, value in trial.items()})
        differences += map(checked_difference, map(torch.from_numpy, outputs), graph(*trial.values()))
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"inputs": list(inputs), "outputs": output_names, "largest_difference": max(differences)}
