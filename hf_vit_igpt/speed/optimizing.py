"""The steps of `optimize`: copy the model, give the copy its engines, and compare it with the plain model."""

import copy
import logging
from typing import Any, TypeVar

from torch import Tensor, nn

from ..convert.to_openvino import has_openvino
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from .autocast import run_in_bf16
from .calibration import calibration_images
from .engines import Engines, choose_engines, install_block_engines, install_fastest_forwards, remove_engines
from .guarding import find_unsupported_layer, probe_block_engines
from .memory import memory_mapped_copies, release_memory
from .profiling import load_or_measure_ranges, read_speed_profile
from .techniques import Techniques, refuse_if_obstructed, select_techniques, static_int8_obstacle
from .vit_engine import install_vit_engine

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=VisionPreTrainedModel)


def inference_copy(model: Model) -> Model:
    """Copy a model without its engines, if it has any.

    On a CPU the copy is in float32, and its weights take memory only while PyTorch reads them.
    """
    if not isinstance(model, VisionPreTrainedModel):
        raise TypeError(f"optimize takes this package's models, with any adapter merged, not {type(model).__name__}")
    parameters = list(model.parameters())
    weights = [each.float() if each.is_cpu and each.is_floating_point() else each for each in parameters]
    # `deepcopy` uses what it finds in its memo, so the weights are copied only once.
    memo = {
        id(parameter): nn.Parameter(weight, requires_grad=False)
        for parameter, weight in zip(parameters, memory_mapped_copies(weights), strict=True)
    }
    copied = copy.deepcopy(model, memo)
    remove_engines(copied)
    _allow_training(copied)
    if model.device.type == "cpu":
        copied.float()
    return copied.eval()


def optimize_in_place(
    model: VisionPreTrainedModel, mode: str, calibration_data: Any, processor: VisionImageProcessor | None
) -> None:
    """Give an `inference_copy` the engines of a mode. The processor prepares the calibration data."""
    calibration = _load_calibration(model, mode, calibration_data, processor)
    profile = read_speed_profile(model) if mode == "fast" or "int8" in str(mode) else None
    measured_reduction = None if profile is None else profile.reduction
    techniques = select_techniques(mode, model, bool(calibration), measured_reduction)
    engines = choose_engines(model, techniques)
    _warn_if_slow(model, mode, techniques, engines)

    if engines.autocast:
        run_in_bf16(model)
    if engines.has_vit_engine:
        ranges = None if profile is None else profile.ranges
        if calibration:
            ranges = load_or_measure_ranges(model.base_model, calibration)
        mismatch = install_vit_engine(model.base_model, techniques, ranges)
    else:
        install_block_engines(model, engines, techniques)
        mismatch = probe_block_engines(model, techniques.is_lossy)
    if mismatch is None:
        # These engines are built, raced and compared with the plain model on their first call.
        install_fastest_forwards(model, engines, techniques, calibration)
    elif techniques.are_named:
        refuse_if_obstructed(mode, model, mismatch)
    else:
        logger.warning(f"The {mode} mode is not used, and the model runs as it is: {mismatch}.")
        remove_engines(model)

    model.register_forward_pre_hook(_refuse_training)
    model.base_model.register_forward_pre_hook(_refuse_training)
    release_memory()


def _load_calibration(
    model: VisionPreTrainedModel, mode: str, data: Any, processor: VisionImageProcessor | None
) -> list[Tensor]:
    if data is None:
        return []
    if mode != "fast" and "int8" not in str(mode):
        raise InputError(f"calibration_data is for the modes fast and int8, not for {mode}")
    if obstacle := static_int8_obstacle(model):
        logger.warning(f"The calibration data is not used: {obstacle}.")
        return []
    return calibration_images(model, data, processor)


def _warn_if_slow(model: VisionPreTrainedModel, mode: str, techniques: Techniques, engines: Engines) -> None:
    if engines.blocks is not None or engines.has_vit_engine:
        layer = find_unsupported_layer(model.base_model)
        if layer is not None and not techniques.are_named:
            logger.warning(f"This model's blocks have {layer}, so they stay in PyTorch, which is slower.")
    elif not engines.raced_modules and not engines.autocast:
        message = f"The {mode} mode has nothing to speed up a {type(model).__name__} here."
        if model.device.type == "cpu" and not has_openvino():
            message += " The package's [openvino] extra would."
        logger.warning(message)


def _refuse_training(model: nn.Module, inputs: Any) -> None:
    if model.training:
        raise RuntimeError("an optimized model is for inference; train the model that it was made from")


def _allow_training(model: nn.Module) -> None:
    """Remove `_refuse_training` from a copy of an optimized model, where it would count as a user's hook."""
    for module in model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if hook is _refuse_training:
                del module._forward_pre_hooks[key]
