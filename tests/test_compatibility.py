"""What users saved with a release, or wrote against one, works in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from cases import CASES
from public_surface import RECORD, surface
from safetensors.torch import load_file
from saved_formats import FIXTURES, folder_of
from tiny import write_class_folders
from transformers import AutoImageProcessor

import hf_vit_igpt


def test_every_class_has_a_fixture():
    assert set(FIXTURES.glob("format-*/models/*")) == set(map(folder_of, CASES)), "run tests/saved_formats.py"


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*/models/*")), ids=lambda path: path.name)
def test_a_saved_model_gives_the_outputs_that_it_gave(folder):
    model, info = getattr(hf_vit_igpt, folder.name.split("-")[0]).from_pretrained(folder, output_loading_info=True)
    inputs = AutoImageProcessor.from_pretrained(folder)(folder / "input.png", return_tensors="pt")
    assert not any(info.values())
    torch.testing.assert_close(
        model(**inputs)[0], load_file(folder / "expected.safetensors")["output"], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*/run")), ids=lambda path: path.parent.name)
def test_a_saved_recipe_and_checkpoint_resume_to_the_same_end(cli, folder):
    shutil.copytree(folder, "run")
    write_class_folders(Path("data"), 10)
    cli("train", "classification", "--config", "run/recipe.yaml", "--output_dir", "run", "--resume_from_checkpoint")
    ended, expected = load_file("run/model.safetensors"), load_file("run/expected.safetensors")
    for weights in (ended, expected):  # the keys' bias has no effect, so Adam moves it by rounding noise alone
        weights["vit.blocks.0.attention.qkv.bias"][8:16] = 0
    torch.testing.assert_close(ended, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json"])
def test_a_later_format_is_refused(cli, name):
    shutil.copytree(FIXTURES / "format-1" / "models" / "PatchViTForImageClassification", "model")
    file = Path("model", name)
    file.write_text(file.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "upgrade hf-vit-igpt" in cli("predict", "model", "model/input.png", fails=True).error


def test_the_public_surface_is_the_recorded_one():
    recorded, current = json.loads(RECORD.read_text()), surface()
    lost = {name: set(entries) - set(current.get(name, ())) for name, entries in recorded.items()}
    assert not any(lost.values()), "programs rely on these"
    new = {name: set(entries) - set(recorded.get(name, ())) for name, entries in current.items()}
    assert not any(new.values()), "if these are meant to stay for good, run tests/public_surface.py"
