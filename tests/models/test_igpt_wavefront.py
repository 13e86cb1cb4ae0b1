"""Neighbour embeddings, rotary positions, the wavefront order, guidance and Muon."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from rounding import assert_only_rounded
from scipy.stats import chisquare
from tiny import BLOCKS, assert_same_weights, igpt_config, noise_image, save_image, scrambled
from torch.nn import functional as F

from hf_vit_igpt import (
    IGPTForCausalImageModeling,
    IGPTForMaskedImageModeling,
    InputError,
    Predictor,
    explain,
    optimize,
    probe,
    train,
)
from hf_vit_igpt.models.igpt_choosers import ColorChooser
from hf_vit_igpt.speed.guarding import decode_known_images
from hf_vit_igpt.training.optimizer import MuonAndAdamW

VARIANTS = {
    "rotary": {"rotary_base": 100.0},
    "neighbours": {"neighbour_embeddings": True, "rotary_base": 100.0},
    "wavefront": {"pixel_order": "wavefront"},
    "all": {"pixel_order": "wavefront", "rotary_base": 100.0},
}
WINDOWS = {**VARIANTS["all"], "attention_window": 2}
every_variant = pytest.mark.parametrize("variant", VARIANTS)
SMALL = {"model": "igpt-wave-nano", **BLOCKS, "num_colors": 6, "max_steps": 20, "eval_steps": 10}


def model_of(variant, size=(3, 5), std=0.3, **fields):
    config = igpt_config(
        **{**VARIANTS, "windows": WINDOWS}.get(variant, {}), image_size=list(size), hidden_size=32, **fields
    )
    return scrambled(IGPTForCausalImageModeling(config), std).requires_grad_(False)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def turns_of(model):
    rows, columns = np.indices(model.config.image_size).reshape(2, -1)
    return torch.tensor(2 * rows + columns if model.config.pixel_order == "wavefront" else np.arange(len(rows)))


@every_variant
@pytest.mark.parametrize("size", [(2, 4), (4, 2), (1, 3), (3, 1)], ids=str)
def test_probabilities_sum_to_one_and_samples_follow_them(variant, size):
    model, count = model_of(variant, size, 0.12, num_colors=2), size[0] * size[1]
    images = torch.cartesian_prod(*[torch.arange(2)] * count)
    expected = (-F.cross_entropy(model(images).logits.mT, images, reduction="none").sum(1)).double().exp()
    assert float(expected.sum()) == pytest.approx(1, abs=1e-5)
    numbers = model.sample(8000, generator=seeded()) @ 2 ** torch.arange(count).flip(0)
    found, wanted, is_common = (
        numbers.bincount(minlength=len(images)),
        8000 * expected / expected.sum(),
        expected > 1e-3,
    )
    pooled = [torch.cat([each[is_common], each[~is_common].sum()[None] + 1]) for each in (found, wanted)]
    assert chisquare(*pooled).pvalue > 1e-4


@every_variant
def test_a_pixel_reaches_every_later_turn_and_no_other(variant):
    model, pixels = model_of(variant), torch.randint(5, (1, 15))
    changed = (pixels + torch.eye(15, dtype=torch.long)) % 5
    reaches = (model(changed).logits - model(pixels).logits).abs().amax(-1) > 1e-5  # (pixel, position)
    is_later = turns_of(model)[:, None] < turns_of(model)
    assert not (reaches & ~is_later).any()
    assert torch.equal(reaches, is_later) or variant == "neighbours"  # no row starts beside the last's end


def sample_plainly(model, prefix, class_ids, guidance_scale):
    """No cache: the whole image is read again at every turn."""
    pixels, choose = F.pad(prefix, (0, 15 - prefix.shape[1])), ColorChooser(generator=seeded())
    for turn in turns_of(model).unique():
        if (new := (turns_of(model) == turn) & (torch.arange(15) >= prefix.shape[1])).any():
            with_class, without = (
                model(pixels, class_ids=each).logits[:, new].log_softmax(-1) for each in (class_ids, None)
            )
            pixels[:, new] = choose(without + guidance_scale * (with_class - without))
    return pixels


@pytest.mark.parametrize("variant", ["original", "windows", *VARIANTS])
@pytest.mark.parametrize(("num_kept", "guidance_scale"), [(0, 1), (7, 1), (15, 1), (0, 3), (5, 0.5)])
def test_every_sampler_gives_the_plain_twins_images(variant, num_kept, guidance_scale, caplog):
    model, prefix, class_ids = (
        model_of(variant, class_conditional=True),
        torch.randint(5, (3, num_kept)),
        torch.arange(3),
    )
    expected = sample_plainly(model, prefix, class_ids, guidance_scale)
    optimized = optimize(model)
    assert not caplog.text
    for each in (model, optimized):
        found = each.sample(3, prefix=prefix, class_ids=class_ids, guidance_scale=guidance_scale, generator=seeded())
        assert torch.equal(found, expected)
    assert torch.equal(expected[:, :num_kept], prefix)


@pytest.mark.parametrize("mode", ["int8", "bf16"])
@pytest.mark.parametrize("variant", ["original", "all", "windows"])
def test_fast_decoding_gives_nearly_the_models_hidden_states(variant, mode):
    model, pixels = model_of(variant, std=0.1), torch.randint(5, (3, 15))
    decoded, positions = decode_known_images(optimize(model, mode), pixels)
    assert_only_rounded(model.igpt.norm(decoded), lambda: model.igpt(pixels).last_hidden_state[:, positions], mode)


@every_variant
def test_generate_is_sampling_or_says_what_it_cannot_do(variant):
    model, prefix = model_of(variant), torch.randint(5, (2, 3))
    assert torch.equal(model.generate(prefix, do_sample=False), model.sample(2, prefix=prefix, temperature=0))
    assert model.generate(prefix, max_new_tokens=2, num_return_sequences=2, top_k=3).shape == (4, 5)
    if variant != "rotary":
        for call, message in (
            (lambda: model.generate(num_beams=2), "num_beams"),
            (lambda: model(prefix, use_cache=True), "cache"),
        ):
            with pytest.raises(InputError, match=message):
                call()


@pytest.mark.parametrize("width", [16, 24, 48])
def test_heads_of_any_width_sample_the_same_when_optimized(width):
    model = scrambled(IGPTForCausalImageModeling(igpt_config(**VARIANTS["all"], hidden_size=width)))
    assert torch.equal(*(each.sample(2, generator=seeded()) for each in (model, optimize(model))))


def test_guidance_needs_a_class():
    with pytest.raises(InputError, match="needs a class"):
        model_of("all", class_conditional=True).sample(guidance_scale=2)


def test_a_hidden_pixel_leaks_through_no_neighbour():
    model = scrambled(IGPTForMaskedImageModeling(igpt_config(**VARIANTS["all"], image_size=[3, 5])))
    pixels, hidden = torch.randint(5, (4, 15)), torch.rand(4, 15) < 0.4
    logits = model(pixels, bool_masked_pos=hidden).logits
    assert torch.equal(model((pixels + hidden) % 5, bool_masked_pos=hidden).logits, logits)
    assert not torch.allclose(model((pixels + ~hidden) % 5, bool_masked_pos=hidden).logits, logits)


def test_the_joint_optimiser_steps_as_pytorchs_two_do(monkeypatch):
    monkeypatch.setattr("hf_vit_igpt.training.optimizer.has_fast_bf16", lambda on_cpu: True)  # PyTorch's is in bf16
    layers = [torch.nn.Linear(4, 3)]
    layers.append(copy.deepcopy(layers[0]))
    joint = MuonAndAdamW(torch.optim.AdamW(layers[0].parameters(), 0.1, weight_decay=0.2), {layers[0].weight})
    muon = torch.optim.Muon([layers[1].weight], 0.1, 0.2, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([layers[1].bias], 0.1, weight_decay=0.2)
    for _ in range(3):
        for layer in layers:
            layer.zero_grad()
            layer(torch.eye(4)).square().sum().backward()
        joint.step(), muon.step(), adamw.step()
    assert_same_weights(*layers)


@pytest.mark.parametrize("task", ["next-pixel", "masked-pixel"])
@pytest.mark.slow
def test_a_run_with_muon_resumes_exactly_and_serves_as_a_backbone(task, shades):
    whole = train(task, shades, "whole", **SMALL, layer_decay=0.9)
    resumed = train(task, shades, "resumed", **SMALL, layer_decay=0.9, resume_from_checkpoint="whole/checkpoint-10")
    assert_same_weights(resumed.model, whole.model)
    assert "momentum_buffer" in str(torch.load("whole/checkpoint-10/optimizer.pt")["state"])
    assert probe(whole, shades)["accuracy"] == 1
    assert train("classification", shades, model=whole, max_steps=20).scores["test"]["accuracy"] == 1


@pytest.mark.parametrize("fixture", ["next_pixel_model", "masked_pixel_model"])
def test_explain_shows_the_pixel_that_was_edited(fixture, request):
    predictor, pixels = Predictor(request.getfixturevalue(fixture)), np.array(noise_image(high=80))
    pixels[5, 6] = 240
    explanation = explain(predictor, pixels, "surprise.png")
    assert np.unravel_index(explanation.heat.argmax(), (8, 8)) == (5, 6)
    assert explanation.heat.mean() == pytest.approx(predictor(pixels).nats_per_pixel, abs=1e-5)


def test_an_animation_has_a_frame_for_each_diagonal_and_ends_in_the_sheet(cli, shades):
    train("next-pixel", shades, "run", **SMALL, class_conditional=True, lr_scheduler_type="polynomial")
    cli("sample", "run", "--output", "sheet.png", "--animation", "sheet.gif", "--guidance_scale", 2)
    with Image.open("sheet.gif") as animation:
        assert animation.n_frames == 2 * 7 + 8
        animation.seek(animation.n_frames - 1)
        np.testing.assert_allclose(np.array(animation.convert("RGB"), int), Image.open("sheet.png"), atol=4)
    cli("sample", "run", "--output", "ends.png", "--animation", "ends.gif", "--complete", save_image(Path("a.png")))
    assert Image.open("ends.gif").n_frames == 2 * 3 + 8
