from pathlib import Path

import pytest
import torch
import transformers as hf
from cases import CASES
from tiny import igpt_config, igpt_processor, noise_image, scrambled, vit_config, vit_processor

import hf_vit_igpt as ours
from hf_vit_igpt.convert.runtime import onnxruntime

PHOTOS = [noise_image(30, 21, seed) for seed in range(5)]
CROPPING = ours.PatchViTImageProcessor(
    {"shortest_edge": 10}, do_center_crop=True, crop_size=8, image_mean=[0.1, 0.2, 0.3]
)


def export(cli, model, processor, target, fails=False):
    scrambled(model).save_pretrained("ours")
    processor.save_pretrained("ours")
    return cli("convert", "ours", "--to", target, "--output_dir", "exported", fails=fails)


@pytest.mark.parametrize(
    ("fields", "stock_type"),
    [
        ({"image_size": [8, 12], "qkv_bias": False, "intermediate_size": 20}, "vit"),
        ({"num_channels": 1}, "vit"),
        ({"pooling": "mean"}, "dinov2"),
        ({"layer_scale": 0.3}, "dinov2"),
        ({"pooling": "cls_mean", "num_register_tokens": 2}, "dinov2_with_registers"),
    ],
    ids=str,
)
def test_a_classifier_becomes_a_stock_one(cli, fields, stock_type):
    model = ours.PatchViTForImageClassification(vit_config(id2label=dict(enumerate("abc")), **fields))
    plain = ours.PatchViTImageProcessor(model.config.image_size, num_channels=model.config.num_channels)
    processor = plain if stock_type == "vit" else CROPPING
    photos = [photo.convert("L") for photo in PHOTOS] if "num_channels" in fields else PHOTOS
    export(cli, model, processor, "transformers")
    assert {file.suffix for file in Path("exported").iterdir()} == {".json", ".safetensors"}
    stock, info = hf.AutoModelForImageClassification.from_pretrained("exported", output_loading_info=True)
    assert (stock.config.model_type, stock.config.id2label[2], any(info.values())) == (stock_type, "c", False)
    logits = stock(**hf.AutoImageProcessor.from_pretrained("exported")(photos, return_tensors="pt")).logits
    torch.testing.assert_close(logits, model(**processor(photos)).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fields", [{}, {"layer_scale": 0.3}], ids=str)
def test_a_backbone_becomes_a_stock_one(cli, fields):
    model, pixels = ours.PatchViTModel(vit_config(**fields)), torch.randn(2, 3, 8, 8)
    export(cli, model, vit_processor(), "transformers")
    stock, info = hf.AutoModel.from_pretrained("exported", output_loading_info=True)
    torch.testing.assert_close(stock(pixels)[0], model(pixels)[0], atol=1e-4, rtol=0)
    assert not info["missing_keys"]


def test_an_igpt_becomes_an_image_gpt(cli):
    model, processor = ours.IGPTForCausalImageModeling(igpt_config()), ours.IGPTImageProcessor.fit(PHOTOS, 5, 4)
    export(cli, model, processor, "transformers")
    ids = hf.AutoImageProcessor.from_pretrained("exported")(PHOTOS, return_tensors="pt")["input_ids"]
    assert torch.equal(ids, processor(PHOTOS)["input_ids"])
    stock = hf.ImageGPTForCausalImageModeling.from_pretrained("exported")
    logits = stock(torch.cat([torch.full((5, 1), 5), ids[:, :-1]], dim=1)).logits
    torch.testing.assert_close(logits, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_class", "fields", "named"),
    [
        (ours.PatchViTForImageClassification, {"pooling": "attention"}, "attention pooling"),
        (ours.PatchViTForImageClassification, {"layer_scale": 1.0, "image_size": [8, 12]}, "oblong image_size"),
        (ours.PatchViTForSemanticSegmentation, {}, "head of PatchViTForSemanticSegmentation"),
        (ours.IGPTForMaskedImageModeling, {}, "head of IGPTForMaskedImageModeling"),
        (ours.IGPTModel, {"objective": "masked"}, "masked objective"),
        (ours.IGPTForCausalImageModeling, {"class_conditional": True}, "class_conditional"),
    ],
)
def test_what_prevents_a_stock_export_is_named(cli, model_class, fields, named):
    is_vit = model_class.config_class is ours.PatchViTConfig
    config, processor = (vit_config(**fields), vit_processor()) if is_vit else (igpt_config(**fields), igpt_processor())
    assert named in export(cli, model_class(config), processor, "transformers", fails=True).error
    assert not Path("exported").exists()


@pytest.mark.parametrize("case", {case.model_class: case for case in reversed(CASES)}.values(), ids=str)
def test_onnx_takes_any_batch_size(cli, case):
    model = case.model()
    result = export(cli, model, case.processor(), "onnx").result
    inputs = {name: (case.batch(7) | {"latents": torch.randn(7, 4)})[name] for name in result["inputs"]}
    expected = model.sample(**inputs) if "latents" in inputs else model(**inputs)[result["outputs"][0]]
    session = onnxruntime.InferenceSession("exported/model.onnx")
    found = session.run(None, {name: value.numpy() for name, value in inputs.items()})[0]
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)
    assert str(Path(ours.__file__).parent).encode() not in Path("exported/model.onnx").read_bytes()


def test_an_export_that_disagrees_is_not_written(cli, monkeypatch):
    monkeypatch.setattr(
        "hf_vit_igpt.convert.to_stock.SAME_FIELDS",
        ("hidden_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size"),
    )
    model = ours.PatchViTModel(vit_config(hidden_act="relu"))
    assert "outputs differ" in export(cli, model, vit_processor(), "transformers", fails=True).error
    assert not Path("exported").exists()
