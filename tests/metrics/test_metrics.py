"""Each metric, fed in uneven batches, against scikit-learn on all the data at once."""

import math

import evaluate
import pytest
import torch
from sklearn import metrics as reference

from hf_vit_igpt.metrics.classification import Accuracy, MultiLabelScores
from hf_vit_igpt.metrics.likelihood import PixelLikelihood
from hf_vit_igpt.metrics.segmentation import MeanIoU, class_areas


def in_batches(metric, predictions, references):
    assert isinstance(metric, evaluate.Metric)
    for some, truths in zip(predictions.split(7), references.split(7), strict=True):
        metric.add_batch(predictions=some.tolist(), references=truths.tolist())
    return metric.compute()


def binned_gap(scores, hits):
    gaps = scores.double() - hits.double()
    return sum(abs(float(gaps[(scores * 15).int() == each].sum())) for each in range(16)) / len(gaps)


def test_accuracy():
    labels = torch.arange(50) % 8
    logits = torch.randn(50, 8) + torch.eye(8)[labels]
    sure, said = logits.softmax(1).max(1)
    assert in_batches(Accuracy(), logits, labels) == pytest.approx(
        {
            "balanced_accuracy": reference.balanced_accuracy_score(labels, said),
            "log_loss": reference.log_loss(labels, logits.double().softmax(1)),
            "calibration_error": binned_gap(sure, said == labels),
            "accuracy": reference.accuracy_score(labels, logits.argmax(1)),
            "macro_f1": reference.f1_score(labels, logits.argmax(1), average="macro"),
            "top5_accuracy": reference.top_k_accuracy_score(labels, logits, k=5),
        }
    )


def test_of_equal_logits_the_first_classes_count():
    scores = in_batches(Accuracy(), torch.zeros(8, 8), torch.arange(8))
    assert (scores["accuracy"], scores["top5_accuracy"]) == (1 / 8, 5 / 8)


def test_multi_label_scores():
    labels = (torch.rand(50, 4) < 0.4).float()
    logits = torch.randn(50, 4) + 2 * labels - 1
    assert in_batches(MultiLabelScores(), logits, labels) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, logits > 0),
            "balanced_accuracy": sum(map(reference.balanced_accuracy_score, labels.T, logits.T > 0)) / 4,
            "log_loss": reference.log_loss(labels.ravel(), logits.double().sigmoid().ravel()),
            "calibration_error": binned_gap(logits.abs().sigmoid().ravel(), ((logits > 0) == labels).ravel()),
            "micro_f1": reference.f1_score(labels, logits > 0, average="micro"),
            "macro_f1": reference.f1_score(labels, logits > 0, average="macro"),
            "map": reference.average_precision_score(labels, logits),
        }
    )


def test_mean_iou_leaves_out_unlabelled_pixels_and_absent_classes():
    truth, predicted = torch.tensor([0, 1, 3, 255])[torch.randint(4, (9, 5, 6))], torch.randint(2, (9, 5, 6))
    areas = [class_areas(*pair, num_classes=4, ignored=255) for pair in zip(predicted, truth, strict=True)]
    scores = in_batches(MeanIoU("abcd"), *map(torch.stack, zip(*areas, strict=True)))
    pairs = truth[truth != 255], predicted[truth != 255]
    ious = reference.jaccard_score(*pairs, average=None)
    dices = reference.f1_score(*pairs, average=None)
    expected = {"mean_iou": ious.mean(), "mean_dice": dices.mean(), "pixel_accuracy": reference.accuracy_score(*pairs)}
    for name, iou, dice in zip("abd", ious, dices, strict=True):
        expected |= {f"iou/{name}": iou, f"dice/{name}": dice}
    assert scores == pytest.approx(expected)

    scores = in_batches(MeanIoU(["a", "Background", "c", "d"]), *map(torch.stack, zip(*areas, strict=True)))
    assert list(scores.items())[:2] == [
        ("foreground_iou", pytest.approx(ious[[0, 2]].mean())),
        ("foreground_dice", pytest.approx(dices[[0, 2]].mean())),
    ]


def test_likelihood_weighs_pixels_not_images():
    scores = in_batches(PixelLikelihood(), torch.tensor([1.0, 9.0]), torch.tensor([1, 3]))
    assert scores == pytest.approx({"nats_per_pixel": 2.5, "bits_per_pixel": 2.5 / math.log(2)})
