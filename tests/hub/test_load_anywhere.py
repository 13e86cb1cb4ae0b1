import logging
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import CASES
from safetensors.torch import load_file
from tiny import noise_image, save_image, scrambled, vit_config, vit_processor
from transformers import AutoImageProcessor, AutoModel, AutoModelForCausalLM, pipeline

from hf_vit_igpt import PatchViTForImageClassification


@pytest.mark.slow
def test_every_class_loads_without_the_package(hub, monkeypatch):
    photo, jobs, expected = save_image(Path("photo.png"), noise_image(20, 30)), [], []
    for index, case in enumerate(CASES):
        model, processor = scrambled(case.model()), case.processor()
        source = f"owner/model-{index}" if index % 4 == 2 else f"model.v{index}"
        for part in (model, processor):
            (part.push_to_hub if "/" in source else part.save_pretrained)(source)
        inputs = processor(photo, return_tensors="pt")
        backbone = model if case.auto_class is AutoModel else model.base_model
        expected.append({"first": model(**inputs)[0], "again": model(**inputs)[0], "backbone": backbone(**inputs)[0]})
        jobs.append(f"{source}:{case.auto_class.__name__}")
    subprocess.run([sys.executable, Path(__file__).parents[1] / "without_package.py", *jobs], check=True)
    torch.testing.assert_close([load_file(f"outputs{index}.safetensors") for index in range(len(CASES))], expected)


def test_a_users_files_are_neither_replaced_nor_copied():
    class Mine(PatchViTForImageClassification):
        pass

    Mine(vit_config()).save_pretrained("subclass")
    assert not Path("subclass", Path(__file__).name).exists()
    for name, part in (("layers.py", PatchViTForImageClassification(vit_config())), ("images.py", vit_processor())):
        Path(name).write_text("mine = True")
        with pytest.raises(FileExistsError, match=name):
            part.save_pretrained(".")
        assert Path(name).read_text() == "mine = True"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("task", "source"),
    [
        ("image-classification", "classifier"),
        ("image-segmentation", "segmenter"),
        ("object-detection", "detector"),
        ("image-feature-extraction", "classifier"),
        ("image-feature-extraction", "next_pixel_model"),
        ("image-completion", "next_pixel_model"),
        ("image-completion", "masked_pixel_model"),
    ],
)
def test_pipelines_need_no_flag_and_warn_of_nothing(task, source, request, caplog, monkeypatch):
    folder = request.getfixturevalue(source)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    warnings.filterwarnings("ignore", "'mode' parameter")  # transformers' own call, under Pillow 11.3
    caplog.clear()
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "n")
    assert pipeline(task, str(folder))(noise_image()) is not None
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == prompts == []


def test_the_feature_pipeline_gives_the_backbones_output(classifier):
    inputs = AutoImageProcessor.from_pretrained(classifier)(noise_image(), return_tensors="pt")
    found = pipeline("image-feature-extraction", str(classifier), pool=True)(noise_image(), return_tensors=True)
    torch.testing.assert_close(found, AutoModel.from_pretrained(classifier)(**inputs).pooler_output)


def test_the_completion_pipeline_agrees_with_sample(next_pixel_model):
    processor, photos = AutoImageProcessor.from_pretrained(next_pixel_model), [noise_image(seed=n) for n in range(3)]
    prefixes = processor(photos)["input_ids"][:, :16]
    expected = processor.decode(
        AutoModelForCausalLM.from_pretrained(next_pixel_model).sample(3, prefix=prefixes, temperature=0)
    )
    complete = pipeline("image-completion", str(next_pixel_model))
    found = complete(photos, num_images=2, keep=0.25, temperature=0, batch_size=2)
    assert np.array_equal(found, [[image, image] for image in expected])
    assert np.array_equal(complete(photos[0], seed=1), complete(photos[0], seed=1))
