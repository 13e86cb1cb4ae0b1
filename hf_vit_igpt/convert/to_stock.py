"""Our models as transformers' own ViT, DINOv2 or ImageGPT, in the layouts of the published checkpoints."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file

from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt import IGPTModel
from ..models.igpt_heads import IGPTForCausalImageModeling
from ..models.image_files import LUMA
from ..models.vit import PatchViTModel
from ..models.vit_classification import PatchViTForImageClassification
from ..models.vit_sources import SAME_FIELDS
from .checking import checked_difference, trial_inputs
from .state_dicts import StateDict, renamed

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


def _refuse(stock: str, features: dict[str, Any]) -> None:
    if present := [feature for feature, is_present in features.items() if is_present]:
        raise InputError(f"transformers' {stock} cannot represent {present[0]}; share the model as it is, or as ONNX")


def _fields_beyond_stock(config: Any) -> dict[str, bool]:
    return {f"{name}={getattr(config, name)}": True for name in config.fields_beyond_stock}


def _with_split_qkv(tensors: StateDict) -> StateDict:
    split = {name: value for name, value in tensors.items() if ".qkv." not in name}
    for name in tensors.keys() - split.keys():
        for part, value in zip(("query", "key", "value"), tensors[name].chunk(3), strict=True):
            split[name.replace(".qkv.", f".attention.{part}.")] = value
    return renamed(split, _SHARED_NAMES)


def _vit(model: VisionPreTrainedModel) -> tuple[Any, StateDict]:
    config, tensors = model.config, _with_split_qkv(model.state_dict())
    has_head = model.base_model is not model
    _refuse(
        "ViT",
        {
            **_fields_beyond_stock(config),
            "attention pooling": has_head and config.pooling == "attention",
            "norm_after_pooling": has_head and config.norm_after_pooling and config.pooling != "cls",
        },
    )
    fields = {name: getattr(config, name) for name in (*SAME_FIELDS, "id2label", "label2id", "problem_type")}
    if config.num_channels == 1:  # pipelines make every image RGB, so the filters take its brightness
        (name,) = [name for name in tensors if name.endswith("projection.weight")]
        tensors[name], fields["num_channels"] = tensors[name] * torch.tensor(LUMA)[:, None, None], 3
    reads_patches = has_head and config.pooling != "cls"
    if config.layer_scale is None and not config.num_register_tokens and not reads_patches:
        if not has_head:  # without these, the stock pooler would be random on every load
            tensors["pooler.dense.weight"] = torch.eye(config.hidden_size)
            tensors["pooler.dense.bias"] = torch.zeros(config.hidden_size)
        return hf.ViTConfig(intermediate_size=config.intermediate_size, **fields), renamed(tensors, _VIT_NAMES)

    # DINOv2 has room for the rest: missing scales are ones, and the half of its head that we lack is zeros.
    width, (height, image_width) = config.hidden_size, height_and_width(config.image_size)
    _refuse(
        "DINOv2, which layer scale, registers and mean pooling need,",
        {
            f"an oblong image_size of {height}x{image_width}": height != image_width,
            "an intermediate_size that is no multiple of hidden_size": config.intermediate_size % width,
        },
    )
    prefix = "vit." * has_head
    tensors[f"{prefix}embeddings.mask_token"] = torch.zeros(1, width)
    for layer in range(config.num_hidden_layers):
        for scale in ("scale1", "scale2"):
            tensors.setdefault(f"{prefix}encoder.layer.{layer}.{scale}.weight", torch.ones(width))
    if has_head and config.pooling != "cls_mean":
        padding = (0, width) if config.pooling == "cls" else (width, 0)
        tensors["classifier.weight"] = torch.nn.functional.pad(tensors["classifier.weight"], padding)
    fields.update(image_size=height, mlp_ratio=config.intermediate_size // width)
    if config.num_register_tokens:
        stock = hf.Dinov2WithRegistersConfig(num_register_tokens=config.num_register_tokens, **fields)
    else:
        stock = hf.Dinov2Config(**fields)
    return stock, renamed(tensors, (*_DINOV2_NAMES, (r"^vit\.", f"{stock.model_type}.")))


def _vit_processor(processor: VisionImageProcessor) -> Any:
    if processor.do_center_crop and processor.round_crop:
        logger.warning("transformers rounds an odd crop margin down, so some crops will move by one pixel.")
    if processor.num_channels == 1:
        processor = processor.replace(num_channels=3)
    settings = {
        name: value
        for name, value in vars(processor).items()
        if name.startswith(("do_", "image_", "resample", "rescale_factor"))
    }
    stock_class = hf.BitImageProcessor if processor.do_center_crop else hf.ViTImageProcessor
    sizes = {"size": processor.size} | ({"crop_size": processor.crop_size} if processor.do_center_crop else {})
    return stock_class(**settings, **sizes, do_convert_rgb=processor.num_channels == 3)


def _image_gpt(model: VisionPreTrainedModel) -> tuple[Any, StateDict]:
    config = model.config
    _refuse(
        "ImageGPT",
        {"the masked objective": not model.base_model.is_causal, "class_conditional": config.class_conditional}
        | _fields_beyond_stock(config),
    )
    tensors = renamed(model.state_dict(), _IMAGE_GPT_NAMES)
    for name in [name for name in tensors if ".c_" in name and name.endswith(".weight")]:
        tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(tensors[name])))
        tensors[name] = tensors[name].T  # ImageGPT stores (inputs, outputs)
    stock = hf.ImageGPTConfig(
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
    return stock, tensors


def _image_gpt_processor(processor: VisionImageProcessor) -> Any:
    clusters = torch.tensor(processor.palette, dtype=torch.float64).expand(-1, 3) / 127.5 - 1
    settings = {"size": processor.size, "resample": processor.resample, "do_convert_rgb": True}
    return hf.ImageGPTImageProcessor(clusters=clusters.tolist(), **settings)


_EXPORTS = {
    PatchViTModel: (hf.AutoModel, _vit, _vit_processor),
    PatchViTForImageClassification: (hf.AutoModelForImageClassification, _vit, _vit_processor),
    IGPTModel: (hf.AutoModel, _image_gpt, _image_gpt_processor),
    IGPTForCausalImageModeling: (hf.ImageGPTForCausalImageModeling, _image_gpt, _image_gpt_processor),
}


@torch.no_grad()
def to_stock(model: VisionPreTrainedModel, processor: VisionImageProcessor, folder: Path) -> dict[str, Any]:
    is_known_family = any(model.config_class is known.config_class for known in _EXPORTS)
    obstacle = f"the head of {type(model).__name__}" if is_known_family else f"a {type(model).__name__}"
    _refuse("ViT or ImageGPT", {obstacle: type(model) not in _EXPORTS})
    stock_class, translate, translate_processor = _EXPORTS[type(model)]
    config, tensors = translate(model)
    tensors = {name: value for name, value in tensors.items() if not name.startswith("ood_detector.")}
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, folder / "model.safetensors")
    config.save_pretrained(folder)
    translate_processor(processor).save_pretrained(folder)

    inputs = trial_inputs(model, processor, 2)
    original = model(**inputs)[0]
    if "input_ids" in inputs:  # ImageGPT leaves the start token and the shift to its user
        inputs["input_ids"] = torch.nn.functional.pad(inputs["input_ids"], (1, -1), value=config.vocab_size - 1)
    else:
        inputs["pixel_values"] = inputs["pixel_values"].expand(-1, config.num_channels, -1, -1)
    stock = stock_class.from_pretrained(folder)
    difference = checked_difference(stock(**inputs)[0], original)
    config.architectures = [type(stock).__name__]
    config.save_pretrained(folder)
    return {"class": type(stock).__name__, "largest_difference": difference}
