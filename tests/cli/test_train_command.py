import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from tiny import assert_same_scores, assert_same_weights, noise_image, save_image, write_class_folders
from transformers import AutoImageProcessor, AutoModelForCausalLM, AutoModelForImageClassification

SMALL = ("--hidden_size", 16, "--num_hidden_layers", 1)
RECIPES = sorted((Path(__file__).parents[2] / "training_scripts" / "recipes").glob("*.yaml"))


@pytest.fixture
def train(cli, shades):
    def run(*flags, task="classification", model="vit-nano", data=shades, output_dir="run", fails=False):
        return cli("train", task, "--model", model, "--data", data, "--output_dir", output_dir, *flags, fails=fails)

    return run


def test_a_run_leaves_a_whole_model_in_every_checkpoint(next_pixel_model):
    folders = [next_pixel_model, *next_pixel_model.glob("checkpoint-*")]
    assert len(folders) == 3
    for folder in folders:
        assert AutoModelForCausalLM.from_pretrained(folder).config.class_names == ["bright", "dark"]
        assert AutoImageProcessor.from_pretrained(folder).num_colors == 6
    assert sorted(path.name for path in (next_pixel_model / "samples").iterdir()) == [
        "step-000015.png",
        "step-000030.png",
    ]
    assert (next_pixel_model / "curves.png").exists()


def test_train_prints_what_it_found_and_the_scores_that_evaluate_gives(cli, train, shades):
    run = train(*SMALL, "--max_steps", 2)
    assert "train: 36 images in 2 classes (bright: 18, dark: 18)" in run.log
    assert_same_scores(cli("evaluate", "run", "--data", shades).result, run.result["test"])


def test_the_saved_recipe_repeats_the_run(cli, train):
    train(*SMALL, "--max_steps", 3, "--mixup_alpha", 0.3, "--class_weights", 1, 2, "--image_size", 8, 12)
    cli("train", "classification", "--config", "run/recipe.yaml", "--output_dir", "again")
    assert_same_weights(*map(AutoModelForImageClassification.from_pretrained, ("run", "again")))


def test_flags_win_over_the_recipe_and_exponents_are_numbers(train):
    Path("recipe.yaml").write_text("learning_rate: 1e-4\nmax_steps: 50\neval_strategy: no\n")
    train(*SMALL, "--config", "recipe.yaml", "--max_steps", 1)
    used = yaml.safe_load(Path("run/recipe.yaml").read_text())
    assert (used["learning_rate"], used["max_steps"], used["eval_strategy"]) == (1e-4, 1, "no")


def test_resuming_from_the_command_line(train):
    flags = (*SMALL, "--max_steps", 5, "--save_steps", 3, "--num_colors", 4)
    igpt = {"task": "masked-pixel", "model": "igpt-nano"}
    whole = train(*flags, **igpt).result
    resumed = train(*flags, "--resume_from_checkpoint", "run/checkpoint-3", output_dir="resumed", **igpt).result
    assert_same_scores(resumed["test"], whole["test"])


def test_an_earlier_run_is_not_overwritten_unasked(train):
    train(*SMALL, "--max_steps", 2)
    assert "already holds a model" in train(*SMALL, "--max_steps", 1, fails=True).error
    train(*SMALL, "--max_steps", 1, "--overwrite_output_dir")
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("flags", "others", "message"),
    [
        ((), {"data": "nowhere"}, "nowhere does not exist"),
        ((), {"model": "vit-nanno"}, "no model folder, Hub id (owner/name) or preset"),
        ((), {"task": "next-pixel"}, "ViT does not fit the next-pixel task"),
        ((), {"task": "segmentation"}, "no masks"),
        (("--learning_rat", 1), {}, "unknown flag --learning_rat; did you mean --learning_rate?"),
        (("--learning_rate", "fast"), {}, "invalid float value"),
        (("--num_colors", 4), {}, "num_colors: not a training argument"),
        (("--config", "absent.yaml"), {}, "absent.yaml does not exist"),
        (("--config", "typo.yaml"), {}, "unknown key max_step; did you mean max_steps?"),
        (("--image_size", 30, "--patch_size", 4), {}, "does not divide"),
        (("--class_weights", 1, 2, 3), {}, "2 numbers"),
        (("--metric_for_best_model", "f1"), {}, "not among this task's scores: loss, accuracy, macro_f1"),
        (("--report_to", "nowhere"), {}, "nowhere"),
        (("--gradient_accumulation_steps", 0), {}, "at least 1"),
        (("--resume_from_checkpoint",), {}, "no checkpoint to resume"),
    ],
    ids=str,
)
def test_a_mistake_gets_one_line_before_training(train, flags, others, message):
    Path("typo.yaml").write_text("max_step: 3\n")
    run = train(*flags, fails=True, **others)
    assert run.error.startswith("error: ")
    assert message in run.error
    assert not list(Path().glob("run/*"))


