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
from .engines import Engines, choose_engines, install_block_engines, install_openvino, remove_engines
from .guarding import find_unsupported_layer, probe_block_engines
from .memory import memory_mapped_copies, release_memory
from .techniques import Techniques, refuse_if_obstructed, select_techniques, static_int8_obstacle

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
    techniques = select_techniques(mode, model, is_calibrated=bool(calibration))
    engines = choose_engines(model, techniques, is_calibrated=bool(calibration))
    _warn_if_slow(model, mode, techniques, engines)

    install_block_engines(model, engines, techniques)
    if engines.autocast:
        run_in_bf16(model)
    mismatch = probe_block_engines(model, is_lossy=bool(techniques.names), is_merging=techniques.merge)
    if mismatch is None:
        # OpenVINO's graphs are built, and compared with the plain model, on their first call.
        install_openvino(model, engines, techniques, calibration, is_lossy=mode == "fast" or techniques.int8)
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
    if engines.blocks is not None:
        layer = find_unsupported_layer(model.base_model)
        if layer is not None and not techniques.are_named:
            logger.warning(f"This model's blocks have {layer}, so they stay in PyTorch, which is slower.")
    elif not engines.openvino_modules and not engines.autocast:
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
