"""Our models in the hands of stock code: backbones, Trainer, PEFT and OpenVINO."""

from importlib.util import find_spec

import pytest
import torch
import transformers as hf
from cases import CASES, as_rows, images, main_output
from packaging.version import Version
from tiny import BLOCKS, reid_config, scrambled, vit_config, vit_processor

from hf_vit_igpt import (
    InputError,
    PatchViTBackbone,
    PatchViTConfig,
    PatchViTForImageClassification,
    PatchViTForMaskedImageModeling,
    PatchViTForSemanticSegmentation,
    PatchViTModel,
    TransReIDForReidentification,
    TransReIDModel,
)
from hf_vit_igpt.convert.to_openvino import get_core, import_without_telemetry

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "fields", [{}, {"out_indices": [0, 1]}, {"apply_layernorm": False, "reshape_hidden_states": False}], ids=str
)
def test_feature_maps_equal_the_stock_backbones(fields):
    stock = scrambled(hf.Dinov2Backbone(hf.Dinov2Config(image_size=32, patch_size=8, **BLOCKS, **fields)))
    stock.save_pretrained("stock")
    backbone = PatchViTBackbone.from_pretrained("stock")
    for name in ("channels", "out_features", "out_indices", "stage_names"):
        assert getattr(backbone, name) == getattr(stock, name)
    torch.testing.assert_close(backbone(IMAGES).feature_maps, stock(IMAGES).feature_maps, atol=1e-4, rtol=0)


def test_layers_are_chosen_by_name_or_by_index():
    PatchViTForImageClassification(vit_config()).save_pretrained("saved")
    assert PatchViTBackbone.from_pretrained("saved", out_features=["stem", "stage2"]).out_indices == [0, 2]
    assert PatchViTBackbone.from_pretrained("saved", out_indices=(1, -1)).out_features == ["stage1", "stage2"]
    with pytest.raises(InputError, match="out_indices"):
        hf.AutoBackbone.from_config(vit_config(out_indices=[3]))


def backbone_config(**fields):
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    return PatchViTConfig(out_indices=[1, 2, 3, 4], num_register_tokens=1, **sizes, **fields)


def upernet():
    sizes = {"hidden_size": 8, "auxiliary_in_channels": 32, "auxiliary_channels": 8, "pool_scales": [1, 2]}
    model = hf.UperNetForSemanticSegmentation(hf.UperNetConfig(backbone_config=backbone_config(), **sizes))
    return model, {"labels": torch.randint(2, (2, 32, 32))}


def dpt():
    sizes = {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8}
    config = hf.DPTConfig(backbone_config=backbone_config(reshape_hidden_states=False), **sizes)
    return hf.DPTForDepthEstimation(config), {}


def mask2former():
    widths = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim"), 32)
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "dim_feedforward": 32, "num_queries": 3, "train_num_points": 16}
    config = hf.Mask2FormerConfig(backbone_config=backbone_config(), **widths, **sizes)
    labels = {"mask_labels": [torch.ones(1, 32, 32)] * 2, "class_labels": [torch.tensor([1])] * 2}
    return hf.Mask2FormerForUniversalSegmentation(config), labels


@pytest.mark.parametrize("build", [upernet, dpt, mask2former])
def test_a_stock_model_trains_saves_and_loads_with_our_backbone(build):
    model, labels = build()
    scrambled(model, 0.05).train()(IMAGES, **labels)[0].mean().backward()
    [backbone] = [module for module in model.modules() if isinstance(module, PatchViTBackbone)]
    assert all(parameter.grad is not None for parameter in backbone.parameters())
    model.eval().save_pretrained("saved")
    loaded, info = type(model).from_pretrained("saved", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(loaded(IMAGES)[0], model(IMAGES)[0])


def test_the_masked_vit_has_an_eval_loss_under_the_stock_trainer():
    model, batch = scrambled(PatchViTForMaskedImageModeling(vit_config())), images(4)
    expected = model(**batch).loss.item()
    scores = hf.Trainer(model, hf.TrainingArguments("run", use_cpu=True)).evaluate(as_rows(batch))
    assert scores["eval_loss"] == pytest.approx(expected, rel=1e-5)


def train_and_evaluate(model, processor, rows):
    args = hf.TrainingArguments("run", max_steps=1, remove_unused_columns=False, use_cpu=True)
    trainer = hf.Trainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=processor)
    trainer.train()
    trainer.save_model()
    return trainer.evaluate()


