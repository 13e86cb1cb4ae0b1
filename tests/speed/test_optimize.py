"""The ONNX Runtime and PyTorch engines beside the plain model."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import CASES, main_output
from PIL import ExifTags, Image
from rounding import MARGIN, assert_only_rounded, simulate_rounding
from spies import record_pytorch_calls
from tiny import (
    assert_same_weights,
    gan_config,
    igpt_config,
    ipt_config,
    noise_image,
    scrambled,
    vit_config,
    vit_processor,
)
from transformers import AutoImageProcessor, AutoModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_vit_igpt import (
    IGPTConfig,
    IGPTForCausalImageModeling,
    IPTForImageRestoration,
    PatchViTConfig,
    PatchViTForImageClassification,
    PatchViTForSemanticSegmentation,
    PatchViTImageProcessor,
    TransGANModel,
    optimize,
)
from hf_vit_igpt.models.layers import MLP
from hf_vit_igpt.speed.onnx_decoder import OnnxDecoder

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def without_openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "nncf", None)  # as if the extra were not installed


def has_engine(case):
    return case.model_class.base_model_prefix == "igpt" or issubclass(case.model_class.config_class, PatchViTConfig)


def has_onnx_engine(case):
    return has_engine(case) and "rotary_base" not in case.fields


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_same_samples(model, other):
    assert torch.equal(model.sample(3, generator=seeded()), other.sample(3, generator=seeded()))


def classifier_of(**fields):
    return scrambled(PatchViTForImageClassification(vit_config(**fields))).requires_grad_(False)


@pytest.fixture
def generator_model():
    return scrambled(IGPTForCausalImageModeling(igpt_config(class_conditional=True, image_size=6)), 0.3)


@pytest.mark.parametrize("case", [case for case in CASES if not has_engine(case)], ids=str)
def test_exact_says_when_it_has_nothing_to_do(case, caplog):
    optimize(case.model())
    assert "nothing to speed up" in caplog.text


def test_bf16_reaches_a_gans_samples():
    model = scrambled(TransGANModel(gan_config()), 0.05)
    latents = torch.randn(2, 4)
    assert_only_rounded(optimize(model, "bf16").sample(latents=latents), lambda: model.sample(latents=latents), "bf16")


def test_bf16_reaches_an_ipts_tiles():
    model = scrambled(IPTForImageRestoration(ipt_config()), 0.05)
    image = torch.rand(3, 12, 12)
    found = next(optimize(model, "bf16").restored_bands(image))
    assert_only_rounded(found, lambda: next(model.restored_bands(image)), "bf16")


@pytest.mark.parametrize("case", list(filter(has_engine, CASES)), ids=str)
def test_exact_gives_the_same_outputs_and_leaves_the_model_alone(case):
    model = scrambled(case.model()).train()
    before = copy.deepcopy(model).eval()
    optimized = optimize(model)
    for batch_size in (1, 3, 4):
        batch = case.batch(batch_size)
        expected = before(**batch)
        optimized(**batch)  # the first call is checked against PyTorch
        with record_pytorch_calls() as modules:
            found = optimized(**batch)
        assert type(found) is type(expected)
        torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=0)
        assert (optimized.base_model.blocks[0] not in modules) == has_onnx_engine(case)
    assert_same_weights(model, before)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("case", "mode", "precision"),
    [(case, "bf16", "bf16") for case in CASES] + [(case, "fast", "int8") for case in filter(has_onnx_engine, CASES)],
    ids=str,
)
def test_fast_outputs_are_near(case, mode, precision):
    model = scrambled(case.model(), 0.1).requires_grad_(False)
    batch = case.batch(8)
    found = main_output(optimize(model, mode)(**batch))
    assert found.dtype == torch.float32
    assert_only_rounded(found, lambda: main_output(model(**batch)), precision)


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu", "swish", "mish"])
def test_exact_with_other_activations_sizes_and_no_biases(activation):
    model = classifier_of(hidden_act=activation, qkv_bias=False)
    images = torch.randn(2, 3, 12, 20)
    torch.testing.assert_close(optimize(model)(images).logits, model(images).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("batch_size", [3, 4], ids=["shared operators", "an image for each thread"])
def test_exact_with_two_threads(batch_size, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = classifier_of()
    images = torch.randn(batch_size, 3, 8, 8)
    torch.testing.assert_close(optimize(model)(images).logits, model(images).logits, atol=1e-4, rtol=0)


def test_the_class_token_alone_leaves_the_last_block_unless_more_is_asked_for():
    model = classifier_of()
    images = torch.randn(2, 3, 8, 8)
    lengths = []
    model.vit.blocks[-1].mlp.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    torch.testing.assert_close(model(images).logits, model(images, output_hidden_states=True).logits)
    assert lengths == [1, 5]


def _doubled(module, inputs, output):
    return 2 * output


CHANGES = {
    "a forward hook": lambda block: block.mlp.register_forward_hook(_doubled),
    "Tanh as mlp.activation": lambda block: setattr(block.mlp, "activation", torch.nn.Tanh()),
    "Sequential as norm2": lambda block: setattr(block, "norm2", torch.nn.Sequential(block.norm2, torch.nn.ReLU())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_is_declined_with_a_message(change, caplog, generator_model):
    model = classifier_of()
    images = torch.randn(2, 3, 8, 8)
    for each in (model, generator_model):
        CHANGES[change](each.base_model.blocks[0])
    torch.testing.assert_close(optimize(model)(images).logits, model(images).logits, atol=1e-4, rtol=0)
    assert change in caplog.text
    assert_same_samples(optimize(generator_model), generator_model)
    for mode in ("int8", "merge"):
        with pytest.raises(ValueError, match=change):
            optimize(model, mode)


def test_a_custom_attention_function_is_not_bypassed(caplog, generator_model, monkeypatch):
    def attend_to_self(module, query, key, value, *_, **__):
        return value[:, :, -query.shape[2] :].transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "to_self", attend_to_self)
    generator_model.set_attn_implementation("to_self")
    assert_same_samples(optimize(generator_model), generator_model)
    assert "a custom attention function" in caplog.text
    with pytest.raises(ValueError, match="a custom attention function"):
        optimize(generator_model, "int8")


def test_a_hook_on_an_optimized_model_is_called(generator_model):
    model = classifier_of()
    images = torch.randn(2, 3, 8, 8)
    optimized = optimize(model)
    sampler = optimize(generator_model)
    for each in (model, optimized, generator_model, sampler):
        each.base_model.blocks[0].mlp.register_forward_hook(_doubled)
    torch.testing.assert_close(optimized(images).logits, model(images).logits)
    assert_same_samples(sampler, generator_model)


def test_the_probe_finds_a_sampler_that_differs(monkeypatch, caplog, generator_model):
    monkeypatch.setattr(OnnxDecoder, "_step", lambda self, session, tokens, positions: tokens)
    assert_same_samples(optimize(generator_model), generator_model)
    assert "on a probe input" in caplog.text


def test_the_probe_finds_blocks_that_differ(monkeypatch, caplog):
    monkeypatch.setattr(MLP, "forward", lambda self, hidden: -9 * self.fc2(self.fc1(hidden)))
    model = classifier_of()
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(optimize(model)(images).logits, model(images).logits)
    assert "on a probe input" in caplog.text
    with pytest.raises(ValueError, match="on a probe input"):
        optimize(model, "int8")


def test_an_optimized_model_still_gives_the_insides_of_its_blocks():
    model = classifier_of()
    images = torch.randn(2, 3, 8, 8)
    optimized = optimize(model)
    options = {"output_hidden_states": True, "output_attentions": True}
    torch.testing.assert_close(dict(optimized(images, **options)), dict(model(images, **options)))


def test_an_optimized_model_is_a_snapshot_that_saves_copies_and_does_not_train():
    model = classifier_of()
    images = torch.randn(16, 3, 8, 8)
    original = copy.deepcopy(model)
    optimized = optimize(model, "int8")
    scrambled(model)
    logits = optimized(images).logits
    assert_only_rounded(logits, lambda: original(images).logits, "int8")
    torch.testing.assert_close(copy.deepcopy(optimized)(images).logits, logits)
    torch.testing.assert_close(optimize(optimized)(images).logits, original(images).logits, atol=1e-4, rtol=0)
    optimized.save_pretrained("saved")
    assert_same_weights(PatchViTForImageClassification.from_pretrained("saved"), original)
    with pytest.raises(RuntimeError, match="for inference"):
        optimized.train()(images)


@pytest.mark.parametrize("num_tokens", [5, 130])  # long sequences have one scale for each tensor
def test_int8_does_not_let_one_large_token_or_image_blur_the_others(num_tokens):
    model = classifier_of(hidden_size=64)
    vit = optimize(model, "int8").vit
    images = torch.randn(3, 3, 4, 4 * (num_tokens - 1))
    (alone,) = vit.features(images[:1], norm=False)
    assert_only_rounded(alone, lambda: model.vit.features(images[:1], norm=False)[0], "int8")
    images[1:, 2, 3, 7] = 1e4
    torch.testing.assert_close(vit.features(images, norm=False)[0][:1], alone)


@pytest.mark.parametrize(
    ("fields", "mode", "message"),
    [
        ({}, "quick", "must be exact, fast"),
        ({}, "int8,bf16", "choose one"),
        ({"qk_norm": True}, "merge", "merge does not apply"),
        ({"hidden_act": "mish"}, "int8", "int8 does not apply"),
    ],
)
def test_a_mode_that_does_not_apply_says_so(fields, mode, message):
    with pytest.raises(ValueError, match=message):
        optimize(classifier_of(**fields), mode)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_ids": torch.tensor([0, 2, 1]), "temperature": 0.7, "top_k": 3, "top_p": 0.9},
        {"temperature": 0, "prefix": torch.tensor([[1], [2], [3]])},
        {"prefix": torch.arange(21)[None] % 5},
        {"prefix": torch.arange(36)[None] % 5},
    ],
    ids=["free", "shaped", "greedy", "prefix", "whole"],
)
def test_onnx_runtime_draws_the_plain_samplers_images(generator_model, options):
    expected = generator_model.sample(3, generator=seeded(), **options)
    assert torch.equal(optimize(generator_model).sample(3, generator=seeded(), **options), expected)


def test_an_optimized_igpt_samples_without_pytorchs_blocks(generator_model):
    optimized = optimize(generator_model)
    with record_pytorch_calls() as modules:
        assert_same_samples(optimized, generator_model)
    assert optimized.igpt.blocks[0] not in modules


@needs_cuda
def test_an_optimized_igpt_on_cuda_draws_the_plain_samplers_images(generator_model):
    model = generator_model.cuda()
    prefix = torch.randint(5, (3, 7))
    expected = model.sample(3, prefix=prefix, generator=seeded())
    assert torch.equal(optimize(model).sample(3, prefix=prefix, generator=seeded()), expected)
    assert optimize(model, "fast").sample(3).shape == expected.shape


def test_the_commands_take_a_mode(cli, shades, classifier, next_pixel_model):
    plain, exact, fast = (
        cli("evaluate", next_pixel_model, "--data", shades, *flags).result["nats_per_pixel"]
        for flags in ((), ("--optimize", "exact"), ("--optimize", "fast"))
    )
    assert exact == pytest.approx(plain, abs=1e-4)
    model = IGPTForCausalImageModeling.from_pretrained(next_pixel_model)
    ids = AutoImageProcessor.from_pretrained(next_pixel_model)(sorted(shades.glob("test/*/*.png")))["input_ids"]
    with simulate_rounding("int8"):
        rounded_logits = model(ids).logits
    assert 0 < abs(fast - plain) < MARGIN * (rounded_logits - model(ids).logits).abs().mean()
    cli("sample", next_pixel_model, "--output", "plain.png")
    cli("sample", next_pixel_model, "--output", "exact.png", "--optimize", "exact")
    assert Path("plain.png").read_bytes() == Path("exact.png").read_bytes()
    assert "must be exact, fast" in cli("predict", classifier, shades, "--optimize", "quick", fails=True).error


def test_fast_prediction_decodes_less_of_a_jpeg_unless_it_answers_in_pixels(cli, classifier, monkeypatch):
    shapes = []
    resize_and_crop = PatchViTImageProcessor.resize_and_crop

    def record_shape(self, pixels):
        shapes.append(pixels.shape[1:])
        return resize_and_crop(self, pixels)

    monkeypatch.setattr(PatchViTImageProcessor, "resize_and_crop", record_shape)
    rotated = Image.Exif()
    rotated[ExifTags.Base.Orientation] = 6
    noise_image(40, 320, low=170).save("photo.jpg", exif=rotated)
    for mode in ("exact", "fast"):
        assert cli("predict", classifier, "photo.jpg", "--optimize", mode).result["label"] == "bright"
    PatchViTForSemanticSegmentation(vit_config()).save_pretrained("segmenter")
    vit_processor().save_pretrained("segmenter")
    cli("predict", "segmenter", "photo.jpg", "--optimize", "fast")
    assert shapes == [(320, 40), (80, 10), (320, 40)]


@pytest.mark.parametrize("source", ["classifier", "next_pixel_model"])
def test_embed_gives_a_layers_features_in_either_mode(cli, shades, source, request):
    folder = request.getfixturevalue(source)
    photos = sorted(shades.glob("test/*/[01].png"))
    inputs = AutoImageProcessor.from_pretrained(folder)(photos, return_tensors="pt")
    backbone = AutoModel.from_pretrained(folder)

    def plain_features():
        return backbone.features(**inputs, layers=[1], form="pooled")[0]

    def embed(mode):
        cli("embed", folder, *photos, "--output", f"{mode}.npz", "--layer", 1, "--optimize", mode)
        return torch.tensor(np.load(f"{mode}.npz")["embeddings"])

    torch.testing.assert_close(embed("exact"), plain_features(), atol=1e-4, rtol=0)
    assert_only_rounded(embed("fast"), plain_features, "int8")


def test_an_igpt_with_heads_of_an_odd_width_samples_the_same():
    config = IGPTConfig(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=4, num_colors=8)
    model = IGPTForCausalImageModeling(config).eval()
    assert_same_samples(optimize(model), model)
