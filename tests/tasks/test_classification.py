"""Heads, time limits, calibration and what else makes a classifier's score hold."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Image as ImageFeature
from PIL import Image
from PIL.Image import fromarray
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from tiny import assert_same_weights, noise_image, vit_config
from transformers import pipeline
from trees import lines, scene, write

from hf_vit_igpt import InputError, PatchViTForImageClassification, Predictor, evaluate, explain, load_images, train
from hf_vit_igpt.data.split_record import SplitRecord
from hf_vit_igpt.metrics.calibration import calibration_error, wilson_interval
from hf_vit_igpt.tasks.classification.linear_probe import fit_linear_probe
from hf_vit_igpt.tasks.classification.temperature_scaling import fit_temperature
from hf_vit_igpt.tasks.image_level.features import LinearHead
from hf_vit_igpt.tasks.image_level.ood import fit_ood_detector, measure_similarities

TINTS = {"red": (1, 0.3, 0.3), "green": (0.3, 1, 0.3), "blue": (0.3, 0.3, 1)}
SMALL = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "image_size": 16}


def tinted(name, seed):
    return np.array(scene((len(name), seed), 32).point(lambda value: 100 + value // 2)) * TINTS[name]


def write_tints(names=("red", "green"), count=30, root="data"):
    files = {f"{name}/{i}.png": fromarray(tinted(name, i).astype(np.uint8)) for name in names for i in range(count)}
    return write(files, root)


def test_the_head_is_scikit_learns_logistic_regression():
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    features = 5 + 3 * (torch.randn(90, 6) + torch.eye(6)[labels])
    head = fit_linear_probe(features, labels, LinearHead(torch.zeros(3, 6), torch.zeros(3)), 0.3, None)
    standard = (features - features.mean(0)) / (features - features.mean(0)).std()
    expected = LogisticRegression(C=0.3, tol=1e-8).fit(standard, labels).predict_proba(standard)
    np.testing.assert_allclose(head(features).softmax(1), expected, atol=5e-3)


def test_a_head_changes_no_other_weight_and_finds_wrong_labels_and_strange_images(backbone):
    write_tints()
    Path("data/red/3.png").rename("data/green/stray.png")
    run = train("classification", "data", "run", model=backbone, method="head")
    assert torch.equal(run.model.vit.blocks[0].mlp.fc1.weight, Predictor(backbone).model.blocks[0].mlp.fc1.weight)
    first = json.loads(Path("run/report/label_issues.json").read_text())[0]
    assert (Path(first["path"]).name, first["suggested"], first["likely"]) == ("stray.png", "red", True)
    assert "green/stray.png" in Path("run/report/report.html").read_text()

    predictor = Predictor("run")
    own = predictor(tinted("red", 99).astype(np.uint8))
    strange = predictor(Image.new("RGB", (32, 32), "blue"))
    assert (own.label, own.unfamiliar, strange.unfamiliar) == ("red", False, True)
    assert run.scores["temperature"] != 1
    piped = pipeline("image-classification", "run")("data/red/0.png")[0]
    assert piped["score"] == pytest.approx(predictor("data/red/0.png").score, abs=1e-4)


def test_a_method_is_kept_in_the_recipe_which_resumes(cli, backbone):
    write_tints(count=12)
    flags = ("classification", "--data", "data", "--model", backbone, "--save_steps", 5)
    whole = cli("train", *flags, "--method", "finetune", "--max_steps", 8, "--output_dir", "run").result
    assert (whole["method"], whole["validation"]["accuracy"]) == ("finetune", 1)
    again = ("--config", "run/recipe.yaml", "--resume_from_checkpoint", "run/checkpoint-5", "--output_dir", "again")
    assert cli("train", "classification", *again).result["validation"] == whole["validation"]


def test_a_small_dataset_freezes_the_lowest_blocks_and_ends_with_a_fitted_head(backbone):
    run = train("classification", write_tints(TINTS, 12), model=backbone, head_learning_rate=0, num_train_epochs=1)
    start = Predictor(backbone).model
    changed = [name for name, value in start.named_parameters() if not value.equal(run.model.vit.get_parameter(name))]
    assert {name.split(".")[1] for name in changed} & {"patchify", "0", "1"} == {"1"}
    assert evaluate(run, "data")["accuracy"] == 1  # the steps left the head as random as it began


def test_the_refitted_head_and_the_temperature_can_be_switched_off(backbone):
    options = {"model": backbone, "max_steps": 1, "head_learning_rate": 0, "validation_fraction": 0.4}
    write_tints(count=20)
    plain = train("classification", "data", **options, refit_head=False, calibrate=False)
    scaled = train("classification", "data", **options, refit_head=False)
    assert plain.scores["temperature"] == 1 != scaled.scores["temperature"]
    assert plain.model.classifier.weight.abs().max() < 0.1  # as it was initialised
    expected = plain.model.classifier.weight / scaled.scores["temperature"]
    torch.testing.assert_close(scaled.model.classifier.weight, expected)


def test_a_resumed_run_freezes_what_it_froze_whatever_it_is_started_from(backbone):
    whole = train("classification", write_tints(count=18), "run", model=backbone, max_steps=6, save_steps=4)
    resumed = train("classification", "data", model="run/checkpoint-4", resume_from_checkpoint="run/checkpoint-4")
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.draws_plots
def test_a_run_draws_its_curves_and_its_report(shades):
    run = train("classification", shades, "run", **SMALL, max_steps=2, learning_rate=1e-30)
    for name in ("curves.png", "report/confusion_matrix.png", "report/mistakes.png"):
        assert np.asarray(Image.open(f"run/{name}")).std() > 10
    assert np.array_equal(run.plot(), Image.open("run/curves.png"))


def test_class_weights_reach_a_multi_label_head():
    features, labels = torch.randn(200, 2), (torch.arange(200) % 10 == 0).float()[:, None]
    head = fit_linear_probe(features, labels, LinearHead(torch.zeros(1, 2), torch.zeros(1)), 0.003, torch.tensor([9.0]))
    assert float(head(features).sigmoid().mean()) == pytest.approx(0.5, abs=0.05)


def test_a_model_without_features_of_its_own_is_not_refitted():
    run = train("classification", write_tints(TINTS, 12), **SMALL, method="finetune", max_steps=1, learning_rate=1e-30)
    assert run.model.classifier.weight.abs().max() < 0.1


def test_one_more_class_keeps_the_rows_of_the_others():
    old = train("classification", write_tints(count=4), **SMALL, max_steps=3).model
    write_tints(["blue"], 4)
    processor = train("classification", "data", **SMALL, max_steps=1).processor
    new = train(
        "classification", "data", model=old, processor=processor, max_steps=1, learning_rate=1e-30, calibrate=False
    ).model
    assert new.config.class_names == ["blue", "green", "red"]
    assert torch.equal(new.classifier.weight[1:], old.classifier.weight)


def patients(split):
    return {Path(row["path"]).name[:2] for row in split.cast_column("image", ImageFeature(decode=False))["image"]}


@pytest.mark.parametrize("group_by", ["patient id", r"^(p\d)_"])
def test_a_group_stays_on_one_side(group_by):
    rows = [(f"p{patient}_{shot}", "ab"[shot % 2], patient) for patient in range(10) for shot in range(4)]
    write({f"images/{row[0]}.png": None for row in rows} | {"a.csv": lines("{},{},{}", rows, "id,label,Patient ID")})
    splits = load_images("data", group_by=group_by)
    assert len(splits["validation"]) == 4
    assert not patients(splits["train"]) & patients(splits["validation"])
    scores = train("classification", "data", **SMALL, max_steps=1, group_by=group_by, validation_fraction=0.3).scores
    low, high = scores["validation"]["accuracy_interval"]
    assert high - low > 0.7  # three patients, not twelve images
    with pytest.raises(InputError, match=r"no column .* does not match .*p0_0\.png"):
        load_images("data", group_by="hospital")


def test_copies_stay_on_one_side_and_evaluate_finds_the_split_after_the_data_changed(cli, caplog):
    sides = {"a": 96, "b": 80, "c": 64}
    write({f"{i % 2}/{i}{name}.png": scene(i).resize((side, side)) for i in range(20) for name, side in sides.items()})
    run = train("classification", "data", "run", **SMALL, max_steps=1)
    assert np.unique(SplitRecord.load(Path("run"), {}).validation_groups, return_counts=True)[1].tolist() == [3, 3]
    assert "leak" not in caplog.text
    write({f"0/0{index}.png": scene(100 + index) for index in range(9)})
    for model in ("run", run):
        scores = evaluate(model, "data", split="validation")
        for name, value in run.scores["validation"].items():
            assert scores[name] == pytest.approx(value, abs=1e-5)
    assert evaluate("run/checkpoint-1", "data", split="validation")["log_loss"] == pytest.approx(scores["log_loss"])
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("split.*"))
    assert "split.safetensors" in cli("evaluate", "bare", "--data", "data", "--split", "validation", fails=True).error


def test_folds_score_every_image_once_and_the_model_trains_on_all(backbone, capsys):
    scores = train("classification", write_tints(count=9), model=backbone, method="head", folds=3).scores
    assert (scores["cross_validation"]["num_images"], scores["cross_validation"]["folds"]) == (18, [1, 1, 1])
    assert scores["validation"] == scores["cross_validation"]
    assert "train: 18 images" in capsys.readouterr().err


def test_the_interval_is_wilsons_and_counts_groups():
    expected = binomtest(8, 10).proportion_ci(method="wilson")
    assert wilson_interval(0.8, np.arange(10)) == pytest.approx(expected) == wilson_interval(0.8, np.arange(60) // 6)


def test_the_temperature_is_found_and_few_or_perfect_images_move_it_little():
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(2.5 * logits, labels) == pytest.approx(2.5, rel=0.08)
    assert (
        fit_temperature(2.5 * logits[:10], labels[:10])
        == fit_temperature(2.5 * logits, labels, np.arange(4000) % 5)
        == 1
    )
    assert 0.7 < fit_temperature(4 * torch.eye(5).repeat(6, 1), torch.arange(30) % 5) < 1
    assert calibration_error(np.array([0.9, 0.9, 0.6, 0.6]), np.array([1, 0, 1, 1])) == pytest.approx(0.4)


def test_a_time_limit_that_is_too_short_says_so_and_still_gives_a_model(caplog):
    run = train("classification", write_tints(count=6), **SMALL, time_limit=0.01)
    assert (run.scores["validation"]["num_images"], "too short" in caplog.text) == (2, True)


def test_the_evidence_for_each_class_lies_where_that_class_is(cli):
    def marked(channel, seed):
        pixels = np.array(noise_image(16, 16, seed, high=60))
        top, left = np.random.default_rng(seed).integers(0, 4, 2) * 4
        pixels[top : top + 4, left : left + 4, channel] = 255
        return pixels

    write({f"{name}/{i}.png": fromarray(marked(at, i)) for at, name in enumerate(TINTS) for i in range(20)})
    train(
        "classification",
        "data",
        "run",
        **SMALL,
        patch_size=4,
        max_steps=120,
        learning_rate=3e-3,
        random_shift=0,
        eval_strategy="no",
        save_strategy="no",
    )
    both = np.array(noise_image(16, 16, high=60))
    both[:4, 4:8, 0] = both[8:12, 12:, 1] = 255
    assert [explain("run", both, label=name).heat.argmax() for name in ("red", "green")] == [1, 11]
    write({"a.png": None, "b/a.png": None}, "few")
    records = cli("explain", "run", "few", "--output", "maps", "--label", "red").records
    assert [record["output"] for record in records] == ["maps/a.png.explained.png", "maps/b/a.png.explained.png"]
    assert all(Path(record["output"]).is_file() for record in records)


@pytest.mark.parametrize("spread", [0.01, 0.3])
def test_the_out_of_distribution_threshold_follows_how_alike_the_images_are(spread):
    torch.manual_seed(0)
    model = PatchViTForImageClassification(vit_config(hidden_size=64))
    centre = torch.randn(64)
    train_vectors, held_out, new = centre + spread * torch.randn(3, 200, 64)
    fit_ood_detector(model, train_vectors, measure_similarities(train_vectors, held_out, 200))
    strange = centre + (0.17 + 2 * spread) * torch.randn(200, 64)
    assert model.ood_detector(new).float().mean() < 0.05
    assert model.ood_detector(strange).float().mean() > 0.9
