from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_hub import READ_TOKEN, WRITE_TOKEN
from huggingface_hub import CardData, ModelCard, snapshot_download
from safetensors.torch import load_file
from tiny import assert_same_scores, assert_same_weights, scrambled, vit_config, vit_processor
from transformers import AutoImageProcessor, AutoModelForCausalLM, AutoModelForImageClassification, TrainerCallback

import hf_vit_igpt
from hf_vit_igpt import (
    PatchViTForImageClassification,
    Predictor,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
    push,
)

WHOLE_MODEL = {"model.safetensors", "config.json", "preprocessor_config.json", "README.md", "layers.py", "images.py"}


@pytest.fixture
def train(cli, shades):
    def run(*flags, fails=False):
        small = ("--model", "vit-nano", "--hidden_size", 16, "--num_hidden_layers", 1, "--max_steps", 4)
        places = ("--data", shades, "--output_dir", Path("run").absolute())
        return cli("train", "classification", *small, *places, "--push_to_hub", *flags, fails=fails)

    return run


def assert_nothing_private(files, *places):
    for name, content in files.items():
        assert name.endswith((".json", ".py", ".md", ".png", ".safetensors"))
        assert not [secret for secret in (WRITE_TOKEN, *map(str, places)) if secret.encode() in content], name


def test_a_models_and_a_processors_own_push(hub):
    model, pixels = scrambled(PatchViTForImageClassification(vit_config())), torch.randn(2, 3, 8, 8)
    model.push_to_hub("owner/model", private=True, revision="draft")
    vit_processor().push_to_hub("owner/model", revision="draft")
    assert set(hub.repos["owner/model"].files("draft")) >= WHOLE_MODEL
    card = ModelCard(hub.repos["owner/model"].files("draft")["README.md"].decode())
    assert (card.data.pipeline_tag, "More Information Needed" in card.text) == ("image-classification", False)
    assert 'name, revision = "owner/model", "draft"' in card.text
    pulled = AutoModelForImageClassification.from_pretrained("owner/model", revision="draft")
    torch.testing.assert_close(pulled(pixels).logits, model(pixels).logits)
    assert AutoImageProcessor.from_pretrained("owner/model", revision="draft").to_dict() == vit_processor().to_dict()
    with pytest.raises(OSError):
        PatchViTForImageClassification.from_pretrained(
            "owner/model", revision="draft", token=False, force_download=True
        )


def test_the_push_command(cli, hub, next_pixel_model, shades):
    result = cli("push", next_pixel_model, "model", "--private", "--revision", "v1", "--license", "mit").result
    repo = hub.repos[result["repo_id"]]
    assert (repo.private, repo.files("main"), repo.branches["v1"]) == (True, {}, result["commit"])
    assert set(repo.files("v1")) >= WHOLE_MODEL | {"samples.png", "curves.png"}
    assert_nothing_private(repo.files("v1"), next_pixel_model, shades)
    card = ModelCard(repo.files("v1")["README.md"].decode())
    assert card.data.license == "mit"
    assert 'name, revision = "owner/model", "v1"' in card.text
    pulled = AutoModelForCausalLM.from_pretrained("owner/model", revision="v1")
    assert_same_weights(pulled, AutoModelForCausalLM.from_pretrained(next_pixel_model))


def test_training_pushes_checkpoints_then_the_scored_model(cli, train, hub, shades, tmp_path):
    result = train("--hub_model_id", "owner/model", "--hub_token", WRITE_TOKEN, "--save_steps", 2).result
    repo = hub.repos["owner/model"]
    assert (repo.messages[1], repo.messages[-1]) == ("Training in progress, step 2", "End of training")
    assert set(repo.files()) >= WHOLE_MODEL | {"report/confusion_matrix.png"}
    assert_nothing_private(repo.files(), tmp_path, shades)
    assert_same_scores(cli("evaluate", "owner/model", "--data", shades).result, result["test"])


