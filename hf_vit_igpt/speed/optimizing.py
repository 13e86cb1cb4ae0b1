"""`optimize`: choosing techniques for a model and a machine, and fitting them to a copy."""

import copy
import logging
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, TypeVar

from torch import Tensor, nn

from ..convert.to_openvino import has_openvino
from ..hardware import has_fast_bf16
from ..models.backbone import BackboneMixin
from ..models.base_config import VisionConfig
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.detr import QueryDETRModel
from ..models.errors import InputError
from ..models.igpt_config import IGPTConfig
from ..models.igpt_sampling import SamplingMixin
from ..models.layers import run_blocks
from ..models.vit_classification import PatchViTForImageClassification
from .autocast import run_in_bf16
from .calibration import calibration_images
from .graph_layers import has_activation
from .guarding import UnlessHooked, disagreement, has_hooks, unknown_part
from .memory import paged, release_memory
from .merging import Merging
from .onnx_decoder import OnnxDecoder
from .onnx_stack import OnnxStack
from .openvino_forward import OpenVinoForward, Plan
from .predictive import PredictiveSampler
from .torch_decoder import TorchDecoder
from .torch_stack import TorchStack
from .turn_sampler import TurnSampler

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_TECHNIQUES = ("int8", "bf16", "merge")
_MIN_PATCHES_TO_MERGE = 196  # with fewer, too few are alike for `fast` to merge them unasked


def _head_width(config: VisionConfig) -> int:
    return config.hidden_size // config.num_attention_heads


def calibration_obstacle(model: VisionPreTrainedModel) -> str | None:
    """Why calibration data would go unused, if it would."""
    if model.main_input_name != "pixel_values" or model.base_model not in model._traced_parts():
        return f"{type(model).__name__} has no static int8"
    if model.device.type != "cpu":
        return f"static int8 runs on a CPU, and the model is on {model.device}"
    if any(map(has_hooks, model.base_model.children())):
        return "the model has a forward hook, which only PyTorch can run"
    return None if has_openvino() else "static int8 needs OpenVINO; install the package with its [openvino] extra"


def _obstacle(technique: str, model: VisionPreTrainedModel) -> str | None:
    """Why a technique does not apply, if it does not."""
    if technique == "int8" and not isinstance(model.base_model, BackboneMixin):
        return calibration_obstacle(model) or "only ViT and iGPT can do without calibration_data"
    if technique != "bf16" and isinstance(model.base_model, BackboneMixin) and (part := unknown_part(model.base_model)):
        return f"its blocks have {part}, which only PyTorch can run"
    if technique == "int8" and model.device.type != "cpu":
        return f"it runs on a CPU, and the model is on {model.device}"
    if technique == "int8" and not has_activation(model.config.hidden_act):
        return f"the int8 engine has no {model.config.hidden_act} activation"
    if (
        technique == "int8"
        and isinstance(model.config, IGPTConfig)
        and not model.config.is_original
        and not isinstance(model, SamplingMixin)
    ):
        return "of an iGPT with neighbours or rotary positions, the int8 engine runs only the sampling"
    if (
        technique == "int8"
        and isinstance(model.config, IGPTConfig)
        and _head_width(model.config) % (16 if model.config.rotary_base else 8)
    ):
        return "the int8 engine needs an iGPT's heads to be a multiple of 8 wide, or of 16 with rotary positions"
    if technique == "merge" and not isinstance(model, PatchViTForImageClassification):
        return "it needs a ViT classifier, whose head has no use for where a patch is"
    return None


def _techniques(mode: str, model: VisionPreTrainedModel, is_calibrated: bool) -> set[str]:
    def obstacle(name: str) -> str | None:
        return None if name == "int8" and is_calibrated else _obstacle(name, model)

    if mode == "exact":
        return set()
    if mode == "fast":
        chosen = {name for name in ("int8", "merge") if not obstacle(name)}
        if "merge" in chosen and prod(model.base_model.embeddings.native_grid) < _MIN_PATCHES_TO_MERGE:
            chosen.remove("merge")
        if "int8" not in chosen and has_fast_bf16(model.device.type == "cpu"):
            chosen.add("bf16")
        if chosen:
            logger.info(f"The fast mode uses {' and '.join(sorted(chosen))} here.")
        return chosen
    chosen = {name.strip() for name in str(mode).split(",")}
    if not chosen <= set(_TECHNIQUES):
        raise InputError(f"mode={mode!r} must be exact, fast, or some of {', '.join(_TECHNIQUES)} joined by commas")
    if {"int8", "bf16"} <= chosen:
        raise InputError("int8 and bf16 are two ways to compute the same products; choose one")
    for name in sorted(chosen):
        if reason := obstacle(name):
            raise InputError(f"{name} does not apply to this {type(model).__name__}: {reason}")
    if "bf16" in chosen and not has_fast_bf16(model.device.type == "cpu"):
        logger.warning("This hardware emulates bf16, which is slower than float32.")
    return chosen


def _refuse_training(model: nn.Module, inputs: Any) -> None:
    if model.training:
        raise RuntimeError("an optimized model is for inference; train the model that it was made from")


