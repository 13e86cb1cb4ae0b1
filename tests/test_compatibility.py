"""What users saved with a release, or wrote against one, works in every later one."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from saved_formats import FIXTURES
from tiny import write_class_folders


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*/run")), ids=lambda path: path.parent.name)
def test_a_saved_recipe_and_checkpoint_resume_to_the_same_end(cli, folder):
    shutil.copytree(folder, "run")
    write_class_folders(Path("data"), 10)
    cli("train", "classification", "--config", "run/recipe.yaml", "--output_dir", "run", "--resume_from_checkpoint")
    ended, expected = load_file("run/model.safetensors"), load_file("run/expected.safetensors")
    for weights in (ended, expected):  # the keys' bias has no effect, so Adam moves it by rounding noise alone
        weights["vit.blocks.0.attention.qkv.bias"][8:16] = 0
    ended = {name: ended[name] for name in expected}  # the out-of-distribution detector was in the config
    torch.testing.assert_close(ended, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json"])
def test_a_later_format_is_refused(cli, name):
    shutil.copytree(FIXTURES / "format-1" / "models" / "PatchViTForImageClassification", "model")
    file = Path("model", name)
    file.write_text(file.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "upgrade hf-vit-igpt" in cli("predict", "model", "model/input.png", fails=True).error