def test_a_later_push_keeps_the_licence_and_a_card_written_on_the_hub(cli, hub, classifier):
    cli("push", classifier, "owner/model", "--license", "mit")
    cli("push", classifier, "owner/model")
    repo = hub.repos["owner/model"]
    assert ModelCard(repo.files()["README.md"].decode()).data.license == "mit"
    repo.commit({"README.md": b"My own words"})
    cli("push", classifier, "owner/model")
    assert repo.files()["README.md"] == b"My own words"
    cli("push", classifier, "owner/model", "--license", "apache-2.0")
    assert repo.files()["README.md"] == b"---\nlicense: apache-2.0\n---\nMy own words"


@pytest.mark.parametrize("route", ["push", "push_to_hub"])
def test_a_push_keeps_the_metadata_that_was_set_on_the_hub(hub, classifier, route):
    terms = {"license": "other", "license_name": "mine", "extra_gated_prompt": "Agree", "datasets": ["someone/data"]}
    card = f"---\n{CardData(**terms, tags=['birds']).to_yaml()}\n---\n"
    hub.add("owner/model", {"README.md": card.encode()})
    for _ in range(2):  # the second push finds a generated card
        if route == "push":
            push(classifier, "owner/model")
        else:
            Predictor(classifier).model.push_to_hub("owner/model")
    metadata = ModelCard(hub.repos["owner/model"].files()["README.md"].decode()).data.to_dict()
    assert {key: metadata.get(key) for key in terms} == terms
    assert {"birds", "hf-vit-igpt"} <= set(metadata["tags"])


def test_a_push_leaves_nothing_that_describes_the_earlier_model(hub, classifier, shades):
    options = {"max_steps": 1, "hidden_size": 16, "num_hidden_layers": 1, "dataset_name": "someone/shades"}
    hf_vit_igpt.train("classification", shades, "first", model="vit-nano", **options)
    push("first", "owner/model")
    repo = hub.repos["owner/model"]
    repo.commit({"notes.txt": b"mine"})
    push(PatchViTForImageClassification(vit_config()), "owner/model", processor=vit_processor())
    assert {name for name in repo.files() if not name.endswith(".py")} == {
        *(name for name in WHOLE_MODEL if not name.endswith(".py")),
        "notes.txt",
    }
    assert not {"model-index", "datasets"} & ModelCard(repo.files()["README.md"].decode()).data.to_dict().keys()


@pytest.mark.parametrize(
    ("options", "step_seconds", "pushed_steps"),
    [({}, 1, [1, 6]), ({}, 300, [1, 3, 5, 6]), ({"hub_always_push": True}, 1, [1, 2, 3, 6])],
)
def test_checkpoints_leave_commits_for_the_final_push(hub, shades, monkeypatch, options, step_seconds, pushed_steps):
    class WaitForUploads(TrainerCallback):
        def on_save(self, *args, **kwargs):
            trainer.push_in_progress.wait_until_done()

    clock = SimpleNamespace(monotonic=lambda: trainer.state.global_step * step_seconds)
    monkeypatch.setattr("hf_vit_igpt.training.sharing.time", clock)
    monkeypatch.setattr("hf_vit_igpt.training.sharing._MAX_PUSHES_PER_HOUR", 3)
    args = VisionTrainingArguments("run", max_steps=6, save_steps=1, push_to_hub=True, **options)
    model = PatchViTForImageClassification(vit_config(num_labels=2))
    data = load_images(shades)["train"]
    trainer = VisionTrainer(model, args, None, data, None, vit_processor(), callbacks=[WaitForUploads()])
    trainer.train()
    assert hub.repos["owner/run"].messages[1:] == [f"Training in progress, step {step}" for step in pushed_steps]


def test_a_checkpoint_from_the_hub_resumes_to_the_same_model(train, hub):
    train("--hub_strategy", "all_checkpoints", "--hub_always_push", "--save_steps", 2)
    expected = AutoModelForImageClassification.from_pretrained(Path("run").rename("first"))
    folder = snapshot_download("owner/run", allow_patterns="checkpoint-2/*", local_dir="downloaded")
    train("--hub_strategy", "end", "--save_steps", 2, "--resume_from_checkpoint", Path(folder, "checkpoint-2"))
    assert_same_weights(AutoModelForImageClassification.from_pretrained("run"), expected)


