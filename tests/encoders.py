"""transformers' encoders at a tiny size, with noise in every tensor, as the reference for loading them."""

import transformers as hf
from tiny import BLOCKS, scrambled

_SHAPE = {**BLOCKS, "image_size": 8, "patch_size": 4, "intermediate_size": 24}
_TEXT = {**BLOCKS, "intermediate_size": 8, "vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_TOWERS = {"vision_config": _SHAPE, "text_config": _TEXT, "num_labels": 3}
_NAFLEX = {**BLOCKS, "patch_size": 4, "num_patches": 4, "intermediate_size": 24}
_DECODER = {
    "decoder_hidden_size": 8,
    "decoder_num_hidden_layers": 2,
    "decoder_num_attention_heads": 2,
    "decoder_intermediate_size": 12,
}

ENCODERS = {
    "dinov2-giant": lambda: hf.Dinov2Model(hf.Dinov2Config(use_swiglu_ffn=True, **BLOCKS, image_size=8, patch_size=4)),
    "dinov3": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**_SHAPE)),
    "dinov3-plus": lambda: hf.DINOv3ViTModel(
        hf.DINOv3ViTConfig(use_gated_mlp=True, hidden_act="silu", num_register_tokens=4, **_SHAPE)
    ),
    "dinov3-7b": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(query_bias=False, value_bias=False, **_SHAPE)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(**_TOWERS)),
    "clip-tower": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**_SHAPE)),
    "clip-projected": lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**_SHAPE)),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(**_TOWERS)),
    "siglip-tower": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**_SHAPE)),
    "siglip-remainder": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**_SHAPE | {"image_size": 10})),
    "siglip2": lambda: hf.Siglip2Model(hf.Siglip2Config(**_TOWERS | {"vision_config": _NAFLEX})),
    "mae": lambda **fields: hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**_SHAPE, **_DECODER, **fields)),
    "deit": lambda: hf.DeiTModel(hf.DeiTConfig(**_SHAPE)),
}
CLASSIFIERS = {
    "clip": lambda: hf.CLIPForImageClassification(hf.CLIPConfig(**_TOWERS)),
    "siglip": lambda: hf.SiglipForImageClassification(hf.SiglipConfig(**_TOWERS)),
    "deit": lambda: hf.DeiTForImageClassification(hf.DeiTConfig(num_labels=3, **_SHAPE)),
    "deit-distilled": lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(num_labels=3, **_SHAPE)),
}


def saved_encoder(kind, original_names=True, **fields):
    stock = scrambled(ENCODERS[kind](**fields))
    stock.save_pretrained("stock", save_original_format=original_names)
    side = 10 if kind == "siglip-remainder" else 8
    hf.ViTImageProcessor(size={"height": side, "width": side}).save_pretrained("stock")
    return stock
