"""`optimize`: choosing techniques for a model and a machine, and fitting them to a copy."""

import copy
import logging
from functools import partial
from math import prod
from typing import Any, TypeVar

from torch import nn

from ..hardware import has_fast_bf16
from ..models.backbone import BackboneMixin
from ..models.base_config import VisionConfig
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.igpt_config import IGPTConfig
from ..models.igpt_sampling import SamplingMixin
from ..models.layers import run_blocks
from ..models.vit_classification import PatchViTForImageClassification
from .autocast import run_in_bf16
from .graph_layers import has_activation
from .guarding import UnlessHooked, disagreement, has_hooks, unknown_part
from .merging import Merging
from .onnx_decoder import OnnxDecoder
from .onnx_stack import OnnxStack
from .predictive import PredictiveSampler
from .torch_decoder import TorchDecoder
from .torch_stack import TorchStack
from .turn_sampler import TurnSampler

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_TECHNIQUES = ("int8", "bf16", "merge")
_MERGED_FRACTION = 0.25  # with half, ViT-B/16 loses more than a point of accuracy
_LEAST_PATCHES_TO_MERGE = 196  # with fewer, too few are alike for `fast` to merge them unasked


def _head_width(config: VisionConfig) -> int:
    return config.hidden_size // config.num_attention_heads


def _obstacle(technique: str, model: VisionPreTrainedModel) -> str | None:
    """Why a technique does not apply, if it does not."""
    if technique == "int8" and not isinstance(model.base_model, BackboneMixin):
        return "the int8 engine runs ViT and iGPT alone"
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
    if technique == "merge" and not (
        isinstance(model, PatchViTForImageClassification) and model.config.pooling == "cls"
    ):
        return "it needs a ViT classifier with cls pooling, whose head reads no patch"
    return None


def _techniques(mode: str, model: VisionPreTrainedModel) -> set[str]:
    if mode == "exact":
        return set()
    if mode == "fast":
        chosen = {name for name in ("int8", "merge") if not _obstacle(name, model)}
        if "merge" in chosen and prod(model.base_model.embeddings.native_grid) < _LEAST_PATCHES_TO_MERGE:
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
        if reason := _obstacle(name, model):
            raise InputError(f"{name} does not apply to this {type(model).__name__}: {reason}")
    if "bf16" in chosen and not has_fast_bf16(model.device.type == "cpu"):
        logger.warning("This hardware emulates bf16, which is slower than float32.")
    return chosen


def _refuse_training(model: nn.Module, inputs: Any) -> None:
    if model.training:
        raise RuntimeError("an optimized model is for inference; train the model that it was made from")


def optimize(model: Model, mode: str = "exact") -> Model:
    """A copy of `model` for inference on the device where it is now. It is called the same way.

    `exact` keeps float32 results within 1e-4. `fast` trades a little accuracy for speed, by what suits the hardware and
    the model. Or name techniques yourself: `int8`, `bf16` or `merge` (token merging), or two joined by a comma.

    The copy is compared with the plain model on a probe input. If they differ, `exact` and `fast` return a plain copy
    with a warning, and a named technique is refused.
    """
    if not isinstance(model, VisionPreTrainedModel):
        raise TypeError(f"optimize takes this package's models, with any adapter merged, not {type(model).__name__}")
    techniques = _techniques(mode, model)
    optimized = copy.deepcopy(model).eval().requires_grad_(False)
    if model.device.type == "cpu":
        optimized.float()
    backbone = optimized.base_model
    for part in (optimized, backbone):
        part.register_forward_pre_hook(_refuse_training)
    if not isinstance(backbone, BackboneMixin):  # no engine fits its layers
        if "bf16" in techniques:
            run_in_bf16(optimized)
        else:
            logger.warning(
                f"The {mode} mode has nothing to speed up a {type(model).__name__} here, so it runs as it is."
            )
        return optimized
    if not backbone.blocks:
        return optimized

    if (part := unknown_part(backbone)) and mode in ("exact", "fast"):
        logger.warning(f"This model's blocks have {part}, so they stay in PyTorch, which is slower.")
    _fit_engines(optimized, techniques)
    if reason := disagreement(optimized, is_lossy=bool(techniques)):
        if mode not in ("exact", "fast"):
            raise InputError(f"{mode} does not apply to this {type(model).__name__}: {reason}")
        logger.warning(f"The {mode} mode is not used, and the model runs as it is: {reason}.")
        backbone.engine = optimized.sampler = None
    return optimized


def _fit_engines(model: VisionPreTrainedModel, techniques: set[str]) -> None:
    backbone: Any = model.base_model
    merging = Merging(model.config.num_prefix_tokens, _MERGED_FRACTION) if "merge" in techniques else None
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
