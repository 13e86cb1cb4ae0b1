"""Our models as transformers' own ViT, DINOv2 or ImageGPT, in the layouts of the published checkpoints."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers as hf
from safetensors.torch import save_file
from torch.nn import functional as F

from ..models.base_config import VisionConfig, height_and_width
from ..models.base_model import FITTED_PARTS, VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt import IGPTModel
from ..models.igpt_heads import IGPTForCausalImageModeling
from ..models.image_files import LUMA
from ..models.vit import PatchViTModel
from ..models.vit_classification import PatchViTForImageClassification
from ..models.vit_sources import SAME_FIELDS
from .checking import checked_difference, trial_inputs
from .state_dicts import StateDict, rename_tensors

logger = logging.getLogger(__name__)

_SHARED_NAMES = (
    (r"\bblocks\.", "encoder.layer."),
    (r"\.patchify\.", ".patch_embeddings.projection."),
    (r"\.class_token$", ".cls_token"),
    (r"\.positions$", ".position_embeddings"),
    (r"\.attention\.out\.", ".attention.output.dense."),
    (r"\bnorm\.", "layernorm."),
)
_VIT_NAMES = (
    (r"\.norm1\.", ".layernorm_before."),
    (r"\.norm2\.", ".layernorm_after."),
    (r"\.mlp\.fc1\.", ".intermediate.dense."),
    (r"\.mlp\.fc2\.", ".output.dense."),
)
_DINOV2_NAMES = ((r"\.scale(\d)\.weight", r".layer_scale\1.lambda1"),)
_IMAGE_GPT_NAMES = (
    (r"^igpt\.", "transformer."),
    (r"\bblocks\.", "h."),
    (r"\bembeddings\.colors\.", "wte."),
    (r"\bembeddings\.positions\.", "wpe."),
    (r"\.norm(\d)\.", r".ln_\1."),
    (r"\bnorm\.", "ln_f."),
    (r"\.attention\.qkv\.", ".attn.c_attn."),
    (r"\.attention\.out\.", ".attn.c_proj."),
    (r"\.mlp\.fc1\.", ".mlp.c_fc."),
    (r"\.mlp\.fc2\.", ".mlp.c_proj."),
)


def _refuse(stock_name: str, feature: str) -> NoReturn:
    raise InputError(f"transformers' {stock_name} cannot represent {feature}; share the model as it is, or as ONNX")


def _check_fields(stock_name: str, config: VisionConfig) -> None:
    for name in config.fields_beyond_stock:
        _refuse(stock_name, f"{name}={getattr(config, name)}")


def _split_qkv(tensors: StateDict) -> StateDict:
    split = {}
    for name, tensor in tensors.items():
        if ".qkv." in name:
            for part, chunk in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                split[name.replace(".qkv.", f".attention.{part}.")] = chunk
        else:
            split[name] = tensor
    return split


def _convert_vit(model: VisionPreTrainedModel) -> tuple[hf.PreTrainedConfig, StateDict]:
    """To a stock ViT where that can represent the model, and otherwise to a stock DINOv2."""
    config = model.config
    has_head = model.base_model is not model
    head_reads_patches = has_head and config.pooling != "cls"
    _check_fields("ViT", config)
    if has_head and config.pooling == "attention":
        _refuse("ViT", "attention pooling")
    if head_reads_patches and config.norm_after_pooling:
        _refuse("ViT", "norm_after_pooling")

    tensors = rename_tensors(_split_qkv(model.state_dict()), _SHARED_NAMES)
    fields = {name: getattr(config, name) for name in (*SAME_FIELDS, "id2label", "label2id", "problem_type")}
    if has_head and config.target_std is not None:  # the stock head gives the targets' own units itself
        tensors["classifier.weight"] = tensors["classifier.weight"] * torch.tensor(config.target_std)[:, None]
        tensors["classifier.bias"] = config.to_target_units(tensors["classifier.bias"])
    if config.num_channels == 1:  # pipelines make every image RGB, so the filters take its brightness
        (name,) = [name for name in tensors if name.endswith("projection.weight")]
        tensors[name] = tensors[name] * torch.tensor(LUMA)[:, None, None]
        fields["num_channels"] = 3
    if config.layer_scale is not None or config.num_register_tokens or head_reads_patches:
        return _convert_to_dinov2(config, tensors, fields, has_head)
    if not has_head:  # without these, the stock pooler would be random on every load
        tensors["pooler.dense.weight"] = torch.eye(config.hidden_size)
        tensors["pooler.dense.bias"] = torch.zeros(config.hidden_size)
    return hf.ViTConfig(intermediate_size=config.intermediate_size, **fields), rename_tensors(tensors, _VIT_NAMES)


def _convert_to_dinov2(
    config: VisionConfig, tensors: StateDict, fields: dict[str, Any], has_head: bool
) -> tuple[hf.PreTrainedConfig, StateDict]:
    """Layer scales that the model lacks become ones, and the half of DINOv2's head that it lacks becomes zeros."""
    stock_name = "DINOv2, which layer scale, registers and mean pooling need,"
    width = config.hidden_size
    image_height, image_width = height_and_width(config.image_size)
    if image_height != image_width:
        _refuse(stock_name, f"an oblong image_size of {image_height}x{image_width}")
    if config.intermediate_size % width != 0:
        _refuse(stock_name, "an intermediate_size that is no multiple of hidden_size")

    prefix = "vit." if has_head else ""
    tensors[f"{prefix}embeddings.mask_token"] = torch.zeros(1, width)
    for layer in range(config.num_hidden_layers):
        for scale in ("scale1", "scale2"):
            tensors.setdefault(f"{prefix}encoder.layer.{layer}.{scale}.weight", torch.ones(width))
    if has_head and config.pooling != "cls_mean":  # DINOv2's head reads the class token, and then the patches' mean
        padding = (0, width) if config.pooling == "cls" else (width, 0)
        tensors["classifier.weight"] = F.pad(tensors["classifier.weight"], padding)

    fields = fields | {"image_size": image_height, "mlp_ratio": config.intermediate_size // width}
    if config.num_register_tokens:
        stock_config = hf.Dinov2WithRegistersConfig(num_register_tokens=config.num_register_tokens, **fields)
    else:
        stock_config = hf.Dinov2Config(**fields)
    return stock_config, rename_tensors(tensors, (*_DINOV2_NAMES, (r"^vit\.", f"{stock_config.model_type}.")))


def _convert_vit_processor(processor: VisionImageProcessor) -> hf.BaseImageProcessor:
    if processor.do_center_crop and processor.round_crop:
        logger.warning("transformers rounds an odd crop margin down, so some crops will move by one pixel.")
    if processor.num_channels == 1:
        processor = processor.replace(num_channels=3)
    settings = {
        name: value
        for name, value in vars(processor).items()
        if name.startswith(("do_", "image_", "resample", "rescale_factor"))
    }
    settings["size"] = processor.size
    settings["do_convert_rgb"] = processor.num_channels == 3
    if processor.do_center_crop:  # transformers' ViT processor cannot crop
        return hf.BitImageProcessor(**settings, crop_size=processor.crop_size)
    return hf.ViTImageProcessor(**settings)


def _convert_igpt(model: VisionPreTrainedModel) -> tuple[hf.PreTrainedConfig, StateDict]:
    config = model.config
    if not model.base_model.is_causal:
        _refuse("ImageGPT", "the masked objective")
    if config.class_conditional:
        _refuse("ImageGPT", "class_conditional")
    _check_fields("ImageGPT", config)
    tensors = rename_tensors(model.state_dict(), _IMAGE_GPT_NAMES)
    for name, weight in list(tensors.items()):
        if ".c_" in name and name.endswith(".weight"):  # ImageGPT's `Conv1D` is (inputs, outputs), and has a bias
            tensors[name] = weight.T
            tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(weight)))
    stock_config = hf.ImageGPTConfig(
        vocab_size=config.num_colors + 1,
        n_positions=config.num_pixels,
        n_embd=config.hidden_size,
        n_layer=config.num_hidden_layers,
        n_head=config.num_attention_heads,
        n_inner=config.intermediate_size,
        activation_function=config.hidden_act,
        layer_norm_epsilon=config.layer_norm_eps,
        resid_pdrop=config.hidden_dropout_prob,
        attn_pdrop=config.attention_probs_dropout_prob,
        embd_pdrop=0.0,
    )
    return stock_config, tensors


