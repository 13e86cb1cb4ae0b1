"""Every training image is scored out of fold, and the saved model is trained on all of them."""

import shutil
from pathlib import Path

import pytest
import torch
from tiny import write_class_folders

from hf_vit_igpt import InputError, VisionTrainer, evaluate, train
from hf_vit_igpt.data.split_record import SplitRecord
from hf_vit_igpt.run import time_limit
from hf_vit_igpt.run.time_limit import ScoringCost
from hf_vit_igpt.tasks.base.training import TaskCosts
from hf_vit_igpt.tasks.classification.training import ClassificationTraining


@pytest.fixture
def trainings(monkeypatch):
    """For each call of `VisionTrainer.train`: its images' keys, and its head's weights before and after."""
    calls = []
    original = VisionTrainer.train

    def watched(self, **options):
        before = self.model.classifier.weight.detach().clone()
        original(self, **options)
        calls.append((set(self.split_record.train_keys), before, self.model.classifier.weight.detach().clone()))

    monkeypatch.setattr(VisionTrainer, "train", watched)
    return calls


def test_each_image_is_held_out_once_and_the_last_run_starts_from_the_folds_mean(backbone, trainings):
    run = train("classification", write_class_folders(Path("data"), 6), "run", model=backbone, max_steps=3)
    *folds, (all_keys, start, _) = trainings
    held_out = [key for keys, _, _ in folds for key in all_keys - keys]
    assert (len(folds), len(all_keys), sorted(held_out)) == (3, 12, sorted(all_keys))
    assert all(torch.equal(before, folds[0][1]) for _, before, _ in folds)
    torch.testing.assert_close(start, sum(after for _, _, after in folds) / 3)
    assert (run.scores["validation"]["num_images"], run.scores["validation"]["accuracy"]) == (12, 1)
    assert not run.processor.do_center_crop
    assert "whole image" in Path("run/README.md").read_text()

    # These images are trained on, so their validation score must come from the folds.
    for model in (run, "run"):
        scores = evaluate(model, "data", split="validation", report_dir="report")
        assert scores["log_loss"] == pytest.approx(run.scores["validation"]["log_loss"])
    Path("data/dark/0.png").rename("data/bright/stray.png")
    assert evaluate("run", "data", split="validation")["accuracy"] == pytest.approx(11 / 12)
    with pytest.raises(InputError, match="held none of them out"):
        evaluate("run/checkpoint-3", "data", split="validation")
    SplitRecord.load(Path("run"), {}).without_training_images().save(Path("run"))  # as a push leaves it
    Path("run/out_of_fold.safetensors").unlink()
    with pytest.raises(InputError, match="trained on are unknown"):
        evaluate("run", "data", split="validation")


def test_the_images_of_an_earlier_run_count_as_leaks(fine_tuned, shades):
    shutil.copytree(shades / "train", "data")
    write_class_folders(Path("more"), 3, seed=7)
    for file in Path("more").glob("*/*.png"):
        file.rename(Path("data", file.parent.name, f"new{file.name}"))
    scores = train("classification", "data", model=fine_tuned, method="head").scores["validation"]
    assert (scores["num_images"], scores["without_leaks"]["num_images"]) == (46, 6)


def test_a_validation_split_takes_the_place_of_the_default_folds(backbone):
    write_class_folders(Path("data/train"), 6)
    options = {"model": backbone, "method": "head"}
    assert train("classification", "data", **options, validation_fraction=0.3).scores["validation"]["num_images"] == 4
    with pytest.raises(InputError, match="one or the other"):
        train("classification", "data", **options, validation_fraction=0.3, folds=2)
    write_class_folders(Path("data/val"), 3, seed=1)
    assert train("classification", "data", **options).scores["validation"]["num_images"] == 6
    merged = train("classification", "data", **options, folds=2)
    assert evaluate(merged, "data", split="validation")["folds"] == merged.scores["validation"]["folds"]


def test_a_class_of_one_image_is_scored_but_is_no_label_error(backbone):
    write_class_folders(Path("data"), 6)
    Path("data/rare").mkdir()
    Path("data/dark/0.png").rename("data/rare/only.png")
    run = train("classification", "data", "run", model=backbone, method="head")
    assert run.scores["validation"]["accuracy"] == pytest.approx(11 / 12)
    assert "only.png" not in Path("run/report/label_issues.json").read_text()


@pytest.mark.parametrize(
    ("seconds_per_step", "num_trainings", "method"), [(1, 4, "finetune"), (950, 1, "finetune"), (5000, 0, "head")]
)
def test_a_time_limit_drops_the_folds_steps_and_then_the_last_runs(
    monkeypatch, backbone, trainings, seconds_per_step, num_trainings, method
):
    costs = TaskCosts(seconds_per_image=1, seconds_per_trained_image=seconds_per_step / 8, needs_steps=False)
    monkeypatch.setattr(ClassificationTraining, "measure_costs", lambda *_: costs)
    monkeypatch.setattr(time_limit, "_measure_scoring", lambda *_: ScoringCost(0, 1))
    data = write_class_folders(Path("data"), 6)
    run = train("classification", data, "run", model=backbone, num_train_epochs=1, time_limit=10_000)
    assert (len(trainings), run.scores["method"], run.processor.output_size) == (num_trainings, method, (224, 224))
    assert run.scores["validation"]["num_images"] == 12
    assert ("linear probes" in run.scores["validation"]["remark"]) == (num_trainings < 4)
    assert evaluate(run, data)["accuracy"] == 1


def test_a_limit_that_one_pass_would_overrun_is_said_before_that_pass(monkeypatch, backbone, caplog):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(time_limit, "_measure_scoring", lambda *_: ScoringCost(0, 1000))
    monkeypatch.setattr(ClassificationTraining, "measure_costs", stop)
    with pytest.raises(KeyboardInterrupt):
        train("classification", write_class_folders(Path("data"), 6), model=backbone, time_limit=10_000)
    assert "one pass over the images" in caplog.text
    assert "--image_size" in caplog.text


@pytest.mark.parametrize("option", [{"metric_for_best_model": "loss"}, {"save_strategy": "best"}])
def test_a_flag_that_needs_evaluations_gets_a_validation_split(backbone, option):
    run = train("classification", write_class_folders(Path("data"), 10), model=backbone, max_steps=1, **option)
    assert run.scores["validation"]["num_images"] == 2
