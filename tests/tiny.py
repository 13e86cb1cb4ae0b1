"""Models and images small enough for tests."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

from hf_vit_igpt import (
    IGPTConfig,
    IGPTImageProcessor,
    IPTConfig,
    PatchBankConfig,
    PatchViTConfig,
    PatchViTImageProcessor,
    QueryDETRConfig,
    QueryDETRImageProcessor,
    StagedCvTConfig,
    TNTConfig,
    TransGANConfig,
    TransGANImageProcessor,
    TransReIDConfig,
)

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
IPT = {"image_size": 8, "patch_size": 2, "num_features": 8, "intermediate_size": 16}
GREYS = [0, 60, 120, 180, 255]


def vit_config(**fields):
    return PatchViTConfig(**{**BLOCKS, "image_size": 8, "patch_size": 4, "num_labels": 3, **fields})


def igpt_config(**fields):
    return IGPTConfig(**{**BLOCKS, "image_size": 4, "num_colors": len(GREYS), "num_labels": 3, **fields})


def cvt_config(**fields):
    stages = {"hidden_sizes": [8, 16], "depths": [1, 1], "stage_heads": [1, 2], "key_strides": [2, 1]}
    patches = {"patch_sizes": [3, 3], "patch_strides": [2, 2], "patch_paddings": [1, 1]}
    return StagedCvTConfig(**{**stages, **patches, "image_size": 8, "drop_path_rate": 0.0, "num_labels": 3, **fields})


def tnt_config(**fields):
    words = {"inner_hidden_size": 8, "num_inner_heads": 2, "word_stride": 2}
    return TNTConfig(**{**BLOCKS, **words, "image_size": 8, "patch_size": 4, "num_labels": 3, **fields})


def detr_config(**fields):
    resnet = {"resnet_block": "basic", "resnet_stem_size": 8, "resnet_sizes": [16], "resnet_depths": [1]}
    others = {"num_decoder_layers": 2, "intermediate_size": 32, "num_queries": 4, "image_size": 8, "num_labels": 3}
    return QueryDETRConfig(
        **{**BLOCKS, **resnet, **others, "num_frozen_stages": 0, "hidden_dropout_prob": 0.0, **fields}
    )


def ipt_config(**fields):
    sizes = {"num_features": 2, "patch_size": 2, "num_hidden_layers": 2, "num_decoder_layers": 1, "image_size": 8}
    return IPTConfig(**{**sizes, "num_attention_heads": 2, "restorations": ["sr2"], **fields})


def reid_config(**fields):
    patches = {"image_size": 8, "patch_size": 4, "patch_stride": 2, "num_jigsaw_groups": 2}
    return TransReIDConfig(**{**BLOCKS, **patches, "cameras": ["1", "2"], "num_labels": 3, **fields})


def bank_config(**fields):
    return PatchBankConfig(**{**BLOCKS, "image_size": 8, "patch_size": 4, "bank_size": 6, **fields})


GAN = {
    "image_size": 8,
    "latent_size": 4,
    "num_attention_heads": 2,
    "generator_sizes": [16, 4],
    "generator_depths": [1, 1],
    "generator_windows": [0, 4],
    "discriminator_sizes": [8, 16],
    "discriminator_depths": [1, 0],
    "patch_size": 2,
}


def gan_config(**fields):
    return TransGANConfig(**{**GAN, **fields})


def gan_processor():
    return TransGANImageProcessor(size=8)


def detr_processor():
    return QueryDETRImageProcessor(size=8)


def vit_processor():
    return PatchViTImageProcessor(size=8)


def igpt_processor():
    return IGPTImageProcessor(palette=GREYS, size=4)


@torch.no_grad()
def scrambled(model, std=0.2):
    """Noise in every tensor: fresh biases and norms are constants, which would hide a mix-up between them."""
    for name, parameter in model.named_parameters():
        # These layers are wide even in a tiny model, and no norm follows them, so full noise would give huge outputs.
        is_wide = name.startswith(("unet.", "proposer.")) and parameter.ndim > 1
        parameter.add_(torch.randn_like(parameter), alpha=std / 10 if is_wide else std)
    return model.eval()


def noise_image(height=8, width=8, seed=0, low=0, high=256):
    return Image.fromarray(np.random.default_rng(seed).integers(low, high, (height, width, 3), dtype=np.uint8))


def save_image(path, image=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or noise_image()).save(path)
    return path


def write_class_folders(root, count, seed=0):
    for name, low in (("dark", 0), ("bright", 170)):
        for index in range(count):
            save_image(root / name / f"{index}.png", noise_image(seed=(seed, low, index), low=low, high=low + 80))
    return root


def write_backbone(folder):
    """A stand-in for DINOv2 that is wide and large enough to get the defaults of a published ViT."""
    torch.manual_seed(0)
    shape = {"hidden_size": 132, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1}
    Dinov2Model(Dinov2Config(**shape, image_size=224, patch_size=56)).save_pretrained(folder)
    BitImageProcessor(size={"shortest_edge": 256}, crop_size={"height": 224, "width": 224}).save_pretrained(folder)
    return folder


def write_masked_folders(root, count, seed=0):
    random = np.random.default_rng(seed)
    for index in range(count):
        mask = np.zeros((20, 24), dtype=np.uint8)
        top, left = random.integers(1, 10, 2)
        mask[top : top + 10, left : left + 12] = 1
        image = (mask[..., None] * 180 + random.integers(0, 60, (20, 24, 3))).astype(np.uint8)
        mask[0] = 255
        save_image(root / "images" / f"{index}.png", Image.fromarray(image))
        save_image(root / "masks" / f"{index}.png", Image.fromarray(mask))
    return root


def write_yolo_folders(root, split, count, seed=0):
    """48x64 images. The first of every six is empty; each other holds a square of 24 pixels in its left or right."""
    random = np.random.default_rng(seed)
    (root / "labels" / split).mkdir(parents=True)
    (root / "classes.txt").write_text("red\ngreen\n")
    for index in range(count):
        image, line = random.integers(0, 40, (48, 64, 3), dtype=np.uint8), ""
        if index % 6:
            top, left, color = 12, random.choice([4, 36]), index % 2
            image[top : top + 24, left : left + 24, color] = 255
            line = f"{color} {(left + 12) / 64} {(top + 12) / 48} {24 / 64} {24 / 48}"
        save_image(root / "images" / split / f"{index}.png", Image.fromarray(image))
        (root / "labels" / split / f"{index}.txt").write_text(line)
    return root


def write_market_folders(root):
    """Identities differ in their colour. 1 to 6 are trained on, and 7 to 9 are searched for."""
    colors = np.random.default_rng(0).integers(0, 200, (10, 3), dtype=np.uint8)
    for identity in range(1, 10):
        for index in range(6):
            folder = "bounding_box_train" if identity < 7 else "bounding_box_test" if index else "query"
            image = colors[identity] + np.asarray(noise_image(seed=(identity, index), high=50))
            name = f"{identity:04d}_c{1 + index % 2}s1_{index:06d}_00.png"
            save_image(root / folder / name, Image.fromarray(image))
    return root


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=atol)


def assert_same_scores(found, expected):
    for name, value in expected.items():
        assert found[name] == (value if isinstance(value, str) else pytest.approx(value, rel=1e-5, abs=1e-6)), name


def striped_part(seed, defect=None):
    """A part of 32x48 pixels under some noise. `defect` is the top left corner of a red spot of 8x8."""
    pixels = np.random.default_rng(seed).normal(110, 6, (32, 48, 3))
    pixels[::4] += 80
    mask = np.zeros((32, 48), np.uint8)
    if defect is not None:
        top, left = defect
        mask[top : top + 8, left : left + 8] = 255
        pixels[mask > 0] = (230, 20, 20)
    return Image.fromarray(pixels.astype(np.uint8)), Image.fromarray(mask)


def write_mvtec_folders(root):
    for index in range(12):
        save_image(root / "train" / "good" / f"{index:03}.png", striped_part(index)[0])
    for index in range(4):
        save_image(root / "test" / "good" / f"{index:03}.png", striped_part(20 + index)[0])
        image, mask = striped_part(30 + index, defect=(8 * index, 32 - 8 * index))
        save_image(root / "test" / "spot" / f"{index:03}.png", image)
        save_image(root / "ground_truth" / "spot" / f"{index:03}_mask.png", mask)
    return root


def smooth_image(seed, size=(33, 26)):
    return noise_image(4, 4, seed).resize(size, Image.Resampling.BICUBIC)