def test_the_calls_of_transformers_masked_image_modelling_example():
    for part in (PatchViTModel(vit_config()), vit_processor()):
        part.save_pretrained("saved")
    config = hf.AutoConfig.from_pretrained("saved")
    config.update({"image_size": 32, "patch_size": config.patch_size, "encoder_stride": config.encoder_stride})
    model = hf.AutoModelForMaskedImageModeling.from_pretrained("saved", from_tf=False, config=config, revision="main")
    rows = as_rows({"pixel_values": IMAGES, "bool_masked_pos": torch.arange(128).view(2, 64) % 2})
    assert train_and_evaluate(model, hf.AutoImageProcessor.from_pretrained("saved"), rows)["eval_loss"] > 0
    assert hf.AutoModelForMaskedImageModeling.from_pretrained("run").config.image_size == 32
    with pytest.raises(InputError, match="encoder_stride"):
        config.update({"encoder_stride": 16})


def test_the_calls_of_transformers_semantic_segmentation_example():
    for part in (PatchViTForSemanticSegmentation(vit_config()), vit_processor()):
        part.save_pretrained("saved")
    config = hf.AutoConfig.from_pretrained("saved", label2id={"road": "0", "car": "1"}, id2label={0: "road", 1: "car"})
    model = hf.AutoModelForSemanticSegmentation.from_pretrained("saved", from_tf=False, config=config, revision="main")
    processor = hf.AutoImageProcessor.from_pretrained("saved", do_reduce_labels=True)
    assert processor.do_reduce_labels
    rows = as_rows({"pixel_values": IMAGES, "labels": torch.tensor([0, 1, 1, 255]).repeat(2, 32, 8)})
    assert train_and_evaluate(model, processor, rows)["eval_loss"] > 0
    assert hf.AutoModelForSemanticSegmentation.from_pretrained("run").config.class_names == ["road", "car"]


@pytest.mark.parametrize("case", [case for case in CASES if not case.has_head], ids=str)
def test_peft_finds_the_attention_layers_unasked(case):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(case.model(), peft.LoraConfig(r=2))
    trained = [name for name, parameter in adapted.named_parameters() if parameter.requires_grad]
    assert trained
    assert all("attention." in name for name in trained)
    assert main_output(adapted(**case.batch(2))).requires_grad


@pytest.mark.parametrize("model_class", [PatchViTForImageClassification, hf.AutoModelForImageClassification])
@pytest.mark.skipif(Version(hf.__version__) < Version("5.27"), reason="older releases may not load modules_to_save")
@pytest.mark.parametrize("has_config", [False, True])
def test_from_pretrained_loads_an_adapter_with_its_new_head(model_class, has_config, caplog):
    peft = pytest.importorskip("peft")
    scrambled(PatchViTModel(vit_config())).save_pretrained("base")
    model = PatchViTForImageClassification.from_pretrained("base", num_labels=5)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["classifier"]))
    adapted.eval().save_pretrained("adapter")
    if has_config:
        model.config.save_pretrained("adapter")
    caplog.clear()
    loaded = model_class.from_pretrained("adapter", **({} if has_config else {"num_labels": 5}))
    torch.testing.assert_close(loaded(IMAGES).logits, adapted(IMAGES).logits)
    assert "Untrained" not in caplog.text


@pytest.mark.skipif(Version(hf.__version__) < Version("5.27"), reason="older releases may not load modules_to_save")
def test_an_adapter_holds_a_head_of_several_parts():
    peft = pytest.importorskip("peft")
    scrambled(TransReIDModel(reid_config())).save_pretrained("base")
    model = TransReIDForReidentification.from_pretrained("base")
    config = peft.LoraConfig(r=2, modules_to_save=["classifier.0", "classifier.1", "classifier.2"])
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained("adapter")
    loaded = TransReIDForReidentification.from_pretrained("adapter")
    torch.testing.assert_close(loaded(IMAGES).logits, adapted(IMAGES).logits)
    assert not loaded.untrained_keys


def test_an_adapter_for_other_layers_is_refused():
    peft = pytest.importorskip("peft")
    hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, intermediate_size=8, **BLOCKS)).save_pretrained("stock")
    stock = hf.ViTModel.from_pretrained("stock")
    peft.get_peft_model(stock, peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"])).save_pretrained("adapter")
    with pytest.raises(InputError, match="does not fit"):
        PatchViTModel.from_pretrained("adapter")


@pytest.mark.filterwarnings("ignore")  # the tracer's remarks on our checks of shapes
@pytest.mark.skipif(find_spec("openvino") is None, reason="needs the openvino extra")
def test_plain_openvino_converts_the_vit():
    openvino = import_without_telemetry("openvino")
    model = scrambled(PatchViTForImageClassification(vit_config()))
    graph = openvino.convert_model(model, example_input={"pixel_values": IMAGES})
    compiled = get_core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    torch.testing.assert_close(torch.from_numpy(compiled(IMAGES)[0]), model(IMAGES).logits, atol=1e-4, rtol=0)
