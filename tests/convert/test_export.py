"""Our models as stock transformers checkpoints and as graphs."""

import os
import stat
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers as hf
from cases import CASES
from shallow import shallow_model
from tiny import igpt_config, igpt_processor, noise_image, scrambled, vit_config, vit_processor

import hf_vit_igpt as ours
from hf_vit_igpt.convert.runtime import onnxruntime
from hf_vit_igpt.convert.to_openvino import get_core
from hf_vit_igpt.outputs.folders import OutputFolder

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
    model = ours.PatchViTModel(vit_config(**fields))
    pixels = torch.randn(2, 3, 8, 8)
    export(cli, model, vit_processor(), "transformers")
    stock, info = hf.AutoModel.from_pretrained("exported", output_loading_info=True)
    torch.testing.assert_close(stock(pixels)[0], model(pixels)[0], atol=1e-4, rtol=0)
    assert not info["missing_keys"]


def test_an_igpt_becomes_an_image_gpt(cli):
    model = ours.IGPTForCausalImageModeling(igpt_config())
    processor = ours.IGPTImageProcessor.fit(PHOTOS, 5, 4)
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


FIRST_CASES = {case.model_class: case for case in reversed(CASES)}.values()
HEADS = [case for case in FIRST_CASES if case.has_head or case.model_class is ours.TransGANModel]
BACKBONES = [case for case in FIRST_CASES if case not in HEADS]


def assert_graph_matches(run_graph, model, case, result):
    """At a batch size that neither the exporter nor its check has seen."""
    batch = case.batch(7) | {"latents": torch.randn(7, 4)}
    inputs = {name: batch[name] for name in result["inputs"]}
    expected = model.sample(**inputs) if "latents" in inputs else model(**inputs)[result["outputs"][0]]
    found = run_graph({name: value.numpy() for name, value in inputs.items()})[0]
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", HEADS, ids=str)
@pytest.mark.slow
def test_onnx_takes_any_batch_size(cli, case):
    model = shallow_model(case)
    result = export(cli, model, case.processor(), "onnx").result
    session = onnxruntime.InferenceSession("exported/model.onnx")
    assert_graph_matches(lambda inputs: session.run(None, inputs), model, case, result)
    assert str(Path(ours.__file__).parent).encode() not in Path("exported/model.onnx").read_bytes()


@pytest.mark.parametrize("case", BACKBONES, ids=str)
def test_a_backbones_graph_takes_any_batch_size(cli, case):
    """In OpenVINO, which exports ten times as fast. A backbone's layers reach ONNX under each of its heads."""
    model = shallow_model(case)
    result = export(cli, model, case.processor(), "openvino").result
    compiled = get_core().compile_model("exported/model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_graph_matches(compiled, model, case, result)


@pytest.mark.skipif(sys.platform == "win32", reason="has no umask")
@pytest.mark.parametrize("target", ["native", "transformers", "onnx", "openvino"])
def test_every_exported_file_follows_the_umask(target):
    model = ours.PatchViTModel(vit_config(num_hidden_layers=1 if target == "transformers" else 0))
    previous = os.umask(0o027)
    try:
        ours.export(model, "exported", to=target, processor=vit_processor())
    finally:
        os.umask(previous)
    assert stat.S_IMODE(Path("exported").stat().st_mode) == 0o750
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in Path("exported").rglob("*") if file.is_file()}
    assert modes == dict.fromkeys(modes, 0o640)


def test_an_export_is_refused_while_another_command_holds_its_folder(cli):
    holding = threading.Event()
    finished = threading.Event()

    def hold_folder():
        with OutputFolder("exported").locked():
            holding.set()
            finished.wait()

    other_command = threading.Thread(target=hold_folder)
    other_command.start()
    holding.wait()
    try:  # the source does not exist, so the lock is tried before any work
        error = cli("convert", "./missing", "--to", "native", "--output_dir", "exported", fails=True).error
    finally:
        finished.set()
        other_command.join()
    assert "another" in error.lower()


def test_an_export_that_disagrees_is_not_written(cli, monkeypatch):
    monkeypatch.setattr(
        "hf_vit_igpt.convert.to_stock.SAME_FIELDS",
        ("hidden_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size"),
    )
    model = ours.PatchViTModel(vit_config(hidden_act="relu"))
    assert "outputs differ" in export(cli, model, vit_processor(), "transformers", fails=True).error
    assert not Path("exported").exists()
