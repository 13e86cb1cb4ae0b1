import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import numpy as np
import pytest
import skimage.data
import torch
import yaml
from datasets import Dataset
from PIL import Image, ImageEnhance, ImageOps
from tiny import assert_same_scores
from trees import scene, write

from hf_vit_igpt import InputError, evaluate, load_images, train
from hf_vit_igpt.data import lookalikes
from hf_vit_igpt.data.image_keys import image_key
from hf_vit_igpt.data.split_record import SplitRecord
from hf_vit_igpt.hub.model_card import measured_score

SMALL = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "image_size": 16, "max_steps": 1}


def scenes(folder, seeds, edit=lambda image: image):
    return {f"{folder}/{seed % 2}/{seed}.png": edit(scene(seed, 32)) for seed in seeds}


def brighten(image):
    return ImageEnhance.Brightness(image).enhance(1.1)


def test_every_output_has_the_score_without_leaks(cli, capsys):
    write(scenes("train", range(12)) | scenes("test", [0, 1]) | scenes("test", [2], brighten))
    write(scenes("test", range(20, 25)))
    run = train("classification", "data", "run", **SMALL)
    sentence = "3 of the 8 test images are copies of training images. Without these leaks: accuracy"
    assert sentence in capsys.readouterr().err
    for name in ("README.md", "report/report.html"):
        assert sentence in Path("run", name).read_text()
    assert "without_leaks" not in run.scores["validation"]

    saved = json.loads(Path("run/results.json").read_text())["test"]["without_leaks"]
    assert saved["num_images"] == 5
    assert measured_score("run", "accuracy") == f"test without leaks accuracy {round(saved['accuracy'], 4)}"
    assert_same_scores(evaluate("run", write(scenes(".", range(20, 25)), "clean")), saved)
    again = cli("evaluate", "run", "--data", "data", "--report_dir", "report")
    assert_same_scores(again.result["without_leaks"], saved)
    assert sentence in again.log
    assert sentence in Path("report/report.html").read_text()


def test_a_given_validation_split_leaks_and_the_record_knows_exact_copies_without_the_train_split():
    write(scenes("train", range(8)) | scenes("val", [0, 1, 20, 21, 22]) | scenes("test", [2, 3]))
    run = train("classification", "data", "run", **SMALL)
    assert run.scores["validation"]["without_leaks"]["num_images"] == 3
    assert run.scores["test"]["without_leaks"] == {"num_images": 0}
    assert "too few images are left" in Path("run/README.md").read_text()
    shutil.rmtree("data/train")
    for model in ("run", run):
        assert evaluate(model, "data", split="validation")["without_leaks"]["num_images"] == 3


@pytest.mark.parametrize(
    ("model", "data"), [("segmenter", "boxes"), ("next_pixel_model", "shades"), ("matcher", "market")]
)
def test_other_tasks_score_the_rest_as_they_would_score_it_alone(request, model, data):
    model = request.getfixturevalue(model)
    images = list(load_images(request.getfixturevalue(data), validation_fraction=0).values())[-1]
    rest = images.select(range(2, len(images)))
    scores = evaluate(model, {"train": images.select([0, 1]), "test": images}, batch_size=3)["without_leaks"]
    assert scores["num_images"] == len(rest)
    assert_same_scores(evaluate(model, {"test": rest}), scores)


@pytest.mark.parametrize(("model", "data"), [("detector", "squares"), ("gan", "shades"), ("matcher", "market")])
def test_a_rest_that_cannot_be_scored_has_only_its_size(request, model, data):
    """One image is left: without a box, without a covariance, or without a match."""
    images = list(load_images(request.getfixturevalue(data), validation_fraction=0).values())[-1]
    splits = {"train": images.select(range(1, len(images))), "test": images}
    assert evaluate(request.getfixturevalue(model), splits)["without_leaks"] == {"num_images": 1}


def test_copies_stay_on_one_side_under_any_time_limit():
    write(scenes(".", range(20)))
    write({name.replace(".png", "b.png"): image for name, image in scenes(".", range(20), brighten).items()})
    runs = [train("classification", "data", **SMALL, time_limit=limit) for limit in (None, 0.01)]
    records = [SplitRecord.attached_to(run.model) for run in runs]
    assert records[0].validation_keys.tolist() == records[1].validation_keys.tolist()
    assert records[1].validation_groups.tolist() == [0, 0, 1, 1]