def test_a_run_inside_its_data_is_no_class_and_spares_the_users_files(train, shades):
    shutil.copytree(shades / "train", "photos")
    save_image(Path("photos/run/samples.png"))
    Path("photos/run/recipe.yaml").write_text("max_steps: 1\ndataloader_drop_last: true\n")
    for _ in range(2):
        flags = (*SMALL, "--config", "photos/run/recipe.yaml", "--overwrite_output_dir")
        assert "36 images in 2 classes" in train(*flags, data="photos", output_dir="photos/run").log
        assert Path("photos/run/recipe.yaml").read_text().startswith("max_steps")


def test_a_run_does_not_replace_what_it_starts_from(train, classifier):
    shutil.copytree(classifier, "run")
    for model, flags in (("run/checkpoint-15", ()), ("run", ("--lora_rank", 2))):
        assert "which it starts from" in train("--overwrite_output_dir", *flags, model=model, fails=True).error


def test_masks_numbered_otherwise_than_the_model_are_not_mixed_up(cli, train, segmenter, boxes):
    shutil.copytree(boxes, "renamed")
    Path("renamed/id2label.json").write_text(json.dumps({"0": "box", "1": "ground"}))
    assert "id 0 means 'box'" in cli("evaluate", segmenter, "--data", "renamed", fails=True).error
    assert "starts afresh" in train("--max_steps", 1, task="segmentation", model=segmenter, data="renamed").log
    assert json.loads(Path("run/config.json").read_text())["id2label"] == {"0": "box", "1": "ground"}


def test_unlabelled_images_train_an_igpt_but_no_classifier(train, shades):
    flat = shades / "train" / "dark"
    assert "no labels" in train(data=flat, fails=True).error
    run = train(*SMALL, "--max_steps", 1, "--num_colors", 4, task="next-pixel", model="igpt-nano", data=flat)
    assert run.result["validation"]["num_images"] == 2


def test_fine_tuning_keeps_the_head_only_for_the_same_classes(train, classifier, tmp_path):
    renamed = write_class_folders(tmp_path / "renamed", 4)
    (renamed / "dark").rename(renamed / "night")
    frozen = ("--max_steps", 1, "--learning_rate", 1e-30)
    train(*frozen, model=classifier, output_dir="same")
    train(*frozen, model=classifier, data=renamed, output_dir="other")
    start, same, other = map(AutoModelForImageClassification.from_pretrained, (classifier, "same", "other"))
    assert_same_weights(same.classifier, start.classifier)
    assert_same_weights(other.vit, start.vit)
    assert not torch.equal(other.classifier.weight, start.classifier.weight)
    assert other.config.class_names == ["bright", "night"]


@pytest.mark.parametrize("source", ["next_pixel_model", "masked_pixel_model"])
def test_an_igpt_fine_tunes_with_the_joint_loss(train, source, request):
    flags = ("--max_steps", 10, "--learning_rate", 1e-2, "--generative_loss_weight", 1)
    assert train(*flags, model=request.getfixturevalue(source)).result["test"]["accuracy"] == 1


def test_multi_label_classification(cli, train, tmp_path):
    rows = []
    for index in range(40):
        lit = [channel for channel in range(2) if index >> channel & 1]
        image = noise_image(seed=index, high=50).point(
            [value + 200 * (c in lit) for c in range(3) for value in range(256)]
        )
        save_image(tmp_path / "lights" / f"{index}.png", image)
        rows.append({"file_name": f"{index}.png", "labels": [["red", "green"][channel] for channel in lit]})
    (tmp_path / "lights" / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = train(*SMALL, "--max_steps", 30, "--learning_rate", 1e-2, "--eval_strategy", "no", data="lights")
    assert run.result["validation"]["accuracy"] == 1
    records = cli("predict", "run", "lights/0.png", "lights/1.png", "lights/3.png").records
    assert [sorted(record["labels"]) for record in records] == [[], ["red"], ["green", "red"]]
    cli("evaluate", "run", "--data", "lights", "--report_dir", "report")
    assert [row["recall"] for row in json.loads(Path("report/per_class.json").read_text())] == [1, 1]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_shipped_recipes_take_steps(cli, recipe, request):
    """On stand-ins for their data and, where they name one, their pretrained model."""
    settings = yaml.safe_load(recipe.read_text())
    task = recipe.read_text().split("hf-vit-igpt train ")[1].split()[0]
    data = {"segmentation": "boxes", "detection": "squares", "restoration": "squares", "reid": "market"}
    flags = ["--data", request.getfixturevalue(data.get(task, "shades"))]
    if "/" in settings.get("model", "/"):
        stand_in = "next_pixel_model" if "igpt" in recipe.name else "detector" if task == "detection" else "classifier"
        flags += ["--model", request.getfixturevalue(stand_in), "--image_size", 8]
        flags += ["--patch_stride", 1] * ("patch_stride" in settings)
    elif settings["model"].startswith(("vit", "igpt")):
        flags += ["--hidden_size", 24, "--num_hidden_layers", 1, "--image_size", settings.get("patch_size", 8)]
    elif task == "gan":
        flags += ["--feature_model", request.getfixturevalue("classifier")]
    flags += ["--max_steps", 2, "--gradient_accumulation_steps", 1, "--output_dir", "run"]
    cli("train", task, "--config", recipe, *flags)
    assert json.loads(Path("run/trainer_state.json").read_text())["global_step"] == 2