def _convert_igpt_processor(processor: VisionImageProcessor) -> hf.BaseImageProcessor:
    if processor.has_alpha:
        _refuse("ImageGPT", "a palette with transparency")
    palette = torch.tensor(processor.palette, dtype=torch.float64).expand(-1, 3)
    clusters = palette / 127.5 - 1
    return hf.ImageGPTImageProcessor(
        clusters=clusters.tolist(), size=processor.size, resample=processor.resample, do_convert_rgb=True
    )


@dataclass(frozen=True)
class _Conversion:
    stock_class: Any  # has `from_pretrained`
    convert_model: Callable[[VisionPreTrainedModel], tuple[hf.PreTrainedConfig, StateDict]]
    convert_processor: Callable[[VisionImageProcessor], hf.BaseImageProcessor]


_CONVERSIONS = {
    PatchViTModel: _Conversion(hf.AutoModel, _convert_vit, _convert_vit_processor),
    PatchViTForImageClassification: _Conversion(
        hf.AutoModelForImageClassification, _convert_vit, _convert_vit_processor
    ),
    IGPTModel: _Conversion(hf.AutoModel, _convert_igpt, _convert_igpt_processor),
    IGPTForCausalImageModeling: _Conversion(hf.ImageGPTForCausalImageModeling, _convert_igpt, _convert_igpt_processor),
}