def test_commands_open_a_branch(cli, hub, classifier, shades):
    cli("push", classifier, "owner/model", "--revision", "v1")
    assert "owner/model@BRANCH" in cli("evaluate", "owner/model", "--data", shades, fails=True).error
    assert cli("evaluate", "owner/model@v1", "--data", shades).result["accuracy"] == 1


@pytest.mark.parametrize(
    ("token", "flags", "message"),
    [
        (None, (), "hf auth login"),
        (
            WRITE_TOKEN,
            ("--hub_model_id", "stranger/model"),
            "refused to write to stranger/model: No write access (403)",
        ),
        (READ_TOKEN, ("--hub_model_id", "owner/public"), "No write access"),
        (WRITE_TOKEN, ("--hub_model_id", "owner/public", "--hub_private_repo"), "is public"),
        (WRITE_TOKEN, ("--license", "mine"), "license"),
    ],
)
def test_a_push_that_would_fail_stops_the_run_before_it_trains(train, hub, monkeypatch, token, flags, message):
    hub.add("owner/public", {})
    monkeypatch.setenv("HF_TOKEN", token or "")
    assert message in train(*flags, fails=True).error
    assert not list(Path().glob("run/*"))


def test_a_failed_upload_loses_nothing_and_can_be_repeated(cli, train, hub):
    hub.storage_is_full = True
    run = train("--hub_revision", "draft", fails=True)
    assert "training goes on" in run.log
    assert hub.repos["owner/run"].files("draft") == {}
    hub.storage_is_full = False
    cli(*run.error.split("`")[-2].split()[1:])
    assert hub.repos["owner/run"].files("draft")["model.safetensors"] == Path("run/model.safetensors").read_bytes()


def test_the_trainers_push_reports_scores_of_the_weights_it_uploads(hub, shades):
    data, model = load_images(shades), PatchViTForImageClassification(vit_config(num_labels=2))
    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    worst_wins = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    args = VisionTrainingArguments("run", max_steps=3, learning_rate=3e-3, **every_step, **worst_wins)
    trainer = VisionTrainer(model, args, None, data["train"], data["validation"], vit_processor())
    trainer.train()
    test = trainer.evaluate(data["test"], metric_key_prefix="test")
    trainer.push_to_hub(license="mit", dataset="someone/shades")
    card = ModelCard.load("owner/run").data
    losses = {each.dataset_split: each.metric_value for each in card.eval_results if each.metric_type == "loss"}
    assert losses == pytest.approx({"validation": trainer.evaluate()["eval_loss"], "test": test["test_loss"]}, abs=1e-4)
    assert (card.license, card.datasets) == ("mit", ["someone/shades"])
    assert_same_weights(AutoModelForImageClassification.from_pretrained("owner/run"), model.cpu())


@pytest.mark.parametrize(("route", "status"), [("create", 503), ("validate", 502), ("commit", 503)])
def test_an_outage_is_waited_out_or_says_how_to_push_again(cli, hub, classifier, monkeypatch, route, status):
    monkeypatch.setattr("hf_vit_igpt.hub.uploading._RETRY_WAITS", (0, 0))
    hub.outages[route] = [status] * 3
    error = cli("push", classifier, "owner/model", "--revision", "next", fails=True).error
    assert f"saved in {classifier}; try again with `hf-vit-igpt push {classifier} owner/model --revision next`" in error
    assert "Expecting value" not in error
    hub.outages[route] = [status] * 2
    cli("push", classifier, "owner/model", "--revision", "next")
    assert "model.safetensors" in hub.repos["owner/model"].files("next")


def test_a_revision_may_hold_only_pickled_weights(hub, classifier):
    torch.save(load_file(classifier / "model.safetensors"), "weights.bin")
    files = {name: (classifier / name).read_bytes() for name in ("config.json", "preprocessor_config.json")}
    hub.add("owner/old", files | {"pytorch_model.bin": Path("weights.bin").read_bytes()})
    image = torch.rand(3, 8, 8)
    assert Predictor("owner/old@main")(image).top_k == Predictor(classifier)(image).top_k
