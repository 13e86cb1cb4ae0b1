"""The mixture of logistics, attention within windows, and images of any size."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chisquare, logistic
from tiny import BLOCKS, igpt_config, noise_image, scrambled
from transformers import pipeline

from hf_vit_igpt import (
    IGPTForCausalImageModeling,
    IGPTForMaskedImageModeling,
    IGPTImageProcessor,
    InputError,
    Predictor,
    evaluate,
    explain,
    optimize,
    probe,
    sample,
    train,
)
from hf_vit_igpt.models.igpt_choosers import ColorChooser, MixtureChooser
from hf_vit_igpt.models.igpt_likelihood import nats_in_tiles, pixel_nats
from hf_vit_igpt.models.igpt_mixture import Mixture
from hf_vit_igpt.models.igpt_order import decoding_steps

WINDOWS = {"pixel_order": "wavefront", "rotary_base": 100.0, "attention_window": 4}


def model_of(std=0.1, **fields):
    config = igpt_config(**{"full_color": True, "hidden_size": 32, "num_mixture_components": 2, **WINDOWS, **fields})
    return scrambled(IGPTForCausalImageModeling(config), std).requires_grad_(False)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def one_pixels_logits(prediction, weight_logits, offsets, log_scales, couplings):
    parts = [prediction, weight_logits, offsets, log_scales, couplings]
    return torch.cat([torch.tensor(part, dtype=torch.float32).flatten() for part in parts])[None, None]


def probabilities(config, logits, ids):
    return Mixture.from_logits(config, logits.expand(1, len(ids), -1)).log_probabilities(ids[None])[0].double().exp()


def test_a_grey_pixel_has_scipys_probabilities():
    config = igpt_config(full_color=True, color_channels=1, num_mixture_components=2)
    logits = one_pixels_logits([240], [0, 1], [0.5, -3], [0, 3.5], [])
    edges = np.concatenate([[-np.inf], np.arange(255) + 0.5, [np.inf]])
    narrow = np.diff(logistic.cdf(edges, 240.5, 1))
    wide = np.diff(logistic.cdf(edges, 240 - 3 * math.exp(3.5), math.exp(3.5)))
    expected = (narrow + math.e * wide) / (1 + math.e)
    np.testing.assert_allclose(probabilities(config, logits, torch.arange(256)), expected, rtol=1e-4)


def test_the_probabilities_of_all_colours_of_a_pixel_sum_to_one():
    model = model_of(0.3, num_mixture_components=1)
    logits = model(torch.randint(2**24, (1, 16), generator=seeded())).logits[:, 9:10]
    total = sum(probabilities(model.config, logits, ids).sum() for ids in torch.arange(2**24).split(2**15))
    assert float(total) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("num_channels", [1, 3, 4])
def test_samples_follow_the_probabilities_even_at_the_ends_of_the_range(num_channels):
    config = igpt_config(full_color=True, color_channels=num_channels, num_mixture_components=2)
    random = np.random.default_rng(0)
    logits = one_pixels_logits(
        prediction=[0.7, 254.2, 100, 255][:num_channels],
        weight_logits=[0, 1],
        offsets=random.normal(size=(num_channels, 2)),
        log_scales=random.uniform(-1.2, -0.2, (num_channels, 2)),
        couplings=random.normal(size=(math.comb(num_channels, 2), 2)),
    )
    drawn = MixtureChooser(config, ColorChooser(generator=seeded()))(logits.expand(1, 20_000, -1))
    ids, counts = drawn.unique(return_counts=True)
    expected = 20_000 * probabilities(config, logits, ids)
    is_common = expected > 20
    pooled = [torch.cat([each[is_common], 20_001 - each[is_common].sum()[None]]) for each in (counts, expected)]
    assert is_common.sum() >= 4
    assert chisquare(*pooled).pvalue > 1e-4


@pytest.mark.parametrize("fields", [{}, {"pixel_order": "raster"}, {"attention_window": None}], ids=str)
def test_no_pixel_affects_its_own_decoding_step_or_an_earlier_one(fields):
    model = model_of(image_size=[5, 7], **fields)
    pixels = torch.randint(2**23, (1, 35))
    changed = pixels + 0x404040 * torch.eye(35, dtype=torch.long)
    reaches = (model(changed).logits - model(pixels).logits).abs().amax(-1) > 1e-3  # (pixel, position)
    steps = decoding_steps(model.config, torch.arange(35), (5, 7))
    assert not (reaches & (steps[:, None] >= steps)).any()
    assert reaches[:-1].any(1).all()


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({}, (7, 18)),  # wide enough that the cache uses its slots again
        ({"color_channels": 1, "attention_window": 3}, (5, 11)),
        ({"pixel_order": "raster", "rotary_base": None, "color_channels": 4}, (6, 3)),
        ({"attention_window": None}, (4, 4)),
        ({"full_color": False}, (5, 14)),
    ],
    ids=str,
)
@pytest.mark.parametrize("back_end", ["PyTorch", "ONNX Runtime"])
def test_cached_sampling_has_the_logits_of_the_full_forward_pass(fields, size, back_end, caplog):
    model = model_of(class_conditional=True, **fields)
    sampler = optimize(model) if back_end == "ONNX Runtime" else model
    stepped = []
    with sampler.lm_head.register_forward_hook(lambda _, inputs, logits: stepped.append(logits)):
        ids = sampler.sample(2, image_size=size, class_ids=torch.tensor([0, 2]), generator=seeded())
    whole = model(ids, image_sizes=size, class_ids=torch.tensor([0, 2])).logits
    order = decoding_steps(model.config, torch.arange(ids.shape[1]), size).argsort(stable=True)
    torch.testing.assert_close(torch.cat(stepped, dim=1), whole[:, order], atol=1e-3, rtol=1e-4)
    assert not caplog.text


def test_a_prefix_is_kept_and_temperature_narrows_the_samples():
    model = model_of(0.02)
    prefix = torch.full((1, 8), 0x808080)
    cold, mild, warm = (model.sample(8, prefix=prefix, temperature=each, generator=seeded()) for each in (0, 0.3, 1))
    assert (warm[:, :8] == prefix).all()
    assert len(cold.unique(dim=0)) == 1
    assert 0 < (mild[:, 8:] >> 16).float().std() < (warm[:, 8:] >> 16).float().std() / 2
    assert torch.equal(model.generate(prefix, do_sample=False), cold[:1])


@pytest.mark.parametrize(
    "option",
    [{"top_k": 5}, {"top_p": 0.9}, {"num_beams": 2}, {"repetition_penalty": 1.2}, {"guidance_scale": 2}],
    ids=str,
)
def test_generate_refuses_an_option_without_a_meaning_by_name(option):
    with pytest.raises(InputError, match=next(iter(option))):
        model_of().generate(**option)


@pytest.mark.parametrize("fields", [{}, {"attention_window": 3, "num_hidden_layers": 3}], ids=str)
def test_a_large_image_scores_the_same_in_tiles(fields, monkeypatch):
    monkeypatch.setattr("hf_vit_igpt.models.igpt_likelihood._TILE_SIDE", 16)
    model = model_of(0.3, **fields)
    ids = torch.randint(2**24, (1, 37 * 42))
    whole = pixel_nats(model.config, model(ids, image_sizes=(37, 42)).logits, ids)
    torch.testing.assert_close(nats_in_tiles(model, ids, (37, 42)), whole, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_the_processor_loses_nothing(mode):
    pixels = np.random.default_rng(0).integers(1, 256, (5, 9, len(mode)), np.uint8)
    image = Image.fromarray(pixels.squeeze())
    processor = IGPTImageProcessor(color_channels=len(mode), do_resize=False)
    inputs = processor(image, return_tensors="pt")
    assert inputs["input_ids"][0, 0] == int.from_bytes(pixels[0, 0].tobytes())
    (decoded,) = processor.decode(inputs["input_ids"], inputs["image_sizes"][0])
    assert (decoded.mode, decoded.tobytes()) == (mode, image.tobytes())


def test_what_full_colour_lacks_is_refused(shades):
    with pytest.raises(InputError, match="causal objective only"):
        IGPTForMaskedImageModeling(igpt_config(full_color=True))
    with pytest.raises(InputError, match="need attention_window"):
        model_of(attention_window=None).sample(image_size=9)
    with pytest.raises(InputError, match="num_colors would do nothing"):
        train("next-pixel", shades, full_color=True, num_colors=8)


def test_a_run_in_full_colour_serves_every_command(shades):
    schedule = {"max_steps": 30, "eval_steps": 30, "learning_rate": 2e-2}
    run = train("next-pixel", shades, "run", full_color=True, class_conditional=True, **schedule, **BLOCKS)
    assert run.scores["test"]["bits_per_dim"] == pytest.approx(run.scores["test"]["bits_per_pixel"] / 3)
    assert run.scores["test"]["bits_per_dim"] < 8

    predictor = Predictor("run")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8))
    assert predictor(noise).bits_per_dim >= 8
    heat = explain(predictor, noise).heat
    assert heat.shape == (40, 50)
    assert heat.mean() == pytest.approx(predictor(noise).nats_per_pixel, rel=1e-4)
    Path("other").mkdir()
    noise.save("other/noise.png")
    assert evaluate(predictor, "other")["bits_per_dim"] == pytest.approx(predictor(noise).bits_per_dim, rel=1e-4)

    image = noise_image(6, 10)
    (completed,) = sample(predictor, complete=[image], num_images=1).images
    np.testing.assert_array_equal(np.array(completed)[:3], np.array(image)[:3])
    assert pipeline("image-completion", "run")(image)[0].size == image.size
    assert sample(predictor, num_images=1, image_size=[3, 12], label="dark").images[0].size == (12, 3)
    assert probe(run, shades)["accuracy"] == 1
    tuned = train("classification", shades, model=run, max_steps=20, generative_loss_weight=0.01, learning_rate=1e-2)
    assert tuned.scores["test"]["accuracy"] == 1
