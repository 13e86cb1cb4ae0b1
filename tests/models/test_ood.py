"""The out-of-distribution detector stays with its classifier."""

import onnxruntime
import pytest
import torch
from cases import as_rows, labelled_images
from safetensors.torch import load_file
from saved_formats import FIXTURES
from tiny import cvt_config, igpt_config, scrambled, vit_config
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments

from hf_vit_igpt import (
    InputError,
    PatchViTForImageClassification,
    PatchViTForSemanticSegmentation,
    PatchViTModel,
    export,
)
from hf_vit_igpt.models.ood import OODDetector

DIRECTIONS = torch.linalg.qr(torch.arange(48.0).view(16, 3).cos() + torch.eye(16, 3)).Q.T
THRESHOLD = 0.98765  # which half precision cannot hold


def fitted(config):
    model = scrambled(AutoModelForImageClassification.from_config(config))
    model.set_ood_detector(DIRECTIONS, THRESHOLD)
    return model


def assert_has_the_detector(model):
    expected = {"directions": DIRECTIONS, "threshold": torch.tensor(THRESHOLD)}
    torch.testing.assert_close(dict(model.ood_detector.named_buffers()), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    fitted(vit_config()).save_pretrained(folder)
    return folder


def test_features_outside_the_span_are_flagged():
    detector = OODDetector(torch.eye(2, 3), threshold=0.9)
    features = torch.tensor([[3.0, 4.0, 0.0], [0.0, 3.0, 4.0]])
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(detector.similarity(features.bfloat16()), torch.tensor([1.0, 0.6]))
    assert detector(features).tolist() == [False, True]


@pytest.mark.parametrize("make_config", [vit_config, igpt_config, cvt_config])
def test_it_is_saved_in_float32_whatever_the_models_dtype(make_config):
    fitted(make_config()).to(torch.bfloat16).save_pretrained("saved")
    assert_has_the_detector(AutoModelForImageClassification.from_pretrained("saved", dtype=torch.float16))


@pytest.mark.parametrize("device_map", ["auto", {"vit": "disk", "classifier": "cpu", "ood_detector": "cpu"}], ids=str)
def test_it_loads_under_a_device_map(saved, device_map):
    model = PatchViTForImageClassification.from_pretrained(saved, device_map=device_map, offload_folder="offloaded")
    assert_has_the_detector(model)


def test_it_is_no_part_of_the_head_that_lora_trains():
    peft = pytest.importorskip("peft")
    model = fitted(vit_config())
    assert model.head_modules() == [model.classifier]
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"]))
    assert_has_the_detector(adapted.merge_and_unload())


@pytest.mark.parametrize(
    ("model_class", "overrides"),
    [
        (PatchViTForImageClassification, {"num_labels": 5}),
        (PatchViTForImageClassification, {"pooling": "cls_mean"}),
        (PatchViTForSemanticSegmentation, {}),
        (PatchViTModel, {}),
    ],
)
def test_a_new_head_drops_it(saved, model_class, overrides):
    model = model_class.from_pretrained(saved, **overrides)
    assert model.ood_detector is None
    assert not [key for key in model.untrained_keys if "ood" in key]
    model.save_pretrained("again")
    assert model_class.from_pretrained("again").ood_detector is None


def test_the_stock_trainers_checkpoint_has_it():
    args = TrainingArguments("run", max_steps=1, save_steps=1, use_cpu=True)
    Trainer(fitted(vit_config()), args, train_dataset=as_rows(labelled_images(2))).train()
    assert_has_the_detector(PatchViTForImageClassification.from_pretrained("run/checkpoint-1"))


def test_directions_must_fit_a_classifier():
    with pytest.raises(InputError, match=r"\(directions, 16\)"):
        fitted(vit_config()).set_ood_detector(torch.eye(3), 0.5)
    with pytest.raises(InputError, match="no linear classifier"):
        PatchViTModel(vit_config()).set_ood_detector(DIRECTIONS, 0.5)


def test_exports_keep_the_detector_or_leave_it_out_cleanly():
    released = FIXTURES / "format-2" / "finished"
    export(released, "stock", to="transformers")
    assert not [key for key in load_file("stock/model.safetensors") if "ood" in key]
    export(released, "graph")
    session = onnxruntime.InferenceSession("graph/model.onnx")
    inputs = AutoImageProcessor.from_pretrained(released)(sorted(released.glob("input*.png")), return_tensors="np")
    [is_unfamiliar] = session.run(["unfamiliar"], dict(inputs))
    assert is_unfamiliar.tolist() == [0, 0, 1, 0]
