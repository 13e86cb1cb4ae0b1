"""From a mode such as `fast` to the techniques that it stands for, and why a technique may not apply to a model."""

import logging
from dataclasses import dataclass, replace

from ..convert.to_openvino import has_openvino
from ..hardware import has_fast_bf16
from ..models.backbone import BackboneMixin
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.igpt_config import IGPTConfig
from ..models.igpt_sampling import SamplingMixin
from ..models.vit import PatchViTModel
from ..models.vit_classification import PatchViTForImageClassification
from ..models.vit_masked import PatchViTForMaskedImageModeling
from .graph_layers import supports_activation
from .guarding import find_unsupported_layer, has_hooks
from .reduction import DEFAULT_MERGING, MIN_PATCHES_TO_REDUCE, NO_REDUCTION, TokenReduction

logger = logging.getLogger(__name__)

_TECHNIQUE_NAMES = ("int8", "bf16", "merge")


@dataclass(frozen=True)
class Techniques:
    """The approximations that an engine may use. The `exact` mode has none."""

    int8: bool = False
    bf16: bool = False
    reduction: TokenReduction = NO_REDUCTION
    are_named: bool = False  # the user listed them, so one that fails is an error and not a reason to fall back

    @property
    def is_lossy(self) -> bool:
        """Whether an engine may round more coarsely than float32."""
        return self.int8 or self.bf16


def select_techniques(
    mode: str, model: VisionPreTrainedModel, is_calibrated: bool, measured_reduction: TokenReduction | None
) -> Techniques:
    if mode == "exact":
        return Techniques()
    if mode == "fast":
        return Techniques(
            int8=is_calibrated or onnx_obstacle(model) is None,
            bf16=has_fast_bf16(model.device.type == "cpu"),
            reduction=_select_fast_reduction(model, measured_reduction),
        )
    return _parse_named_techniques(mode, model, is_calibrated)


def _select_fast_reduction(model: VisionPreTrainedModel, measured: TokenReduction | None) -> TokenReduction:
    if merging_obstacle(model) is not None:
        return NO_REDUCTION
    return measured or replace(DEFAULT_MERGING, min_patches=MIN_PATCHES_TO_REDUCE)


def _parse_named_techniques(mode: str, model: VisionPreTrainedModel, is_calibrated: bool) -> Techniques:
    names = {name.strip() for name in str(mode).split(",")}
    if not names.issubset(_TECHNIQUE_NAMES):
        known = ", ".join(_TECHNIQUE_NAMES)
        raise InputError(f"mode={mode!r} must be exact, fast, or some of {known} joined by commas")
    reduction = DEFAULT_MERGING if "merge" in names else NO_REDUCTION
    techniques = Techniques(int8="int8" in names, bf16="bf16" in names, reduction=reduction, are_named=True)
    if techniques.int8 and techniques.bf16:
        raise InputError("int8 and bf16 are two ways to compute the same products; choose one")
    if techniques.int8 and not is_calibrated:
        refuse_if_obstructed("int8", model, onnx_obstacle(model))
    if reduction.merges:
        refuse_if_obstructed("merge", model, merging_obstacle(model))
    if techniques.bf16 and not has_fast_bf16(model.device.type == "cpu"):
        logger.warning("This hardware emulates bf16, which is slower than float32.")
    return techniques


def refuse_if_obstructed(mode: str, model: VisionPreTrainedModel, obstacle: str | None) -> None:
    if obstacle is not None:
        raise InputError(f"{mode} does not apply to this {type(model).__name__}: {obstacle}")


def reads_whole_images(model: VisionPreTrainedModel) -> bool:
    """Whether the backbone is a ViT that the model shows every patch."""
    return isinstance(model.base_model, PatchViTModel) and not isinstance(model, PatchViTForMaskedImageModeling)


def has_vit_graph(model: VisionPreTrainedModel) -> bool:
    """Whether `vit_graph.py` can run the model's backbone where it is now."""
    return reads_whole_images(model) and onnx_obstacle(model) is None


def static_int8_obstacle(model: VisionPreTrainedModel) -> str | None:
    """Why this model cannot be quantized from calibration data, or None if it can."""
    if has_vit_graph(model):
        return None
    if model.main_input_name != "pixel_values" or model.base_model not in model._traced_parts():
        return f"{type(model).__name__} has no static int8"
    if model.device.type != "cpu":
        return f"static int8 runs on a CPU, and the model is on {model.device}"
    if any(has_hooks(child) for child in model.base_model.children()):
        return "the model has a forward hook, which only PyTorch can run"
    if not has_openvino():
        return "static int8 needs OpenVINO; install the package with its [openvino] extra"
    return None


def onnx_obstacle(model: VisionPreTrainedModel) -> str | None:
    """Why ONNX Runtime, which needs no calibration for int8, cannot run this model's blocks, or None if it can."""
    config = model.config
    if not isinstance(model.base_model, BackboneMixin):
        return static_int8_obstacle(model) or "only ViT and iGPT can do without calibration_data"
    if obstacle := blocks_obstacle(model):
        return obstacle
    if model.device.type != "cpu":
        return f"it runs on a CPU, and the model is on {model.device}"
    if isinstance(config, IGPTConfig):
        if not config.is_original and not isinstance(model, SamplingMixin):
            return "of an iGPT with neighbours or rotary positions, the int8 engine runs only the sampling"
        head_width = config.hidden_size // config.num_attention_heads
        required_multiple = 16 if config.rotary_base else 8
        if config.attention_window is None and head_width % required_multiple != 0:
            return "the int8 engine needs an iGPT's heads to be a multiple of 8 wide, or of 16 with rotary positions"
    return None


def merging_obstacle(model: VisionPreTrainedModel) -> str | None:
    """Why this model's tokens cannot be merged, or None if they can."""
    if not isinstance(model, PatchViTForImageClassification):
        return "it needs a ViT classifier, whose head has no use for where a patch is"
    return blocks_obstacle(model)


def blocks_obstacle(model: VisionPreTrainedModel) -> str | None:
    """Why the graphs cannot implement this model's blocks on any device, or None if they can."""
    backbone = model.base_model
    if len(backbone.blocks) == 0:
        return "it has no blocks"
    layer = find_unsupported_layer(backbone)
    if layer is not None:
        return f"its blocks have {layer}, which only PyTorch can run"
    if not supports_activation(model.config.hidden_act):
        return f"the engines have no {model.config.hidden_act} activation"
    return None
