"""Choosing the engine for each part of a model, and installing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor, nn

from ..convert.to_openvino import has_openvino
from ..models.backbone import BackboneMixin
from ..models.base_model import VisionPreTrainedModel
from ..models.detr import QueryDETRModel
from ..models.igpt_decoder import Decoder, TorchDecoder
from ..models.igpt_sampling import SamplingMixin
from ..models.layers import run_blocks
from .fastest_forward import FastestForward, ForwardOptions
from .guarding import UnlessHooked, has_hooks
from .memory import memory_mapped_copies
from .onnx_decoder import OnnxDecoder
from .onnx_stack import OnnxStack
from .techniques import Techniques, has_vit_graph, onnx_obstacle, reads_whole_images
from .torch_stack import TorchStack


@dataclass(frozen=True, kw_only=True)
class Engines:
    """What runs where. Whatever is not listed runs in plain PyTorch."""

    raced_modules: list[nn.Module]  # each gets a `FastestForward`
    has_vit_engine: bool = False  # the backbone gets a `ViTEngine`
    blocks: Literal["onnx", "torch"] | None = None  # the blocks of an iGPT or of a masked autoencoder
    autocast: bool = False  # the whole model in bf16, if it has no other engine


def choose_engines(model: VisionPreTrainedModel, techniques: Techniques) -> Engines:
    backbone = model.base_model
    # bf16 that the user named goes to PyTorch, which computes in it even where that is slower.
    needs_torch = model.device.type != "cpu" or (techniques.bf16 and techniques.are_named)
    raced_modules = []
    if not needs_torch and (has_openvino() or techniques.bf16):
        raced_modules = [module for module in model._traced_parts() if not has_hooks(module)]
    if has_vit_graph(model):
        raced_modules = [module for module in raced_modules if module is not backbone]

    has_blocks = isinstance(backbone, BackboneMixin) and len(backbone.blocks) > 0
    if not has_blocks or backbone in raced_modules:
        return Engines(raced_modules=raced_modules, autocast=techniques.bf16 and needs_torch)
    if reads_whole_images(model):
        return Engines(raced_modules=raced_modules, has_vit_engine=True)
    onnx_can_run = not needs_torch and onnx_obstacle(model) is None
    return Engines(raced_modules=raced_modules, blocks="onnx" if onnx_can_run else "torch")


def install_block_engines(model: VisionPreTrainedModel, engines: Engines, techniques: Techniques) -> None:
    """Set the backbone's `engine` and, if the model samples images, its `sampling_decoder`."""
    backbone = model.base_model
    stack: Callable[..., Tensor]
    if engines.blocks == "onnx":
        stack = OnnxStack(backbone, int8=techniques.int8)
    elif engines.blocks == "torch":
        stack = TorchStack(backbone, bf16=techniques.bf16)
    else:
        return
    # Blocks that already have hooks get the PyTorch stack, which calls them. Only later hooks need the fallback.
    watched = nn.Module() if has_hooks(backbone.blocks) else backbone.blocks
    backbone.engine = UnlessHooked(fast=stack, plain=partial(run_blocks, backbone.blocks), watched=watched)
    if isinstance(model, SamplingMixin):
        plain = TorchDecoder(model.config, backbone.blocks)
        if engines.blocks == "onnx":
            fast: Decoder = OnnxDecoder(backbone, int8=techniques.int8)
        else:
            fast = TorchDecoder(model.config, backbone.blocks, run=stack)
        model.sampling_decoder = UnlessHooked(fast=fast, plain=plain, watched=watched)


def install_fastest_forwards(
    model: VisionPreTrainedModel, engines: Engines, techniques: Techniques, calibration: Sequence[Tensor]
) -> None:
    """Replace the `forward` of each raced module. Only the backbone is quantized."""
    for module in engines.raced_modules:
        options = ForwardOptions(
            techniques=techniques,
            calibration=memory_mapped_copies(calibration) if module is model.base_model else [],
            is_any_size=isinstance(module, QueryDETRModel),
        )
        module.forward = FastestForward(module, options)


def remove_engines(model: nn.Module) -> None:
    for module in model.modules():
        attributes = vars(module)
        if isinstance(attributes.get("forward"), FastestForward):
            del attributes["forward"]
        for name in ("engine", "image_engine", "sampling_decoder"):
            attributes.pop(name, None)
