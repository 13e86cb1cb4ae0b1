"""DINOv3, CLIP, SigLIP, MAE and DeiT, against transformers' own classes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from encoders import CLASSIFIERS, ENCODERS, saved_encoder
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from tiny import BLOCKS, noise_image, scrambled
from transformers.models.siglip2.image_processing_siglip2 import convert_image_to_patches

from hf_vit_igpt import (
    InputError,
    PatchViTForImageClassification,
    PatchViTForMaskedImageModeling,
    PatchViTForSemanticSegmentation,
    PatchViTImageProcessor,
    PatchViTModel,
    Predictor,
    TransReIDForReidentification,
    explain,
    export,
    optimize,
    probe,
    train,
)

DISTINCT = ["dinov3-plus", "clip", "siglip-remainder"]


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def stock_outputs(kind, stock, pixels):
    tower, options = getattr(stock, "vision_model", getattr(stock, "vit", stock)), {"output_hidden_states": True}
    rows, columns = (side // 4 for side in pixels.shape[-2:])
    if kind == "siglip2":
        patches = torch.stack([convert_image_to_patches(image, 4) for image in pixels])
        return tower(patches, torch.ones(patches.shape[:2]), torch.tensor([[rows, columns]] * len(pixels)), **options)
    if kind == "mae":
        tower.config.mask_ratio, options["noise"] = 0.0, torch.arange(rows * columns).expand(len(pixels), -1)
    return tower(pixels, **options, **({} if "dino" in kind else {"interpolate_pos_encoding": True}))


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize("original_names", [True, False])
def test_hidden_states_and_pooled_output(kind, original_names):
    stock, model = saved_encoder(kind, original_names), PatchViTModel.from_pretrained("stock")
    model.save_pretrained("ours")
    reloaded = PatchViTModel.from_pretrained("ours")
    for size in ((model.config.image_size,) * 2, (12, 20), (4, 16)):
        pixels = torch.randn(2, 3, *size)
        expected, found = stock_outputs(kind, stock, pixels), model(pixels, output_hidden_states=True)
        assert_near(found.last_hidden_state, expected.last_hidden_state)
        assert_near(found.hidden_states[:2], expected.hidden_states[:2])
        assert_near(found.pooler_output, expected[0][:, 0] if kind in ("mae", "deit") else expected.pooler_output)
        assert_near(model.features(pixels, form="pooled")[0], found.pooler_output)
        assert_near(reloaded(pixels).pooler_output, found.pooler_output)


@pytest.mark.parametrize("kind", ["dinov2-giant", "dinov3-plus", "dinov3-7b", "clip", "siglip-remainder", "siglip2"])
def test_each_kind_of_layer_gives_the_same_when_optimized(kind):
    saved_encoder(kind)
    model, pixels = PatchViTModel.from_pretrained("stock"), torch.randn(2, 3, 12, 20)
    assert_near(optimize(model)(pixels).pooler_output, model(pixels).pooler_output)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_classifiers_keep_their_heads(kind):
    stock, pixels = scrambled(CLASSIFIERS[kind]()), torch.randn(2, 3, 8, 8)
    stock.save_pretrained("stock")
    model = PatchViTForImageClassification.from_pretrained("stock")
    for each in (model, optimize(model)):
        assert_near(each(pixels).logits, stock(pixels).logits)
    assert not model.untrained_keys
    assert PatchViTForImageClassification.from_pretrained("stock", num_labels=5).untrained_keys


def test_rotary_positions_follow_the_patches_that_are_kept():
    saved_encoder("dinov3-plus")
    model, pixels = PatchViTModel.from_pretrained("stock"), torch.randn(2, 3, 12, 8)
    shuffled = torch.stack([torch.randperm(6) for _ in pixels])
    assert_near(model(pixels, kept_patches=shuffled).pooler_output, model(pixels).pooler_output)


@pytest.mark.parametrize("kind", ["dinov3", "clip", "siglip", "deit"])
@pytest.mark.parametrize("fault", ["missing", "extra"])
def test_a_damaged_checkpoint_is_refused(kind, fault):
    saved_encoder(kind)
    tensors = load_file("stock/model.safetensors")
    name = max(name for name in tensors if ".1." in name and "text" not in name)
    tensors |= {name.replace(".1.", ".7."): tensors[name].clone()} if fault == "extra" else {}
    save_file(
        {key: value for key, value in tensors.items() if key != name or fault == "extra"}, "stock/model.safetensors"
    )
    with pytest.raises(InputError, match="does not match its config"):
        PatchViTModel.from_pretrained("stock")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (hf.DINOv3ViTConfig(mlp_bias=False), "mlp_bias=False"),
        (hf.DeiTConfig(patch_size=[4, 8]), "oblong patches"),
        (hf.BeitConfig(**BLOCKS), "'beit' model"),
        (hf.CLIPTextConfig(), "'clip_text_model' model"),
    ],
    ids=["biases", "patches", "beit", "text"],
)
def test_what_cannot_be_represented_is_refused_by_name(config, message):
    config.save_pretrained("stock")
    with pytest.raises(InputError, match=message):
        PatchViTModel.from_pretrained("stock")


@pytest.mark.parametrize(
    ("family", "saved"),
    [
        ("CLIP", {"feature_extractor_type": "CLIPFeatureExtractor", "size": 24, "crop_size": 24}),
        ("DeiT", {"feature_extractor_type": "DeiTFeatureExtractor", "size": 32, "crop_size": 24}),
        ("CLIP", None),
        ("Siglip", None),
        ("DINOv3ViT", None),
    ],
)
def test_each_has_its_own_preprocessing(family, saved):
    stock_class, photos = getattr(hf, f"{family}ImageProcessor"), [noise_image(50, 81), noise_image(300, 240)]
    stock_class().save_pretrained("stock")
    if saved:  # as the oldest files on the Hub are
        Path("stock/preprocessor_config.json").write_text(json.dumps(saved))
    PatchViTImageProcessor.from_pretrained("stock").save_pretrained("ours")
    found, expected = PatchViTImageProcessor.from_pretrained("ours"), stock_class.from_pretrained("stock")
    assert_near(*(each(photos, return_tensors="pt")["pixel_values"] for each in (found, expected)))


def test_naflex_is_read_at_the_square_of_its_patch_budget():
    stock, photo = hf.Siglip2ImageProcessor(patch_size=4, max_num_patches=9), noise_image(40, 40)
    stock.save_pretrained("stock")
    (found,) = PatchViTImageProcessor.from_pretrained("stock")(photo)["pixel_values"]
    assert_near(convert_image_to_patches(found, 4), stock(photo, return_tensors="pt")["pixel_values"][0])


@pytest.mark.parametrize("kind", DISTINCT)
@pytest.mark.parametrize(
    ("model_class", "labels"),
    [
        (PatchViTForSemanticSegmentation, torch.zeros(4, 10, 10, dtype=torch.long)),
        (TransReIDForReidentification, torch.tensor([0, 0, 1, 1])),
        (PatchViTForMaskedImageModeling, None),
    ],
    ids=["segmentation", "reid", "masked-patch"],
)
def test_every_head_trains_from_them(kind, model_class, labels):
    saved_encoder(kind)
    model = model_class.from_pretrained("stock").train()
    side = model.config.image_size
    model(torch.randn(4, 3, side, side), labels=labels).loss.backward()
    assert model.get_input_embeddings().weight.grad.norm() > 0
    assert model.skips_parameters or all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("kind", DISTINCT)
@pytest.mark.slow
def test_a_classifier_made_from_them_can_be_used_everywhere(kind, shades):
    saved_encoder(kind)
    run = train("classification", shades, model="stock", max_steps=15, learning_rate=5e-3)
    assert run.scores["test"]["accuracy"] > 0.9
    assert explain(run, noise_image()).heat.shape == (2, 2)
    assert export(run, "graph")["largest_difference"] < 1e-4
    assert Predictor(run, optimize="fast")(shades / "test/dark/0.png").label == "dark"
    with pytest.raises(InputError, match="cannot represent"):
        export(run, "back", to="transformers")


def test_the_other_commands_start_from_an_encoder_without_a_class_token_or_whole_patches(shades, boxes, market):
    saved_encoder("siglip-remainder")
    quick = {"model": "stock", "max_steps": 2}
    assert probe("stock", shades)["accuracy"] > 0.9
    assert Predictor(train("segmentation", boxes, **quick))(noise_image(9, 7)).mask.shape == (9, 7)
    assert np.isfinite(Predictor(train("reid", market, **quick)).embed([noise_image()])).all()
    assert train("masked-patch", shades, **quick).scores["test"]["masked_mse"] > 0


@pytest.mark.parametrize("norm_pix_loss", [False, True])
def test_the_masked_autoencoder_has_transformers_loss(norm_pix_loss):
    stock = saved_encoder("mae", norm_pix_loss=norm_pix_loss, mask_ratio=0.5)
    model, pixels, noise = (
        PatchViTForMaskedImageModeling.from_pretrained("stock"),
        torch.randn(3, 3, 8, 8),
        torch.rand(3, 4),
    )
    expected = stock(pixels, noise=noise)
    for found in (model(pixels, noise=noise), model(pixels, expected.mask.bool())):
        assert_near((found.loss, found.logits, found.mask.float()), (expected.loss, expected.logits, expected.mask))
    assert not model.untrained_keys
    rebuilt, hidden = model.rebuild(pixels, found)
    assert torch.equal(stock.patchify(hidden.expand_as(pixels)).all(-1), found.mask)
    if not norm_pix_loss:
        assert_near(rebuilt, stock.unpatchify(expected.logits).where(hidden, pixels))
    assert_near(model(pixels + hidden * 5, noise=noise).logits, found.logits)


@pytest.mark.download
@torch.no_grad()
def test_the_published_masked_autoencoder():
    name, photos = "facebook/vit-mae-base", [photo.copy() for photo in load_sample_images().images]
    pixels = PatchViTImageProcessor.from_pretrained(name)(photos)["pixel_values"]
    assert_near(pixels, hf.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")["pixel_values"])
    noise = torch.rand(2, 196)
    found, expected = (
        kind.from_pretrained(name)(pixels, noise=noise)
        for kind in (PatchViTForMaskedImageModeling, hf.ViTMAEForPreTraining)
    )
    assert_near((found.loss, found.logits), (expected.loss, expected.logits))
