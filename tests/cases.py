"""Every model class, with a tiny config and a batch. A new class joins the contract suite by adding a line."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers as hf
from tiny import (
    bank_config,
    cvt_config,
    detr_config,
    detr_processor,
    gan_config,
    gan_processor,
    igpt_config,
    igpt_processor,
    ipt_config,
    reid_config,
    tnt_config,
    vit_config,
    vit_processor,
)

import hf_vit_igpt as ours


def images(size):
    return {"pixel_values": torch.randn(size, 3, 8, 8)}


def labelled_images(size):
    return {**images(size), "labels": torch.arange(size) % 3}


def masked_images(size):
    labels = (torch.arange(size) % 3)[:, None, None].repeat(1, 8, 8)
    labels[0, :5] = 255  # images differ in how much of them counts
    return {**images(size), "labels": labels}


def hidden_patches(size):
    return {**images(size), "noise": torch.rand(size, 4)}


def padded_images(size):
    return {**images(size), "pixel_mask": torch.ones(size, 8, 8, dtype=torch.bool)}


def boxed_images(size):
    """Two objects each: DETR's loss is a mean over a batch's boxes, so unequal counts would not accumulate exactly."""
    classes = (torch.arange(2 * size) % 3).view(size, 2, 1)
    return {**padded_images(size), "labels": torch.cat([classes, 0.3 + 0.4 * torch.rand(size, 2, 4)], dim=-1)}


def unpadded_boxed_images(size):
    batch = boxed_images(size)
    del batch["pixel_mask"]
    batch["labels"][0, 1, 0] = -100  # images differ in their number of objects
    return batch


def tiles(size):
    return {"pixel_values": torch.rand(size, 3, 2, 2).repeat_interleave(4, 2).repeat_interleave(4, 3)}


def enlarged_tiles(size):
    batch = tiles(size)
    return {**batch, "labels": torch.nn.functional.interpolate(batch["pixel_values"], scale_factor=2)}


def sightings(size):
    return {**images(size), "camera_ids": torch.arange(size) % 2, "labels": torch.arange(size) // 2 % 3}


def pixels(size):
    return {"input_ids": torch.randint(5, (size, 16))}


def labelled_pixels(size):
    return {**pixels(size), "labels": torch.arange(size) % 3}


def next_pixels(size):
    batch = pixels(size)
    return {**batch, "labels": batch["input_ids"]}


def next_colors(size):
    ids = 0x808080 + 0x010101 * torch.randint(2, (size, 1)).expand(-1, 16)  # flat, so that a model can overfit them
    ids = ids + torch.arange(16) % 2 * 0x030102
    return {"input_ids": ids, "labels": ids}


def hidden_pixels(size):
    return {**next_pixels(size), "bool_masked_pos": torch.arange(16) <= torch.arange(size)[:, None]}


def classed_pixels(size):
    return {**next_pixels(size), "class_ids": torch.arange(size) % 3}


@dataclass(frozen=True)
class Case:
    model_class: type
    auto_class: type
    batch: Callable[[int], dict]
    fields: dict = field(default_factory=dict)
    compares_images: bool = False  # so that its loss is no sum over a batch

    def __str__(self):
        return "-".join([self.model_class.__name__, *self.fields])

    @property
    def has_head(self):
        return self.auto_class is not hf.AutoModel

    def model(self):
        make_config, _ = TINY[self.model_class.config_class]
        return self.model_class(make_config(**self.fields))

    def processor(self):
        if self.fields.get("full_color"):
            return ours.IGPTImageProcessor(color_channels=3, size=4)
        _, make_processor = TINY[self.model_class.config_class]
        return make_processor()


TINY = {
    ours.PatchViTConfig: (vit_config, vit_processor),
    ours.IGPTConfig: (igpt_config, igpt_processor),
    ours.StagedCvTConfig: (cvt_config, vit_processor),
    ours.TNTConfig: (tnt_config, vit_processor),
    ours.QueryDETRConfig: (detr_config, detr_processor),
    ours.IPTConfig: (ipt_config, ours.IPTImageProcessor),
    ours.TransReIDConfig: (reid_config, vit_processor),
    ours.TransGANConfig: (gan_config, gan_processor),
    ours.PatchBankConfig: (bank_config, vit_processor),
}

_DINOV2_LIKE = {"layer_scale": 0.5, "num_register_tokens": 2, "pooling": "attention"}
_DINOV3_LIKE = {"rotary_base": 100.0, "gated_mlp": True, "qk_norm": True, "num_register_tokens": 1}
_SIGLIP_LIKE = {"class_token": False, "pooling": "map", "embedding_norm": True, "patch_bias": False}
_CONDITIONAL = {"class_conditional": True, "class_dropout": 0.0}
_WAVEFRONT = {"pixel_order": "wavefront", "rotary_base": 100.0}
_FULL_COLOR = {"full_color": True, "attention_window": 2, "num_stem_layers": 1, **_WAVEFRONT}
_NO_NOISE = {"detection_dropout": 0.0, "box_jitter": 0.0}
_UNET = {"segmentation_head": "unet", "segmentation_dropout": 0.0}
_JOINT = {"generative_loss_weight": 0.1, "pooling_grid": 2}
_CLASSIFIER, _SEGMENTER = hf.AutoModelForImageClassification, hf.AutoModelForSemanticSegmentation

CASES = [
    Case(ours.PatchViTModel, hf.AutoModel, images),
    Case(ours.PatchViTForImageClassification, _CLASSIFIER, labelled_images),
    Case(ours.PatchViTForImageClassification, _CLASSIFIER, labelled_images, _DINOV2_LIKE),
    Case(ours.PatchViTForImageClassification, _CLASSIFIER, labelled_images, _DINOV3_LIKE),
    Case(ours.PatchViTForImageClassification, _CLASSIFIER, labelled_images, _SIGLIP_LIKE),
    Case(ours.PatchViTForMaskedImageModeling, hf.AutoModelForMaskedImageModeling, hidden_patches),
    Case(ours.PatchViTForSemanticSegmentation, _SEGMENTER, masked_images),
    Case(ours.PatchViTForSemanticSegmentation, _SEGMENTER, masked_images, {"segmentation_head": "linear"}),
    Case(ours.PatchViTForSemanticSegmentation, _SEGMENTER, masked_images, _UNET),
    Case(ours.PatchViTForObjectDetection, hf.AutoModelForObjectDetection, unpadded_boxed_images, _NO_NOISE),
    Case(ours.IGPTModel, hf.AutoModel, pixels),
    Case(ours.IGPTForCausalImageModeling, hf.AutoModelForCausalLM, next_pixels),
    Case(ours.IGPTForCausalImageModeling, hf.AutoModelForCausalLM, classed_pixels, _CONDITIONAL),
    Case(ours.IGPTForMaskedImageModeling, hf.AutoModelForMaskedImageModeling, hidden_pixels),
    Case(ours.IGPTForCausalImageModeling, hf.AutoModelForCausalLM, next_pixels, _WAVEFRONT),
    Case(ours.IGPTForMaskedImageModeling, hf.AutoModelForMaskedImageModeling, hidden_pixels, _WAVEFRONT),
    Case(ours.IGPTForCausalImageModeling, hf.AutoModelForCausalLM, next_colors, _FULL_COLOR),
    Case(ours.IGPTForImageClassification, _CLASSIFIER, labelled_pixels),
    Case(ours.IGPTForImageClassification, _CLASSIFIER, labelled_pixels, _JOINT),
    Case(ours.StagedCvTModel, hf.AutoModel, images),
    Case(ours.StagedCvTForImageClassification, _CLASSIFIER, labelled_images),
    Case(ours.TNTModel, hf.AutoModel, images),
    Case(ours.TNTForImageClassification, _CLASSIFIER, labelled_images),
    Case(ours.QueryDETRModel, hf.AutoModel, padded_images),
    Case(ours.QueryDETRForObjectDetection, hf.AutoModelForObjectDetection, boxed_images),
    Case(ours.IPTModel, hf.AutoModel, tiles),
    Case(ours.IPTForImageRestoration, hf.AutoModelForImageToImage, enlarged_tiles),
    Case(ours.TransReIDModel, hf.AutoModel, images),
    Case(ours.TransReIDForReidentification, _CLASSIFIER, sightings, compares_images=True),
    Case(ours.TransGANModel, hf.AutoModel, images),
    Case(ours.PatchBankForAnomalyDetection, hf.AutoModel, images),
]


def as_rows(batch):
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def main_output(outputs):
    return next(outputs[name] for name in ("logits", "reconstruction", "last_hidden_state") if name in outputs)
