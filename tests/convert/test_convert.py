"""timm's and torchvision's models, with noise in every tensor, against what `convert` makes of them."""

import json
from pathlib import Path

import pytest
import timm
import torch
from tiny import noise_image, scrambled
from torchvision.models import ViT_B_16_Weights
from torchvision.models.vision_transformer import VisionTransformer
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification
from transformers.activations import ACT2FN

from hf_vit_igpt import InputError
from hf_vit_igpt.convert.timm_vit import fields_from_name

SMALL = {"embed_dim": 24, "depth": 2, "img_size": 32, "patch_size": 8}


def save_timm(architecture, num_classes=3, **arguments):
    arguments = {**SMALL, **arguments}
    preprocessing = {"input_size": (3, 32, 32)}
    model = timm.create_model(architecture, num_classes=num_classes, pretrained_cfg_overlay=preprocessing, **arguments)
    names = {"label_names": list("abc")} if num_classes else {}
    timm.models._hub.save_for_hf(scrambled(model), "timm", names, model_args=arguments, safe_serialization=True)
    return model


def assert_same_pixels(transform):
    # The processor resizes with PyTorch and these libraries with Pillow, which may round a value the other way.
    for photo in (noise_image(51, 80), noise_image(90, 45)):
        photo = photo.resize((photo.width * 4, photo.height * 4))
        ours = AutoImageProcessor.from_pretrained("native")(photo, return_tensors="pt")["pixel_values"][0]
        torch.testing.assert_close(ours, transform(photo), atol=2.1 / 255 / 0.224, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"global_pool": "avg"}),
        ("vit_tiny_patch16_224", {"num_heads": 4, "qkv_bias": False, "reg_tokens": 2, "mlp_ratio": 2}),
        ("deit_tiny_patch16_224", {}),
        ("deit3_small_patch16_224", {}),
        ("vit_small_patch14_reg4_dinov2", {}),
        ("vit_giant_patch14_reg4_dinov2", {"num_heads": 2}),
        ("vit_tiny_patch16_224", {"qk_norm": True, "act_layer": "relu"}),
        ("deit_tiny_distilled_patch16_224", {}),
        ("vit_base_patch16_clip_224", {}),
        ("vit_base_patch16_clip_quickgelu_224", {}),
        ("vit_base_patch16_siglip_224", {}),
        ("vit_base_patch32_siglip_256", {"patch_size": 7}),
        ("vit_base_patch16_siglip_gap_224", {}),
        ("vit_wee_patch16_reg1_gap_256", {}),
        ("vit_so150m_patch16_reg4_map_256", {"num_heads": 2}),
    ],
    ids=str,
)
def test_timm_classifiers(cli, architecture, arguments):
    source = save_timm(architecture, **arguments)
    pixels = torch.randn(2, 3, 32, 32)
    cli("convert", "timm", "--to", "native", "--output_dir", "native")
    model = AutoModelForImageClassification.from_pretrained("native")
    torch.testing.assert_close(model(pixels).logits, source(pixels), atol=1e-4, rtol=0)
    assert model.config.class_names == ["a", "b", "c"]
    assert_same_pixels(timm.data.create_transform(**timm.data.resolve_model_data_config(source)))


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("tnt_s_patch16_224", {}),
        ("tnt_s_legacy_patch16_224", {}),
        ("tnt_b_patch16_224", {"num_heads_outer": 2, "num_heads_inner": 1, "qkv_bias": True, "global_pool": "avg"}),
        ("tnt_s_patch16_224", {"first_stride": 2, "mlp_ratio": 2, "num_classes": 0}),
    ],
    ids=str,
)
def test_timm_tnts(cli, architecture, arguments):
    source = save_timm(architecture, inner_dim=8, **arguments)
    pixels = torch.randn(2, 3, 32, 32)
    cli("convert", "timm", "--to", "native", "--output_dir", "native")
    if source.num_classes:
        found = AutoModelForImageClassification.from_pretrained("native")(pixels).logits
    else:
        found = AutoModel.from_pretrained("native")(pixels).pooler_output
    torch.testing.assert_close(found, source(pixels), atol=1e-4, rtol=0)
    assert_same_pixels(timm.data.create_transform(**timm.data.resolve_model_data_config(source)))


