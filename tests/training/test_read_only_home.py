"""In many containers nothing can be written to the home folder. A path below a file stands in, even for root."""

import shutil
from pathlib import Path

import datasets
import evaluate.config
import pytest
from huggingface_hub import constants

from hf_vit_igpt import Predictor, hardware


@pytest.fixture
def unwritable_home(monkeypatch, tmp_path):
    home = tmp_path / "home"
    home.touch()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_XET_CACHE", str(home / "xet"))
    for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_XET_CACHE"):
        monkeypatch.setattr(constants, name, str(home / name))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "datasets")
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", home / "metrics")


def publish(hub, name, folder):
    hub.add(name, {file.name: file.read_bytes() for file in folder.glob("*.*")})


def test_the_commands_work_on_a_zip_and_a_model_from_the_hub(cli, hub, classifier, shades, unwritable_home):
    publish(hub, "owner/model", classifier)
    data = shutil.make_archive("data", "zip", shades)
    cli("inspect", data)
    cli("train", "classification", "--model", "owner/model", "--data", data, "--output_dir", "run", "--max_steps", 1)
    assert cli("evaluate", "run", "--data", data).result["num_images"] == 12
    assert cli("predict", "owner/model", shades / "test/dark/0.png").result["label"] == "dark"


def test_a_model_in_a_read_only_cache_is_still_found_offline(hub, classifier, monkeypatch):
    publish(hub, "owner/model", classifier)
    Predictor("owner/model")
    real_cache = constants.HF_HUB_CACHE
    Path("other").mkdir()
    monkeypatch.setenv("HF_XET_CACHE", "other")
    monkeypatch.setattr(hardware, "writable_folder", lambda _: Path("other").resolve())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Predictor("owner/model").model.config.class_names == ["bright", "dark"]
    assert real_cache != constants.HF_HUB_CACHE