def inference_copy(model: Model) -> Model:
    """Without any engine. On a CPU it is in float32, and its weights take memory only while PyTorch reads them."""
    if not isinstance(model, VisionPreTrainedModel):
        raise TypeError(f"optimize takes this package's models, with any adapter merged, not {type(model).__name__}")
    weights = list(model.parameters())
    copies = paged([each.float() if each.is_cpu and each.is_floating_point() else each for each in weights])
    twin = copy.deepcopy(model, {id(old): nn.Parameter(new, False) for old, new in zip(weights, copies, strict=True)})
    for part in twin.modules():
        if isinstance(vars(part).get("forward"), OpenVinoForward):
            del part.forward
        for key in [key for key, hook in part._forward_pre_hooks.items() if hook is _refuse_training]:
            del part._forward_pre_hooks[key]
        for name in ("engine", "sampler"):
            vars(part).pop(name, None)
    return twin.float().eval() if model.device.type == "cpu" else twin.eval()


def optimize_in_place(
    model: VisionPreTrainedModel, mode: str, calibration_data: Any, processor: VisionImageProcessor | None
) -> None:
    """Give an `inference_copy` the engines of a mode. The processor prepares the calibration data."""
    calibration = []
    if calibration_data is not None:
        if mode != "fast" and "int8" not in str(mode):
            raise InputError(f"calibration_data is for the modes fast and int8, not for {mode}")
        if reason := calibration_obstacle(model):
            logger.warning(f"The calibration data is not used: {reason}.")
        else:
            calibration = calibration_images(model, calibration_data, processor)
    speed_up(model, mode, calibration)


def speed_up(model: VisionPreTrainedModel, mode: str, calibration: Sequence[Tensor] = ()) -> None:
    """Fit engines to an `inference_copy`. `calibration` holds the `pixel_values` of one image each."""
    techniques, backbone = _techniques(mode, model, bool(calibration)), model.base_model
    is_stack = isinstance(backbone, BackboneMixin) and len(backbone.blocks) > 0
    traced = model._traced_parts() if model.device.type == "cpu" and has_openvino() else []
    if "bf16" in techniques and mode != "fast":  # by name, it is PyTorch's
        traced = []
    if is_stack and techniques and not calibration and not _obstacle("int8", model):  # ONNX Runtime needs no data
        traced = [part for part in traced if part is not backbone]
    traced = [part for part in traced if not has_hooks(part)]
    merging = _merging(model.config) if "merge" in techniques else None

    if backbone in traced and merging is not None:
        backbone.engine = UnlessHooked(
            TorchStack(backbone, False, merging), partial(run_blocks, backbone.blocks), backbone.blocks
        )
    elif is_stack and backbone not in traced:
        if (unknown := unknown_part(backbone)) and mode in ("exact", "fast"):
            logger.warning(f"This model's blocks have {unknown}, so they stay in PyTorch, which is slower.")
        _fit_engines(model, techniques, merging)
    elif not traced and "bf16" in techniques:
        run_in_bf16(model)
    elif not traced:
        hint = "" if has_openvino() or model.device.type != "cpu" else " The package's [openvino] extra would."
        logger.warning(f"The {mode} mode has nothing to speed up a {type(model).__name__} here.{hint}")
    if is_stack and backbone.engine is not None and (reason := disagreement(model, bool(techniques), bool(merging))):
        if mode not in ("exact", "fast"):
            raise InputError(f"{mode} does not apply to this {type(model).__name__}: {reason}")
        logger.warning(f"The {mode} mode is not used, and the model runs as it is: {reason}.")
        backbone.engine = model.sampler = None
        traced = []

    for part in traced:
        is_lossy = mode == "fast" or "int8" in techniques
        images = paged(calibration) if part is backbone else []
        part.forward = OpenVinoForward(part, Plan(is_lossy, images, isinstance(part, QueryDETRModel), merging))
    for part in (model, backbone):
        part.register_forward_pre_hook(_refuse_training)
    release_memory()


def _merging(config: Any) -> Merging:
    return Merging(config.num_prefix_tokens, None if config.pools_patches else config.num_pooled_tokens)


def _fit_engines(model: VisionPreTrainedModel, techniques: set[str], merging: Merging | None) -> None:
    backbone: Any = model.base_model
    is_onnx, int8 = "bf16" not in techniques and not _obstacle("int8", model), "int8" in techniques
    stack: Any = OnnxStack(backbone, int8, merging) if is_onnx else TorchStack(backbone, "bf16" in techniques, merging)
    # Hooks that the blocks have now are in the PyTorch stack too.
    watched = nn.Module() if has_hooks(backbone.blocks) else backbone.blocks
    backbone.engine = UnlessHooked(stack, partial(run_blocks, backbone.blocks), watched)
    if isinstance(model, SamplingMixin):
        sampler: Any
        if model.config.is_original:
            sampler = PredictiveSampler(
                backbone.config, OnnxDecoder(model, int8) if is_onnx else TorchDecoder(model, stack)
            )
        else:
            sampler = TurnSampler(model, None if is_onnx else stack, int8)
        model.sampler = UnlessHooked(
            sampler, model._sample_pixels, nn.ModuleList([*backbone.children(), model.lm_head])
        )