def test_what_no_tensor_shows_is_right_for_every_name_that_is_taken():
    taken = 0
    for name in timm.list_models(["vit_*", "deit*"]):
        try:
            fields = fields_from_name(name, {})
        except InputError:
            continue
        with torch.device("meta"):
            (block,) = timm.create_model(name, depth=1).blocks
        taken += 1
        values = torch.linspace(-3, 3, 7)
        assert type(block) is timm.models.vision_transformer.Block, name
        assert block.attn.num_heads == fields["num_attention_heads"], name
        assert block.norm1.eps == fields["layer_norm_eps"], name
        torch.testing.assert_close(ACT2FN[fields["hidden_act"]](values), block.mlp.act(values), msg=name)
    assert taken > 100


def test_a_timm_hub_id(cli, hub):
    source = save_timm("vit_tiny_patch16_224")
    pixels = torch.randn(2, 3, 32, 32)
    hub.add("timm/tiny", {file.name: file.read_bytes() for file in Path("timm").iterdir()})
    cli("convert", "timm/tiny", "--to", "native", "--output_dir", "native")
    model = AutoModelForImageClassification.from_pretrained("native")
    torch.testing.assert_close(model(pixels).logits, source(pixels), atol=1e-4, rtol=0)


def test_a_timm_backbone(cli):
    source = save_timm("vit_small_patch14_dinov2", num_classes=0)
    pixels = torch.randn(2, 3, 32, 32)
    cli("convert", "timm", "--to", "native", "--output_dir", "native")
    torch.testing.assert_close(
        AutoModel.from_pretrained("native")(pixels).pooler_output, source(pixels), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("architecture", "arguments", "named"),
    [
        ("vit_base_patch16_rpn_224", {}, "vit_base_patch16_rpn_224"),
        ("vit_tiny_patch16_224", {"scale_mlp_norm": True}, "scale_mlp_norm"),
        ("vit_tiny_patch16_224", {"act_layer": "mish"}, "act_layer"),
        ("vit_tiny_patch16_224", {"global_pool": "max"}, "'max'"),
    ],
    ids=str,
)
def test_timm_variants_are_refused_by_name(cli, architecture, arguments, named):
    save_timm(architecture, **arguments)
    assert named in cli("convert", "timm", "--to", "native", "--output_dir", "native", fails=True).error
    assert not Path("native").exists()


def test_tensors_that_the_config_does_not_mention_are_refused(cli):
    save_timm("vit_tiny_patch16_224", scale_mlp_norm=True)
    config = json.loads(Path("timm/config.json").read_text())
    del config["model_args"]["scale_mlp_norm"]
    Path("timm/config.json").write_text(json.dumps(config))
    assert "mlp.norm" in cli("convert", "timm", "--to", "native", "--output_dir", "native", fails=True).error


def test_a_torchvision_file(cli):
    source = scrambled(VisionTransformer(224, 16, 1, 12, 768, 32), 0.02)
    pixels = torch.randn(1, 3, 224, 224)
    torch.save(source.state_dict(), "vit.pth")
    cli("convert", "vit.pth", "--to", "native", "--output_dir", "native")
    model = AutoModelForImageClassification.from_pretrained("native")
    torch.testing.assert_close(model(pixels).logits, source(pixels), atol=1e-4, rtol=0)
    assert model.config.id2label[1] == "goldfish"
    assert_same_pixels(ViT_B_16_Weights.IMAGENET1K_V1.transforms())


def test_a_torchvision_file_of_another_size_needs_its_heads(cli):
    source = scrambled(VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=4))
    pixels = torch.randn(1, 3, 16, 16)
    torch.save({"model": source.state_dict(), "epoch": 3}, "vit.pth")
    command = ("convert", "vit.pth", "--to", "native", "--output_dir", "native")
    assert "--num_attention_heads" in cli(*command, fails=True).error
    cli(*command, "--num_attention_heads", 2)
    model = AutoModelForImageClassification.from_pretrained("native")
    torch.testing.assert_close(model(pixels).logits, source(pixels), atol=1e-4, rtol=0)


def test_a_pickled_module_is_not_loaded(cli):
    torch.save(torch.nn.Linear(2, 2), "whole.pth")
    assert (
        "not safe to load" in cli("convert", "whole.pth", "--to", "native", "--output_dir", "native", fails=True).error
    )