def _find_conversion(model: VisionPreTrainedModel) -> _Conversion:
    if type(model) in _CONVERSIONS:
        return _CONVERSIONS[type(model)]
    if any(model.config_class is known.config_class for known in _CONVERSIONS):
        _refuse("ViT or ImageGPT", f"the head of {type(model).__name__}")
    _refuse("ViT or ImageGPT", f"a {type(model).__name__}")


@torch.no_grad()
def to_stock(model: VisionPreTrainedModel, processor: VisionImageProcessor, folder: Path) -> dict[str, Any]:
    """Write a checkpoint that transformers loads without this package, and compare the two models."""
    conversion = _find_conversion(model)
    if processor.pixel_ranges:
        _refuse("image processors", "the pixel_ranges of a model for 16-bit or float images")
    config, tensors = conversion.convert_model(model)
    config.save_pretrained(folder)
    conversion.convert_processor(processor).save_pretrained(folder)
    kept_names = [name for name in tensors if name.partition(".")[0] not in FITTED_PARTS]
    tensors = {name: tensors[name].contiguous().clone() for name in kept_names}
    save_file(tensors, folder / "model.safetensors")
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors ignores the umask

    stock = conversion.stock_class.from_pretrained(folder)
    inputs = trial_inputs(model, processor, batch_size=2)
    expected = model(**inputs)[0]
    if "input_ids" in inputs:  # ImageGPT leaves the start token and the shift to its user
        inputs["input_ids"] = F.pad(inputs["input_ids"], (1, -1), value=config.vocab_size - 1)
    else:
        inputs["pixel_values"] = inputs["pixel_values"].expand(-1, config.num_channels, -1, -1)
    difference = checked_difference(stock(**inputs)[0], expected)
    config.architectures = [type(stock).__name__]
    config.save_pretrained(folder)
    return {"class": type(stock).__name__, "largest_difference": difference}
