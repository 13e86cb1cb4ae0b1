"""Models and pictures small enough for tests."""

import numpy as np
import torch
from PIL import Image

from hf_vit_igpt import IGPTConfig, IGPTImageProcessor, PatchViTConfig, PatchViTImageProcessor

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
GREYS = [0, 60, 120, 180, 255]


def vit_config(**fields):
    return PatchViTConfig(**{**BLOCKS, "image_size": 8, "patch_size": 4, "num_labels": 3, **fields})


def igpt_config(**fields):
    return IGPTConfig(**{**BLOCKS, "image_size": 4, "num_colors": len(GREYS), "num_labels": 3, **fields})


def vit_processor():
    return PatchViTImageProcessor(size=8)


def igpt_processor():
    return IGPTImageProcessor(palette=GREYS, size=4)


@torch.no_grad()
def scrambled(model, std=0.2):
    """Noise in every tensor: fresh biases and norms are constants, which would hide a mix-up between them."""
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=std)
    return model.eval()


def noise_picture(height=8, width=8, seed=0, low=0, high=256):
    return Image.fromarray(np.random.default_rng(seed).integers(low, high, (height, width, 3), dtype=np.uint8))


def save_picture(path, picture=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or noise_picture()).save(path)
    return path


def write_class_folders(root, count, seed=0):
    for name, low in (("dark", 0), ("bright", 170)):
        for index in range(count):
            save_picture(root / name / f"{index}.png", noise_picture(seed=(seed, low, index), low=low, high=low + 80))
    return root


def write_masked_folders(root, count, seed=0):
    random = np.random.default_rng(seed)
    for index in range(count):
        mask = np.zeros((20, 24), dtype=np.uint8)
        top, left = random.integers(1, 10, 2)
        mask[top : top + 10, left : left + 12] = 1
        picture = (mask[..., None] * 180 + random.integers(0, 60, (20, 24, 3))).astype(np.uint8)
        mask[0] = 255
        save_picture(root / "images" / f"{index}.png", Image.fromarray(picture))
        save_picture(root / "masks" / f"{index}.png", Image.fromarray(mask))
    return root


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=atol)
