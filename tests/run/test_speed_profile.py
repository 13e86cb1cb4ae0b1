"""A run saves what `fast` needs: the ranges of the activations, and a reduction of the tokens that does no harm."""

import logging

import pytest
import torch
from rounding import assert_only_rounded
from tiny import scrambled, vit_config

from hf_vit_igpt import PatchViTForImageClassification, PatchViTImageProcessor, optimize
from hf_vit_igpt.speed.profiling import read_speed_profile
from hf_vit_igpt.speed.reduction import NO_REDUCTION
from hf_vit_igpt.tasks.base.held_out import Predictions
from hf_vit_igpt.tasks.image_level.token_reduction import (
    choose_token_reduction,
    estimate_accuracy_loss,
    estimate_label_loss,
)


def test_a_trained_model_runs_in_static_int8_with_no_calibration_data(fine_tuned, shades, caplog):
    model = PatchViTForImageClassification.from_pretrained(fine_tuned)
    inputs = PatchViTImageProcessor.from_pretrained(fine_tuned)(sorted(shades.rglob("*.png"))[::5])
    with caplog.at_level(logging.INFO, "hf_vit_igpt"):
        fast = optimize(model, "int8")
    assert "static int8" in caplog.text
    assert_only_rounded(fast(**inputs).logits, lambda: model(**inputs).logits, "int8")


def test_a_profile_is_ignored_once_the_weights_have_changed(fine_tuned):
    model = PatchViTForImageClassification.from_pretrained(fine_tuned)
    assert read_speed_profile(model) is not None
    model.vit.blocks[0].mlp.fc1.weight.data *= 2
    assert read_speed_profile(model) is None


def choose_for(images, margin, threshold=0.0):
    torch.manual_seed(0)
    config = vit_config(image_size=32, num_hidden_layers=4, pooling="cls_mean")
    model = scrambled(PatchViTForImageClassification(config), 0.5)
    with torch.no_grad():  # the detector spans these images' features, so any change lowers their similarity
        directions = torch.linalg.qr(model.vit(images).pooler_output.T).Q.T
    model.set_ood_detector(directions, threshold)
    outputs = margin * torch.randn(200, 3).sign() * torch.tensor([1.0, 2, 3])
    held_out = Predictions(outputs=outputs, labels=outputs.argmax(1), similarities=torch.full((200,), 0.5))
    return choose_token_reduction(model, images.split(1), held_out)


def test_the_reduction_depends_on_how_near_the_held_out_images_are_to_a_decision():
    noise = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert choose_for(noise, margin=1000).side_percent == 62
    assert choose_for(noise, margin=0.2).side_percent == 100
    assert choose_for(noise, margin=1000, threshold=0.5) == NO_REDUCTION  # any drop would make an image unfamiliar


def test_estimated_losses_agree_with_a_simulation_of_calibrated_models():
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 4)
    noisy = logits + 0.7 * torch.randn_like(logits)

    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    loss = (logits.argmax(1) == labels).float().mean() - (noisy.argmax(1) == labels).float().mean()
    assert estimate_accuracy_loss(logits[:200], noisy[:200], logits[:2000]) == pytest.approx(float(loss), rel=0.3)
    assert estimate_accuracy_loss(logits[:200], logits[:200] / 3, logits[:2000]) == pytest.approx(0, abs=1e-6)

    is_present = torch.bernoulli(logits.sigmoid()).bool()
    more_mistakes = ((noisy > 0) != is_present).sum() - ((logits > 0) != is_present).sum()
    estimate = estimate_label_loss(logits[:200], noisy[:200], logits[:2000])
    assert estimate == pytest.approx(float(more_mistakes / is_present.sum()), rel=0.3)
