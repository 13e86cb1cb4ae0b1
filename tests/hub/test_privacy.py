"""Nothing that a push uploads names a person, a path or a secret."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from fake_hub import WRITE_TOKEN
from huggingface_hub import ModelCard
from safetensors.torch import load
from tiny import BLOCKS, assert_same_scores, noise_image, save_image, vit_config, vit_processor
from transformers import SchedulerType

from hf_vit_igpt import (
    PatchViTForImageClassification,
    TransReIDConfig,
    TransReIDForReidentification,
    evaluate,
    push,
    train,
)
from hf_vit_igpt.hub.public_command import public_command

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "max_steps": 2}
RELEASED_CARD = """---
license: mit
language: en
base_model: owner/base
model-index:
- name: Alice_run
  results:
  - task: {type: image-feature-extraction}
    dataset: {name: Alice_photos, type: imagefolder, split: test}
    metrics: [{type: map, value: 0.75}]
---

<!-- Written by hf-vit-igpt, which rewrites this file unless this line is removed. -->

# Alice\\_run

The training data is Alice\\_photos. Its classes are: Alice, Bob.

![Learning curves](curves.png)

![Samples](samples.png)

```sh
hf-vit-igpt train reid --exclude '*Alice*'
```
"""


def files_that_hold(hub, *secrets):
    """In any commit of any repository."""
    commits = [files for repo in (*hub.repos.values(), *hub.spaces.values()) for files in repo.commits.values()]
    assert any(commits)
    return {
        name
        for files in commits
        for name, content in files.items()
        if any(str(secret).encode() in name.encode() + content for secret in secrets)
    }


def test_the_command_shows_numbers_choices_and_hub_ids_and_no_other_text():
    Path("Alice/model").mkdir(parents=True)
    shown = {"seed": 3, "muon": True, "image_size": [8, 12], "teacher": "owner/teacher@v1", "layout": "coco"}
    hidden = {
        "exclude": ["*Alice*"],
        "group_by": r"Alice_(\d+)",
        "label_column": "Alice",
        "class_names": [1001, 1002],
        "feature_model": "Alice/model",
        "deepspeed": {"path": "Alice"},
        "an_option_of_the_future": "Alice",
    }
    omitted = {"hub_token": "Alice", "push_to_hub": True, "run_name": "Alice", "folds": None}
    options = shown | {"lr_scheduler_type": SchedulerType.COSINE} | hidden | omitted
    command = public_command("reid", "Alice/model", Path("Alice"), options)
    assert shlex.split(command.replace("\\\n", "")) == shlex.split(
        "hf-vit-igpt train reid --model MODEL --data DATA --seed 3 --muon True --image_size 8 12 "
        "--teacher owner/teacher@v1 --layout coco --lr_scheduler_type cosine "
        + "".join(f"--{name} {name.upper()} " for name in hidden)
        + "--output_dir run"
    )


@pytest.mark.parametrize("recipe", [{"ema_decay": 0.9}, {"lora_rank": 2}], ids=["ema", "lora"])
def test_a_run_with_its_checkpoints_and_its_space(hub, shades, classifier, tmp_path, recipe):
    data = shutil.copytree(shades, tmp_path / "Alice_photos")
    base = shutil.copytree(classifier, tmp_path / "Alice_base")
    output = tmp_path / "Alice_run"
    output.mkdir()
    (output / "Alice_script.py").write_text("print('mine')")
    pushing = {"hub_model_id": "owner/model", "hub_token": WRITE_TOKEN, "hub_strategy": "checkpoint"}
    options = {"max_steps": 2, "save_steps": 1, "exclude": "*Alice_twin*", "method": "finetune", **recipe}
    train("classification", data, output, model=base, push_to_hub=True, **pushing, **options)
    push(output, "owner/again", space=True)

    assert files_that_hold(hub, "Alice", tmp_path, WRITE_TOKEN) == set()
    files = hub.repos["owner/model"].files()
    assert {name for name in files if name.endswith(".png")} == {"curves.png", "report/confusion_matrix.png"}
    assert json.loads(files["last-checkpoint/trainer_state.json"])["global_step"] == 2
    assert not [file for file in output.rglob("*.*") if WRITE_TOKEN.encode() in file.read_bytes()]


def test_a_card_does_not_keep_the_name_of_its_folder(hub, shades):
    train("classification", shades, "Alice_run", model="vit-nano", **SMALL)
    push("Alice_run", "owner/model")
    assert files_that_hold(hub, "Alice") == set()
    assert "\n# model\n" in hub.repos["owner/model"].files()["README.md"].decode()


def test_only_the_validation_hashes_go_up_and_they_find_the_split_again(hub, classifier, shades):
    push(classifier, "owner/model")
    record = load(hub.repos["owner/model"].files()["split.safetensors"])
    assert len(record["train_keys"]) == len(record["train_groups"]) == 0
    expected = json.loads((classifier / "results.json").read_text())["validation"]
    assert_same_scores(evaluate("owner/model", shades, split="validation"), expected)


def test_identities_are_not_uploaded(hub, tmp_path):
    for index in range(24):
        save_image(tmp_path / f"people/Alice_{index % 6}/{index}.png", noise_image(8, 8, index))
    shape = {"image_size": 8, "patch_size": 4, "patch_stride": 2, "per_device_train_batch_size": 8}
    pushing = {"push_to_hub": True, "hub_strategy": "checkpoint"}
    train("reid", "people", "run", model="transreid-nano", **BLOCKS, **shape, max_steps=1, **pushing)
    assert files_that_hold(hub, "Alice") == set()


def test_reconstructions_of_the_users_images_stay_local(hub, autoencoder):
    assert (autoencoder / "samples.png").exists()
    push(autoencoder, "owner/model")
    assert [name for name in hub.repos["owner/model"].files() if name.endswith(".png")] == ["curves.png"]


def test_a_released_folder_goes_up_without_its_names_and_with_its_scores(hub):
    config = TransReIDConfig(**BLOCKS, image_size=8, patch_size=4, num_labels=2, task="reid")
    TransReIDForReidentification(config).save_pretrained("old")
    vit_processor().save_pretrained("old")
    released = {"format_version": 1, "id2label": {0: "Alice", 1: "Bob"}, "label2id": {"Alice": 0, "Bob": 1}}
    Path("old/config.json").write_text(json.dumps(json.loads(Path("old/config.json").read_text()) | released))
    Path("old/README.md").write_text(RELEASED_CARD)
    Path("old/validation_split.safetensors").write_text("hashes")
    Path("old/curves.png").write_text("curves")
    Path("old/samples.png").write_text("a photo of Alice")
    push("old", "owner/model")

    assert files_that_hold(hub, "Alice") == set()
    files = hub.repos["owner/model"].files()
    card = ModelCard(files["README.md"].decode()).data
    assert (card.license, card.language, card.base_model) == ("mit", "en", "owner/base")
    assert [(each.dataset_split, each.metric_type, each.metric_value) for each in card.eval_results] == [
        ("test", "map", 0.75)
    ]
    assert (files["curves.png"], files["validation_split.safetensors"]) == (b"curves", b"hashes")
    assert Path("old/README.md").read_text() == RELEASED_CARD


def test_saving_again_keeps_the_precision_and_a_subclasss_head(hub):
    class Mine(PatchViTForImageClassification):
        pass

    for name, model in (("half", PatchViTForImageClassification(vit_config()).half()), ("mine", Mine(vit_config()))):
        push(model, f"owner/{name}", processor=vit_processor())
        uploaded = load(hub.repos[f"owner/{name}"].files()["model.safetensors"])
        torch.testing.assert_close(uploaded, model.state_dict(), rtol=0, atol=0)
