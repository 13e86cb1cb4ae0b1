"""Our models as ONNX graphs with a free batch size."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..extras import import_extra
from ..models.igpt_heads import IGPTForMaskedImageModeling
from ..models.transgan import TransGANModel
from ..speed.runtime import onnxruntime
from .checking import checked_difference, trial_inputs


class _Positional(nn.Module):
    def __init__(self, model: nn.Module, input_names: list[str], output_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names, self.output_names = model, input_names, output_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(**dict(zip(self.input_names, inputs, strict=True)), return_dict=True)
        return tuple(outputs[name] for name in self.output_names)


class _Drawing(nn.Module):
    """Of a GAN, only the generator is of use elsewhere."""

    def __init__(self, model: TransGANModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, latents: Tensor, return_dict: bool) -> dict[str, Tensor]:
        return {"pixel_values": self.model.sample(latents=latents)}


def _exported_part(model: Any) -> tuple[nn.Module, list[str]]:
    if isinstance(model, TransGANModel):
        return _Drawing(model), ["pixel_values"]
    return model, ["last_hidden_state", "pooler_output"] if model.base_model is model else list(model.main_outputs)


def _inputs(model: Any, processor: Any, batch_size: int) -> dict[str, Tensor]:
    if isinstance(model, TransGANModel):
        return {
            "latents": torch.randn(batch_size, model.config.latent_size, generator=torch.Generator().manual_seed(0))
        }
    inputs = trial_inputs(model, processor, batch_size)
    if isinstance(model, IGPTForMaskedImageModeling):
        inputs["bool_masked_pos"] = torch.arange(inputs["input_ids"].numel()).view(batch_size, -1) % 3 == 0
    elif getattr(model, "class_embeddings", None) is not None:
        inputs["class_ids"] = torch.arange(batch_size) % model.config.num_labels
    return inputs


@torch.no_grad()
def to_onnx(model: Any, processor: Any, folder: Path) -> dict[str, Any]:
    import_extra("onnxscript", "onnx")
    if len(getattr(model.config, "restorations", ())) > 1:
        raise ValueError(
            "a graph does one restoration: load the model with restorations=[NAME], save it, and export that"
        )
    file = folder / "model.onnx"
    inputs = _inputs(model, processor, 2)
    part, output_names = _exported_part(model)
    graph = _Positional(part, list(inputs), output_names).eval()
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
        trial = _inputs(model, processor, batch_size)
        outputs = session.run(output_names, {name: value.numpy() for name, value in trial.items()})
        differences += map(checked_difference, map(torch.from_numpy, outputs), graph(*trial.values()))
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"inputs": list(inputs), "outputs": output_names, "largest_difference": max(differences)}
