"""transformers' own models as the reference: with noise in every tensor, and then the published files."""

import numpy as np
import pytest
import torch
import transformers as hf
from tiny import BLOCKS, noise_image, scrambled

from hf_vit_igpt import (
    IGPTForCausalImageModeling,
    IGPTForImageClassification,
    IGPTImageProcessor,
    IGPTModel,
    PatchViTForImageClassification,
    PatchViTImageProcessor,
    PatchViTModel,
)

SHAPE = {**BLOCKS, "image_size": 8, "patch_size": 4, "id2label": {0: "a", 1: "b", 2: "c"}}
VIT_CONFIGS = {
    "vit": lambda: hf.ViTConfig(intermediate_size=24, **SHAPE),
    "dinov2": lambda: hf.Dinov2Config(**SHAPE),
    "registers": lambda: hf.Dinov2WithRegistersConfig(num_register_tokens=2, **SHAPE),
}


@pytest.mark.parametrize("kind", VIT_CONFIGS)
@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("size", [(8, 8), (12, 20)])
def test_vit_classifiers(kind, original_names, size):
    stock = scrambled(hf.AutoModelForImageClassification.from_config(VIT_CONFIGS[kind]()))
    stock.save_pretrained("stock", save_original_format=original_names)
    model, pixels = PatchViTForImageClassification.from_pretrained("stock"), torch.randn(2, 3, *size)
    expected = stock(pixels, **({"interpolate_pos_encoding": True} if kind == "vit" else {})).logits
    torch.testing.assert_close(model(pixels).logits, expected, atol=1e-4, rtol=0)
    assert model.config.class_names == ["a", "b", "c"]
    assert not model.untrained_keys


@pytest.mark.parametrize("kind", VIT_CONFIGS)
def test_headless_vits(kind):
    stock, pixels = scrambled(hf.AutoModel.from_config(VIT_CONFIGS[kind]())), torch.randn(2, 3, 8, 8)
    stock.save_pretrained("stock")
    classifier = PatchViTForImageClassification.from_pretrained("stock", num_labels=5)
    for backbone in (PatchViTModel.from_pretrained("stock"), classifier.vit):
        torch.testing.assert_close(backbone(pixels)[0], stock(pixels)[0], atol=1e-4, rtol=0)
    assert classifier.untrained_keys == {"classifier.weight", "classifier.bias"}


@pytest.fixture
def image_gpt():
    """The head width is a square, as older releases of transformers round its root down."""
    config = hf.ImageGPTConfig(n_embd=32, n_layer=2, n_head=2, n_positions=16, vocab_size=513)
    stock = scrambled(hf.ImageGPTForCausalImageModeling(config))
    stock.save_pretrained("stock")
    return stock


def with_start(ids):
    return torch.cat([torch.full((len(ids), 1), 512), ids[:, :-1]], dim=1)


def test_image_gpt_logits(image_gpt):
    ids = torch.randint(512, (2, 16))
    logits = IGPTForCausalImageModeling.from_pretrained("stock")(ids).logits
    torch.testing.assert_close(logits, image_gpt(with_start(ids)).logits, atol=1e-4, rtol=0)


def test_image_gpt_as_a_backbone(image_gpt):
    ids = torch.randint(512, (2, 16))
    expected = image_gpt.transformer(with_start(ids))[0]
    image_gpt.transformer.save_pretrained("bare")
    for folder in ("stock", "bare"):
        for backbone in (IGPTModel.from_pretrained(folder), IGPTForImageClassification.from_pretrained(folder).igpt):
            torch.testing.assert_close(backbone(ids)[0], expected, atol=1e-4, rtol=0)


def test_image_gpt_tokens():
    clusters = np.random.default_rng(0).uniform(-1, 1, (512, 3))
    stock = hf.ImageGPTImageProcessor(clusters=clusters.tolist(), size={"height": 32, "width": 32})
    stock.save_pretrained("stock")
    photos = [noise_image(32, 32), noise_image(50, 70, seed=1)]
    ours = IGPTImageProcessor.from_pretrained("stock")(photos, return_tensors="pt")
    assert torch.equal(ours["input_ids"], stock(photos, return_tensors="pt")["input_ids"])


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "model_class", "stock_class"),
    [
        ("google/vit-base-patch16-224", PatchViTForImageClassification, hf.AutoModelForImageClassification),
        ("facebook/dinov2-small", PatchViTModel, hf.AutoModel),
    ],
)
@torch.no_grad()
def test_published_checkpoints(name, model_class, stock_class):
    from sklearn.datasets import load_sample_images

    photos = [photo.copy() for photo in load_sample_images().images]
    inputs = PatchViTImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    stock_inputs = hf.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    torch.testing.assert_close(inputs["pixel_values"], stock_inputs["pixel_values"], atol=1e-5, rtol=0)
    model, stock = model_class.from_pretrained(name), stock_class.from_pretrained(name)
    torch.testing.assert_close(model(**inputs)[0], stock(**inputs)[0], atol=1e-4, rtol=0)
    assert model.config.id2label == stock.config.id2label
