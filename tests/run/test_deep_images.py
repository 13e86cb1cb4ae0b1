"""A run on 16-bit or float images finds their range, and everything that it saves reads them alike."""

import json
import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import transformers
from tiny import BLOCKS, IPT, noise_image, scrambled, vit_config, vit_processor

from hf_vit_igpt import InputError, PatchViTModel, Predictor, export, load_images, train
from hf_vit_igpt.data.rows import TEACHER
from hf_vit_igpt.tasks import CLASSIFICATION
from hf_vit_igpt.training.distillation import Teacher

SMALL = {**BLOCKS, "num_hidden_layers": 1, "max_steps": 1}


def write_tiffs(root, convert, **options):
    """Dark and bright images, with values from 0 to 255 before `convert`."""
    for index in range(8):
        name, low = ("dark", 0) if index % 2 else ("bright", 128)
        pixels = np.array(noise_image(low=low, high=low + 128, seed=index))
        Path(root, name).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(Path(root, name, f"{index}.tif"), convert(pixels), photometric="rgb", **options)
    return Path(root)


def twelve_bits(pixels):
    return pixels.astype(np.uint16) * 16


def card_example(folder):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    return code.replace('".", None', f'"{folder}", None')


@pytest.mark.parametrize(
    ("task", "preset", "convert"),
    [
        ("classification", "vit-nano", twelve_bits),
        ("next-pixel", "igpt-nano", lambda pixels: pixels * np.float32(9) - 50),
    ],
)
def test_a_preset_sees_deep_images_as_it_sees_the_same_in_8_bits(task, preset, convert):
    options = {"num_colors": 2} if task == "next-pixel" else {}
    inputs = []
    for root in (write_tiffs("bytes", np.asarray), write_tiffs("deep", convert)):
        processor = train(task, root, model=preset, validation_fraction=0, **SMALL, **options).processor
        (values,) = processor(root / "dark/1.tif").values()
        inputs.append(values)
    torch.testing.assert_close(*inputs, atol=1e-4, rtol=0)


@pytest.mark.skipif(find_spec("openvino") is None, reason="needs the openvino extra")
def test_a_pretrained_models_export_and_card_agree_with_predict(one_openvino_core):
    scrambled(PatchViTModel(vit_config()), 0.1).save_pretrained("backbone")
    vit_processor().save_pretrained("backbone")
    train("classification", write_tiffs("data", twelve_bits), "run", model="backbone", method="head")
    predictor = Predictor("run")
    assert predictor.processor.read("data/bright/0.tif").max() > 0.95
    expected = predictor("data/bright/0.tif")

    export("run", "exported", to="openvino")
    found = runpy.run_path("exported/predict.py")["predict"]("data/bright/0.tif")
    assert (found["label"], found["score"]) == (expected.label, pytest.approx(expected.score, abs=1e-3))

    printed = []
    exec(card_example("run").replace("photo.jpg", "data/bright/0.tif"), {"print": printed.extend})
    assert printed[0] == {"label": expected.label, "score": pytest.approx(expected.score, abs=0.01)}

    with pytest.raises(InputError, match="pixel_ranges"):
        export("run", "stock", to="transformers")


def test_a_preset_takes_an_infrared_band_and_its_cards_example_runs():
    data = write_tiffs("data", lambda pixels: twelve_bits(pixels[..., [0, 1, 2, 0]]), extrasamples=["unspecified"])
    train("classification", data, "run", model="vit-nano", **SMALL)
    assert json.loads(Path("run/config.json").read_text())["num_channels"] == 4
    printed = []
    exec(card_example("run").replace("image.tif", "data/dark/1.tif"), {"print": printed.append})
    assert printed[0].logits.softmax(1).max().item() == pytest.approx(Predictor("run")("data/dark/1.tif").score)


def test_a_restorations_range_covers_its_darker_inputs():
    for folder, low in (("input", 0), ("target", 2000)):
        Path("data", folder).mkdir(parents=True)
        for index in range(4):
            tifffile.imwrite(f"data/{folder}/{index}.tif", np.array(noise_image(seed=index), np.uint16) + low)
    run = train("restoration", "data", model="ipt-nano", validation_fraction=0, **IPT, max_steps=1)
    assert run.processor.pixel_ranges == {"integer": [0, 2255]}


def test_a_stock_teacher_reads_deep_images_in_the_students_range():
    names = {0: "bright", 1: "dark"}
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], id2label=names)
    transformers.ResNetForImageClassification(config).save_pretrained("resnet")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("resnet")
    teacher = Teacher.load("resnet", CLASSIFICATION, None)
    soft_labels = []
    for root in (write_tiffs("bytes", np.asarray), write_tiffs("deep", twelve_bits)):
        images = load_images(root, validation_fraction=0)["train"]
        student = vit_config(num_labels=2, id2label=names)
        soft_labels.append(teacher.add_soft_labels(images, student, pixel_ranges={"integer": [0, 4080]})[TEACHER][:])
    assert soft_labels[0] == soft_labels[1]
