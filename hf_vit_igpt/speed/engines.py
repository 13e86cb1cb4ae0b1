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
from ..models.igpt_sampling import SamplingMixin
from ..models.layers import has_custom_attention, run_blocks
from .guarding import UnlessHooked, has_hooks
from .memory import memory_mapped_copies
from .merging import Merging
from .onnx_decoder import OnnxDecoder
from .onnx_stack import OnnxStack
from .openvino_forward import OpenVinoForward, OpenVinoOptions
from .predictive import PredictiveSampler
from .stepwise import StepwiseSampler
from .techniques import Techniques, onnx_obstacle
from .torch_decoder import TorchDecoder
from .torch_stack import TorchStack


@dataclass(frozen=True)
class Engines:
    """What runs where. Whatever is not listed runs in plain PyTorch."""

    openvino_modules: list[nn.Module]  # each is traced whole
    blocks: Literal["onnx", "torch"] | None  # the blocks of a ViT or an iGPT that OpenVINO does not trace
    autocast: bool  # the whole model in bf16, if it has no other engine


def choose_engines(model: VisionPreTrainedModel, techniques: Techniques, is_calibrated: bool) -> Engines:
    backbone = model.base_model
    has_blocks = isinstance(backbone, BackboneMixin) and len(backbone.blocks) > 0
    onnx_can_run = has_blocks and onnx_obstacle(model) is None

    # OpenVINO uses bf16 only on a CPU that has it, so bf16 that the user named goes to PyTorch.
    needs_torch = techniques.bf16 and techniques.are_named
    openvino_modules = []
    if model.device.type == "cpu" and has_openvino() and not needs_torch:
        openvino_modules = [module for module in model._traced_parts() if not has_hooks(module)]
    # OpenVINO's int8 needs calibration data, and ONNX Runtime's does not.
    if onnx_can_run and techniques.names and not is_calibrated:
        openvino_modules = [module for module in openvino_modules if module is not backbone]

    if not has_blocks or backbone in openvino_modules:
        return Engines(openvino_modules, blocks=None, autocast=techniques.bf16 and not openvino_modules)
    if onnx_can_run and not techniques.bf16:
        return Engines(openvino_modules, blocks="onnx", autocast=False)
    return Engines(openvino_modules, blocks="torch", autocast=False)


def install_block_engines(model: VisionPreTrainedModel, engines: Engines, techniques: Techniques) -> None:
    """Set the backbone's `engine` and, if the model samples images, its `sampler`."""
    backbone = model.base_model
    merging = _merging_of(model, techniques)
    stack: Callable[..., Tensor]
    if engines.blocks == "onnx":
        stack = OnnxStack(backbone, int8=techniques.int8, merging=merging)
    elif engines.blocks == "torch":
        stack = TorchStack(backbone, bf16=techniques.bf16, merging=merging)
    elif merging is not None and backbone in engines.openvino_modules:
        stack = TorchStack(backbone, merging=merging)  # OpenVINO traces token merging from this
    else:
        return
    # Blocks that already have hooks get the PyTorch stack, which calls them. Only later hooks need the fallback.
    watched = nn.Module() if has_hooks(backbone.blocks) else backbone.blocks
    backbone.engine = UnlessHooked(fast=stack, plain=partial(run_blocks, backbone.blocks), watched=watched)
    # A custom attention function may expect the plain sampler's cache, which has no empty slots.
    if isinstance(model, SamplingMixin) and not has_custom_attention(model.config):
        sampler = _make_sampler(model, stack if isinstance(stack, TorchStack) else None, techniques.int8)
        watched = nn.ModuleList([*backbone.children(), model.lm_head])
        model.sampler = UnlessHooked(fast=sampler, plain=model._sample_pixels, watched=watched)


def _make_sampler(
    model: VisionPreTrainedModel, torch_stack: TorchStack | None, int8: bool
) -> PredictiveSampler | StepwiseSampler:
    """Without a `torch_stack`, the sampler runs in ONNX Runtime."""
    if not model.config.is_original:
        return StepwiseSampler(model, torch_stack, int8)
    if torch_stack is None:
        return PredictiveSampler(model.config, OnnxDecoder(model, int8))
    return PredictiveSampler(model.config, TorchDecoder(model, torch_stack))


def install_openvino(
    model: VisionPreTrainedModel,
    engines: Engines,
    techniques: Techniques,
    calibration: Sequence[Tensor],
    is_lossy: bool,
) -> None:
    """Replace the `forward` of each module that OpenVINO runs. Only the backbone is quantized."""
    for module in engines.openvino_modules:
        options = OpenVinoOptions(
            is_lossy=is_lossy,
            calibration=memory_mapped_copies(calibration) if module is model.base_model else [],
            is_any_size=isinstance(module, QueryDETRModel),
            merging=_merging_of(model, techniques),
        )
        module.forward = OpenVinoForward(module, options)


def remove_engines(model: nn.Module) -> None:
    for module in model.modules():
        attributes = vars(module)
        if isinstance(attributes.get("forward"), OpenVinoForward):
            del attributes["forward"]
        attributes.pop("engine", None)
        attributes.pop("sampler", None)


def _merging_of(model: VisionPreTrainedModel, techniques: Techniques) -> Merging | None:
    if not techniques.merge:
        return None
    config = model.config
    num_needed = None if config.pools_patches else config.num_pooled_tokens
    return Merging(num_prefix_tokens=config.num_prefix_tokens, num_needed=num_needed)