@pytest.fixture
def bursts(monkeypatch, tmp_path):
    """Twenty scenes, each with its mirror image, which is no copy."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    files = {}
    for seed in range(20):
        files[f"{seed % 2}/{seed}_a.png"] = scene(seed, 32)
        files[f"{seed % 2}/{seed}_b.png"] = ImageOps.mirror(scene(seed, 32))
    return write(files)


class RowColors(torch.nn.Module):
    """A stand-in for DINOv2. Its features are the mean colours of 128 rows of pixels, which mirroring leaves alone."""

    device = "cpu"

    def forward(self, pixel_values):
        features = pixel_values[:, :, :128].mean(dim=3).flatten(1)
        return SimpleNamespace(last_hidden_state=features[:, None].expand(-1, 2, -1))


def recorded_group_by(folder):
    return yaml.safe_load(Path(folder, "recipe.yaml").read_text())["group_by"]


def held_out_files(run):
    keys = SplitRecord.attached_to(run.model).validation_keys
    return sorted(file.stem for file in Path("data").rglob("*.png") if image_key(file) in keys)


def test_lookalikes_are_grouped_whichever_model_is_trained(bursts, classifier, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lookalikes, "load_encoder", RowColors)
        pretrained = train("classification", bursts, "run", model=classifier, max_steps=1, validation_fraction=0.1)
    assert recorded_group_by("run") == "lookalikes"
    names = held_out_files(pretrained)
    assert names
    assert [name.replace("_a", "_b") for name in names[::2]] == names[1::2]

    # The encoder is now out of reach, so the features come from the cache.
    assert held_out_files(train("classification", bursts, **SMALL, group_by="lookalikes")) == names
    assert len(load_images(bursts, target="labels", group_by="lookalikes")["validation"]) == len(names)
    assert evaluate("run", bursts, split="validation", group_by="lookalikes")["num_images"] == len(names)

    shutil.rmtree("cache")
    resumed = train("classification", bursts, "run", max_steps=2, resume_from_checkpoint=True)
    assert (held_out_files(resumed), recorded_group_by("run")) == (names, "lookalikes")


def test_a_preset_loads_no_encoder(bursts, monkeypatch):
    monkeypatch.delattr(lookalikes, "load_encoder")
    train("classification", bursts, "run", **SMALL)
    assert recorded_group_by("run") == "duplicates"


def test_groups_from_a_template_need_no_encoder(bursts, classifier, monkeypatch):
    monkeypatch.delattr(lookalikes, "load_encoder")
    options = {"image_pattern": "{label}/{group}_*.png", "validation_fraction": 0.1}
    run = train("classification", bursts, model=classifier, max_steps=1, **options)
    assert SplitRecord.attached_to(run.model).validation_groups.tolist() == [0, 0, 1, 1]


def test_without_the_encoder_a_run_says_that_it_groups_only_duplicates(bursts, classifier, caplog):
    train("classification", bursts, "run", model=classifier, max_steps=1)
    assert "this run has group_by=duplicates" in caplog.text
    assert recorded_group_by("run") == "duplicates"
    with pytest.raises(InputError, match="needs facebook/dinov2-small"):
        train("classification", bursts, model=classifier, max_steps=1, group_by="lookalikes")


@pytest.mark.download
def test_the_published_encoder_groups_views_of_one_photo():
    names = ("astronaut", "coffee", "chelsea", "rocket", "brick", "grass", "gravel", "camera")
    images = [Image.fromarray(getattr(skimage.data, name)()).resize((160, 160)) for name in names]
    views = [view for image in images for view in (image, ImageOps.mirror(brighten(image)).crop((10, 10, 160, 160)))]
    groups = lookalikes.find_lookalikes(Dataset.from_dict({"image": views}), np.zeros(len(views)))
    assert groups[::2].tolist() == groups[1::2].tolist()
    assert len(set(groups)) > 5
