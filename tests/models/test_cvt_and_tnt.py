"""CvT against transformers', and both families' sizes. test_convert.py holds TNT to timm's outputs."""

import pytest
import timm
import torch
import transformers as hf
from tiny import cvt_config, noise_image, scrambled

from hf_vit_igpt import StagedCvTConfig, StagedCvTForImageClassification, TNTConfig, TNTForImageClassification

SMALL = {"embed_dim": [8, 12, 16], "num_heads": [1, 2, 4], "depth": [1, 2, 3], "num_labels": 3}


def stock_cvt(model_class=hf.CvtForImageClassification, **fields):
    model = scrambled(model_class(hf.CvtConfig(**{**SMALL, "drop_path_rate": [0.0] * 3, **fields})))
    for name, values in model.named_buffers():
        if "running" in name:
            values.uniform_(0.5, 1.5)
    model.save_pretrained("stock")
    hf.ConvNextImageProcessor(size={"shortest_edge": 64}).save_pretrained("stock")
    return model


@pytest.mark.parametrize(
    "fields",
    [{}, {"cls_token": [False] * 3}, {"qkv_bias": [False] * 3, "stride_kv": [2, 1, 1], "mlp_ratio": [2.0, 3.0, 4.0]}],
    ids=str,
)
def test_a_converted_cvt_gives_transformers_logits(cli, fields):
    stock, pixels = stock_cvt(**fields), torch.randn(2, 3, 64, 48)
    cli("convert", "stock", "--to", "native", "--output_dir", "native")
    model = hf.AutoModelForImageClassification.from_pretrained("native")
    assert type(model) is StagedCvTForImageClassification
    assert model.num_parameters() == stock.num_parameters()
    for training in (False, True):  # in training, batch norms use the batch's own statistics
        # With no class token, transformers' classifier runs only if it is asked for hidden states.
        expected = stock.train(training)(pixels, output_hidden_states=True).logits
        torch.testing.assert_close(model.train(training)(pixels).logits, expected, atol=1e-4, rtol=0)


def test_a_converted_cvt_sees_transformers_pixels(cli):
    stock_cvt()
    cli("convert", "stock", "--to", "native", "--output_dir", "native")
    photo = noise_image(30, 45).resize((180, 120))
    ours, theirs = (
        hf.AutoImageProcessor.from_pretrained(folder)(photo, return_tensors="pt")["pixel_values"]
        for folder in ("native", "stock")
    )
    torch.testing.assert_close(ours, theirs, atol=2.1 / 255 / 0.224, rtol=0)


@pytest.mark.parametrize("fields", [{"stride_q": [2, 1, 1]}, {"kernel_qkv": [5, 3, 3]}], ids=str)
def test_a_cvt_that_we_cannot_represent_is_refused(cli, fields):
    stock_cvt(**fields)
    assert next(iter(fields)) in cli("convert", "stock", "--to", "native", "--output_dir", "native", fails=True).error


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("preset", "fields"),
    [
        ("cvt-13", {}),
        ("cvt-21", {"depth": [1, 4, 16]}),
        ("cvt-w24", {"depth": [2, 2, 20], "embed_dim": [192, 768, 1024], "num_heads": [3, 12, 16]}),
    ],
)
def test_cvt_presets_have_transformers_sizes(preset, fields):
    with torch.device("meta"):
        ours = StagedCvTForImageClassification(StagedCvTConfig.from_preset(preset, num_labels=1000))
        assert count(ours) == count(hf.CvtForImageClassification(hf.CvtConfig(num_labels=1000, **fields)))


@pytest.mark.parametrize(
    ("preset", "architecture", "arguments"),
    [
        ("tnt-tiny", "tnt_s_patch16_224", {"embed_dim": 192, "inner_dim": 12, "num_heads_outer": 3}),
        ("tnt-small", "tnt_s_patch16_224", {}),
        ("tnt-base", "tnt_b_patch16_224", {}),
    ],
)
def test_tnt_presets_have_timms_sizes(preset, architecture, arguments):
    with torch.device("meta"):
        ours = TNTForImageClassification(TNTConfig.from_preset(preset, num_labels=1000))
        assert count(ours) == count(timm.create_model(architecture, **arguments))


def test_a_frozen_cvt_keeps_its_statistics():
    model = StagedCvTForImageClassification(cvt_config()).train()
    model.cvt.requires_grad_(False)
    before = {name: values.clone() for name, values in model.named_buffers()}
    model(torch.randn(4, 3, 8, 8))
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)


@pytest.mark.parametrize("preset", ["cvt-nano", "tnt-nano"])
@pytest.mark.slow
def test_training_with_the_whole_recipe(cli, shades, preset):
    recipe = ["--mixup_alpha", 0.2, "--ema_decay", 0.5, "--layer_decay", 0.9, "--drop_path_rate", 0.1]
    start = ["--model", preset, "--data", shades, "--max_steps", 30, "--per_device_train_batch_size", 8]
    cli("train", "classification", *start, "--output_dir", "run", *recipe)
    assert cli("evaluate", "run", "--data", shades).result["accuracy"] == 1
    lora = ["--lora_rank", 2, "--max_steps", 3]
    cli("train", "classification", "--model", "run", "--data", shades, "--output_dir", "tuned", *lora)
    assert cli("predict", "tuned", shades / "test/dark/0.png").result["label"] == "dark"
