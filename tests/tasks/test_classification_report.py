"""A classifier's report leads to the files, and a multi-label model has a threshold for each label."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import classification_report, f1_score
from tiny import noise_image, save_image, scrambled, vit_config, vit_processor

from hf_vit_igpt import PatchViTForImageClassification, Predictor, evaluate, export
from hf_vit_igpt.models.calibration import LabelThresholds
from hf_vit_igpt.tasks.classification.thresholds import fit_thresholds


def test_every_mistake_is_listed_with_its_split_and_its_path(classifier, shades):
    files = {f"test/dark/shelf/={index}.png" for index in range(30)}
    for index, file in enumerate(sorted(files)):
        save_image(Path("data", file), noise_image(seed=index, low=170, high=250))
    shutil.copytree(shades / "test/bright", "data/test/bright")
    evaluate(classifier, "data", layout="folders", report_dir="report")
    with Path("report/mistakes.csv").open(newline="") as table:
        rows = [(row["split"], row["file"], row["true"], row["predicted"]) for row in csv.DictReader(table)]
    assert sorted(rows) == [("test", file, "dark", "bright") for file in sorted(files)]
    page = Path("report/report.html").read_text()
    assert all(file in page for file in files)
    assert "lists all 30. The thumbnails show 24" in page


def test_a_report_on_many_classes_agrees_with_scikit_learn():
    names = [f"class {index}" for index in range(150)]
    model = scrambled(PatchViTForImageClassification(vit_config(num_labels=150, id2label=dict(enumerate(names)))))
    predictor = Predictor(model, processor=vit_processor())
    images = [noise_image(seed=index, low=4 * index, high=4 * index + 40) for index in range(40)]
    predicted = [result.label for result in predictor(images)]
    true = [label if index % 2 else names[index] for index, label in enumerate(predicted)]
    for index, image in enumerate(images):
        save_image(Path("data", true[index], f"{index}.png"), image)
    evaluate(predictor, "data", report_dir="report")

    expected = classification_report(true, predicted, output_dict=True, zero_division=0)
    records = json.loads(Path("report/per_class.json").read_text())
    assert {record["label"] for record in records} == {*true, *predicted}
    for record in records:
        scores = [record[name] for name in ("precision", "recall", "f1", "num_images")]
        assert scores == pytest.approx(list(expected[record["label"]].values()))


def test_labels_to_check_are_named_by_their_own_split(fine_tuned, shades):
    issues = json.loads((fine_tuned / "report/label_issues.json").read_text())
    assert {issue["split"] for issue in issues} == {"train"}
    assert all((shades / issue["file"]).samefile(issue["path"]) for issue in issues)


def test_thresholds_raise_the_f1_of_a_rare_label_on_new_images():
    def draw():
        logits = torch.randn(3000, 2) * 1.5 + torch.tensor([-3.5, -20])
        return logits, torch.bernoulli(logits.sigmoid())

    rare, absent = fit_thresholds(*draw()).thresholds.tolist()
    logits, labels = draw()
    f1_by_threshold = {each: f1_score(labels[:, 0], logits[:, 0].sigmoid() > each) for each in (rare, 0.5, 0.1, 0.2)}
    assert f1_by_threshold[rare] > max(f1_by_threshold.values()) - 0.03 > f1_by_threshold[0.5]
    assert absent == 0.5


def test_predictions_scores_and_exports_use_the_saved_thresholds():
    config = vit_config(id2label=dict(enumerate("abc")), problem_type="multi_label_classification")
    model = scrambled(PatchViTForImageClassification(config))
    thresholds = LabelThresholds(3)
    thresholds.thresholds[:] = torch.tensor([0.0, 1.0, 1.0])
    model.set_label_thresholds(thresholds)
    model.classifier.bias.data = torch.tensor([-9.0, 9.0, 9.0])  # at one half, the labels would be b and c
    model.save_pretrained("model")
    vit_processor().save_pretrained("model")
    photos = [save_image(Path(f"data/{index}.png"), noise_image(seed=index)) for index in range(2)]
    Path("data/metadata.csv").write_text("file_name,label\n0.png,a\n1.png,a|b")

    assert list(Predictor("model")(photos[0]).labels) == ["a"]
    assert evaluate("model", "data", report_dir="report")["micro_f1"] == pytest.approx(0.8)
    per_class = json.loads(Path("report/per_class.json").read_text())
    np.testing.assert_allclose([row["threshold"] for row in per_class], [0, 1])
    export("model", "exported", to="onnx")
    assert list(runpy.run_path("exported/predict.py")["predict"](photos[0])["labels"]) == ["a"]
