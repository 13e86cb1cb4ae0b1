"""What a release saved is brought to the newest format on loading."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from saved_formats import FIXTURES, NEWEST_MODELS
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoModelForImageClassification

import hf_vit_igpt
from hf_vit_igpt import TransGANConfig, TransReIDConfig, TransReIDForReidentification
from hf_vit_igpt.models.auto import FAMILIES
from hf_vit_igpt.models.migrations import FORMAT_VERSION, migrate

FINISHED = FIXTURES / "format-2" / "finished"
NAMED_IDENTITIES = FIXTURES / "format-2" / "models" / "TransReIDForReidentification-rotary_base-id2label"


def copy_with_fields(name, **fields):
    shutil.copytree(FIXTURES / "format-1" / "models" / name, "old")
    config = json.loads(Path("old/config.json").read_text()) | fields
    Path("old/config.json").write_text(json.dumps(config))
    return config


def model_class_of(folder):
    return getattr(hf_vit_igpt, folder.name.split("-")[0])


def test_every_family_has_a_fixture_of_the_newest_format():
    found = {model_class_of(folder).config_class for folder in NEWEST_MODELS.glob("*")}
    assert found == {family.config_class for family in FAMILIES}, "add it to tests/saved_formats.py, and run that"


@pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob("format-*/models/*")), ids=lambda path: f"{path.parts[-3]}-{path.name}"
)
def test_a_saved_model_gives_the_outputs_that_it_gave(folder):
    model, info = model_class_of(folder).from_pretrained(folder, output_loading_info=True)
    inputs = AutoImageProcessor.from_pretrained(folder)(folder / "input.png", return_tensors="pt")
    assert not any(info.values())
    torch.testing.assert_close(
        model(**inputs)[0], load_file(folder / "expected.safetensors")["output"], atol=1e-4, rtol=0
    )


def test_a_released_classifier_still_loads_after_only_its_config_is_saved_again(caplog):
    shutil.copytree(FINISHED, "edited")
    AutoConfig.from_pretrained("edited", id2label={0: "day", 1: "night"}).save_pretrained("edited")
    model = AutoModelForImageClassification.from_pretrained("edited")
    assert model.ood_detector is None
    assert not model.untrained_keys
    assert "no out-of-distribution detector" in caplog.text


def test_a_released_classifier_flags_the_images_that_it_flagged():
    expected = [result["unfamiliar"] for result in json.loads((FINISHED / "expected.json").read_text())]
    processor = AutoImageProcessor.from_pretrained(FINISHED)
    inputs = processor(sorted(FINISHED.glob("input*.png")), return_tensors="pt")
    released = AutoModelForImageClassification.from_pretrained(FINISHED)
    released.save_pretrained("again")
    processor.save_pretrained("again")
    for model in (released, AutoModelForImageClassification.from_pretrained("again")):
        assert model.ood_detector(model.vit(**inputs).pooler_output).tolist() == expected
    for name in ("config.json", "preprocessor_config.json"):
        assert json.loads(Path("again", name).read_text())["format_version"] == FORMAT_VERSION
    assert not {"familiarity", "needs_split_record"} & json.loads(Path("again/config.json").read_text()).keys()
    assert AutoModel.from_pretrained(FINISHED).ood_detector is None


@pytest.mark.parametrize(
    "load",
    [
        TransReIDForReidentification.from_pretrained,
        AutoModel.from_pretrained,
        AutoConfig.from_pretrained,
        lambda folder: TransReIDConfig.from_json_file(f"{folder}/config.json"),
    ],
)
def test_a_released_reid_model_loses_its_identities_names(load):
    assert "Private" in (NAMED_IDENTITIES / "config.json").read_text()
    load(NAMED_IDENTITIES).save_pretrained("again")
    assert "Private" not in Path("again/config.json").read_text()
    config = AutoConfig.from_pretrained("again")
    assert (config.num_labels, config.cameras) == (3, ["1", "2"])


@pytest.mark.parametrize("config_class", [TransGANConfig, AutoConfig])
def test_a_local_path_in_an_old_config_still_works_and_is_not_published(config_class):
    path = str(Path("private/encoder").absolute())
    stored = copy_with_fields("TransGANModel", feature_model=path)
    assert "private" not in json.dumps(migrate(stored).settings)
    config_class.from_pretrained("old").save_pretrained("again")
    assert "private" not in Path("again/config.json").read_text()
    assert TransGANConfig.from_pretrained("again").feature_model == path


def test_the_newest_format_passes_unchanged():
    settings = TransReIDConfig(id2label={0: "chosen", 1: "names"}).to_dict()
    migrated = migrate(settings)
    assert migrated.settings == settings
    assert migrated.tensors == {}
