"""From a mode such as `fast` to the techniques that it stands for, and why a technique may not apply to a model."""

import logging
from dataclasses import dataclass
from math import prod

from ..convert.to_openvino import has_openvino
from ..hardware import has_fast_bf16
from ..models.backbone import BackboneMixin
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.igpt_config import IGPTConfig
from ..models.igpt_sampling import SamplingMixin
from ..models.vit_classification import PatchViTForImageClassification
from .graph_layers import supports_activation
from .guarding import find_unsupported_layer, has_hooks

logger = logging.getLogger(__name__)

_TECHNIQUE_NAMES = ("int8", "bf16", "merge")
_MIN_PATCHES_TO_MERGE = 196  # with fewer, too few are alike for `fast` to merge them unasked


@dataclass(frozen=True)
class Techniques:
    """The approximations to use. The `exact` mode has none."""

    int8: bool = False
    bf16: bool = False
    merge: bool = False
    are_named: bool = False  # the user listed them, so one that fails is an error and not a reason to fall back

    @property
    def names(self) -> list[str]:
        return [name for name in _TECHNIQUE_NAMES if getattr(self, name)]


def select_techniques(mode: str, model: VisionPreTrainedModel, is_calibrated: bool) -> Techniques:
    if mode == "exact":
        return Techniques()
    if mode == "fast":
        return _select_fast_techniques(model, is_calibrated)
    return _parse_named_techniques(mode, model, is_calibrated)


def _select_fast_techniques(model: VisionPreTrainedModel, is_calibrated: bool) -> Techniques:
    int8 = is_calibrated or onnx_obstacle(model) is None
    bf16 = not int8 and has_fast_bf16(model.device.type == "cpu")
    merge = merging_obstacle(model) is None and prod(model.base_model.embeddings.native_grid) >= _MIN_PATCHES_TO_MERGE
    techniques = Techniques(int8=int8, bf16=bf16, merge=merge)
    if techniques.names:
        logger.info(f"The fast mode uses {' and '.join(techniques.names)} here.")
    return techniques


def _parse_named_techniques(mode: str, model: VisionPreTrainedModel, is_calibrated: bool) -> Techniques:
    names = {name.strip() for name in str(mode).split(",")}
    if not names.issubset(_TECHNIQUE_NAMES):
        known = ", ".join(_TECHNIQUE_NAMES)
        raise InputError(f"mode={mode!r} must be exact, fast, or some of {known} joined by commas")
    techniques = Techniques(int8="int8" in names, bf16="bf16" in names, merge="merge" in names, are_named=True)
    if techniques.int8 and techniques.bf16:
        raise InputError("int8 and bf16 are two ways to compute the same products; choose one")
    if techniques.int8 and not is_calibrated:
        refuse_if_obstructed("int8", model, onnx_obstacle(model))
    if techniques.merge:
        refuse_if_obstructed("merge", model, merging_obstacle(model))
    if techniques.bf16 and not has_fast_bf16(model.device.type == "cpu"):
        logger.warning("This hardware emulates bf16, which is slower than float32.")
    return techniques


def refuse_if_obstructed(mode: str, model: VisionPreTrainedModel, obstacle: str | None) -> None:
    if obstacle is not None:
        raise InputError(f"{mode} does not apply to this {type(model).__name__}: {obstacle}")


def static_int8_obstacle(model: VisionPreTrainedModel) -> str | None:
    """Why OpenVINO cannot quantize this model from calibration data, or None if it can."""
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
    """Why ONNX Runtime, the engine of dynamic int8, cannot run this model's blocks, or None if it can."""
    config = model.config
    if not isinstance(model.base_model, BackboneMixin):
        return static_int8_obstacle(model) or "only ViT and iGPT can do without calibration_data"
    if obstacle := _blocks_obstacle(model):
        return obstacle
    if model.device.type != "cpu":
        return f"it runs on a CPU, and the model is on {model.device}"
    if not supports_activation(config.hidden_act):
        return f"the int8 engine has no {config.hidden_act} activation"
    if isinstance(config, IGPTConfig):
        if not config.is_original and not isinstance(model, SamplingMixin):
            return "of an iGPT with neighbours or rotary positions, the int8 engine runs only the sampling"
        head_width = config.hidden_size // config.num_attention_heads
        required_multiple = 16 if config.rotary_base else 8
        if head_width % required_multiple != 0:
            return "the int8 engine needs an iGPT's heads to be a multiple of 8 wide, or of 16 with rotary positions"
    return None


def merging_obstacle(model: VisionPreTrainedModel) -> str | None:
    """Why this model's tokens cannot be merged, or None if they can."""
    if not isinstance(model, PatchViTForImageClassification):
        return "it needs a ViT classifier, whose head has no use for where a patch is"
    return _blocks_obstacle(model)


def _blocks_obstacle(model: VisionPreTrainedModel) -> str | None:
    layer = find_unsupported_layer(model.base_model)
    return None if layer is None else f"its blocks have {layer}, which only PyTorch can run"
