"""The anomaly task: its memory bank, its threshold, its data and its results."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_distances, euclidean_distances
from tiny import BLOCKS, bank_config, noise_image, save_image, scrambled, striped_part

from hf_vit_igpt import InputError, PatchBankForAnomalyDetection, Predictor, evaluate, inspect_data, load_images, train
from hf_vit_igpt.models.patch_bank import describe_patches
from hf_vit_igpt.tasks.anomaly import coreset, fitting
from hf_vit_igpt.tasks.anomaly.threshold import conformal_threshold

TINY = {"model": "vit-nano", **BLOCKS}


def write_parts(folder, seeds, defect=None, name="{:03}.png"):
    for seed in seeds:
        save_image(Path(folder, name.format(seed)), striped_part(seed, defect)[0])


def read_table(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


@pytest.mark.parametrize(("bank_size", "num_neighbors"), [(1500, 1), (64, 3)])
def test_a_score_is_the_mean_cosine_distance_of_the_worst_patches(bank_size, num_neighbors):
    """In a bank of 64, each patch is a section of its own."""
    model = scrambled(PatchBankForAnomalyDetection(bank_config(top_fraction=0.25, num_neighbors=num_neighbors)))
    good = torch.randn(bank_size, 16)
    model.set_bank(describe_patches(good, (1, bank_size), 0.0), position_scale=0.0, distance_threshold=0.5)
    outputs = model(torch.randn(2, 3, 8, 16))
    tokens = outputs.last_hidden_state[:, 1:].detach()
    expected = np.sort([cosine_distances(each, good) for each in tokens])[..., :num_neighbors].mean(2) / 0.5
    np.testing.assert_allclose(outputs.patch_scores.detach(), expected.reshape(2, 2, 4), atol=1e-5)
    np.testing.assert_allclose(outputs.scores.detach(), np.sort(expected)[:, -2:].mean(1), atol=1e-5)


def test_the_coreset_keeps_rare_patches_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(coreset, "_MAX_WAITING_PATCHES", 600)
    rare = torch.randn(20, 100)
    images = [torch.cat([1 + 0.05 * torch.randn(199, 100), rare[[index]]]) for index in range(20)]
    builder = coreset.CoresetBuilder(size=300, seed=0)
    for index, tokens in enumerate(images):
        builder.add(coreset.Patches(describe_patches(tokens, (10, 20), 0.0), torch.full((200,), index)))
        assert builder._num_patches < 900
    bank = builder.reduce()
    distances = cosine_distances(rare, bank.vectors[:, :100])
    assert (len(bank.vectors.unique(dim=0)), distances.min(1).max() < 1e-5) == (300, True)
    assert bank.images[distances.argmin(1)].tolist() == list(range(20))


def test_the_coreset_covers_as_well_as_exact_farthest_first():
    points = torch.rand(4000, 3)
    between = euclidean_distances(points)
    nearest = between[0]
    for _ in range(599):
        nearest = np.minimum(nearest, between[nearest.argmax()])
    assert between[coreset.greedy_coreset(points, 600)].min(0).max() < 1.3 * nearest.max()


@pytest.mark.parametrize(
    ("num_groups", "size", "rate", "kept"), [(99, 1, 0.05, 0.05), (39, 6, 0.1, 0.1), (8, 1, 0.02, 1 / 9)]
)
def test_the_threshold_keeps_its_promise_for_new_groups(num_groups, size, rate, kept):
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(num_groups), size)
    rates = []
    for _ in range(1000):
        distances = random.uniform(size=num_groups)[groups]  # so a new group exceeds t with a probability of 1 - t
        threshold = conformal_threshold(distances, groups, rate)
        rates.append(1 - threshold.distance)
    assert np.mean(rates) == pytest.approx(kept, rel=0.1)
    assert threshold.lowest_rate == pytest.approx(1 / (num_groups + 1))


def test_scores_agree_with_the_results_and_the_masks(anomaly_detector, parts):
    files = sorted((parts / "test").rglob("*.png"))
    results = Predictor(anomaly_detector)(files)
    is_defect = np.array([file.parent.name == "spot" for file in files])
    masks = np.zeros((len(files), 32, 48), bool)
    masks[is_defect] = [np.array(Image.open(file)) > 0 for file in sorted(parts.rglob("*_mask.png"))]
    is_flagged = np.array([result.is_anomalous for result in results])
    expected = {
        "auroc": 1,
        "recall": 1,
        "false_alarm_rate": is_flagged[~is_defect].mean(),
        "pixel_auroc": roc_auc_score(masks.ravel(), np.ravel([result.heatmap for result in results])),
    }
    assert expected["pixel_auroc"] > 0.95
    for scores in (
        json.loads((anomaly_detector / "results.json").read_text())["test"],
        evaluate(anomaly_detector, parts),
    ):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=2e-3)
    assert "holds features of patches of its training images" in (anomaly_detector / "README.md").read_text()


def test_the_command_writes_heat_maps_at_the_images_size(cli, anomaly_detector):
    striped_part(50, defect=(20, 4))[0].resize((96, 64), Image.Resampling.NEAREST).save("large.png")
    record = cli("predict", anomaly_detector, "large.png").result
    heatmap = np.array(Image.open(record["heatmap"]))
    assert (record["is_anomalous"], heatmap.shape, Image.open(record["overlay"]).size) == (True, (64, 96), (96, 64))
    assert heatmap[44:52, 12:20].min() > 100
    assert not Predictor(anomaly_detector)("large.png", threshold=record["score"] + 1).is_anomalous
    cli("predict", anomaly_detector, "large.png", "--format", "folders", "--output_dir", "sorted")
    assert Path("sorted/anomalous/large.png").exists()


def test_defects_are_only_scored(anomaly_detector, parts):
    shutil.copytree(parts / "train/good", "data/OK")
    shutil.copytree(parts / "test/spot", "data/spot")
    # A preset's processor takes its statistics from the data, so both runs start from one model.
    with_defects = train("anomaly", "data", model=anomaly_detector)
    without = train("anomaly", "data/OK", model=anomaly_detector)
    torch.testing.assert_close(with_defects.model.state_dict(), without.model.state_dict())
    assert (with_defects.scores["validation"]["auroc"], "auroc" in without.scores["validation"]) == (1, False)


def test_a_first_pass_in_bf16_leaves_the_threshold_as_it_is(monkeypatch, parts):
    thresholds = []
    for has_bf16 in (False, True):
        monkeypatch.setattr(fitting, "has_fast_bf16", lambda on_cpu, answer=has_bf16: answer)
        thresholds.append(train("anomaly", parts / "train", **TINY).model.bank.distance_threshold)
    torch.testing.assert_close(*thresholds)


def test_an_image_is_scored_without_its_group(caplog):
    for part in range(6):
        for shot in range(2):
            image = np.array(noise_image(16, 16, part)) // 2 + np.array(noise_image(16, 16, 9 + shot, high=20))
            save_image(Path("data", f"{shot}_part{part}.png"), Image.fromarray(image))
    run = train("anomaly", "data", **TINY, group_by=r"part\d")
    assert run.scores["supported_false_alarm_rate"] == pytest.approx(1 / 7)
    assert "12 good images in 6 groups support a false alarm rate of 14.3%" in caplog.text
    new_parts = [Image.fromarray(np.array(noise_image(16, 16, part)) // 2 + 10) for part in range(20, 40)]
    assert np.median([result.score for result in Predictor(run)(new_parts)]) < 1


@pytest.mark.draws_plots
def test_a_backbone_is_cut_keeps_the_shape_and_reports_a_defect_among_the_good(backbone):
    write_parts("data", range(7))
    write_parts("data", [7], defect=(8, 8))
    run = train("anomaly", "data", "run", model=backbone, num_hidden_layers=1, bank_size=50)
    assert (run.processor.output_size, run.processor.do_center_crop) == ((168, 280), False)
    assert (len(run.model.vit.blocks), run.model.bank.patches.shape) == (1, (50, 134))
    assert read_table("run/report/unusual_training_images.csv")[0]["file"] == "007.png"
    assert np.std(Image.open("run/report/training_scores.png")) > 0


def test_images_of_many_shapes_keep_them(backbone):
    for seed in range(4):
        save_image(Path("data", f"{seed}.png"), noise_image(*[(30, 64), (64, 30)][seed % 2], seed))
    predictor = Predictor(train("anomaly", "data", model=backbone))
    assert [result.patch_scores.shape for result in predictor("data")[:2]] == [(3, 6), (6, 3)]


@pytest.mark.parametrize("is_aligned", [True, False])
def test_positions_count_only_where_parts_are_aligned(is_aligned):
    def part(seed, is_swapped):
        pixels = np.random.default_rng(seed).normal(noise_image(16, 32, 50), 25)
        return Image.fromarray(np.roll(pixels, 16 * is_swapped, axis=1).clip(0, 255).astype(np.uint8))

    images = [part(seed, is_swapped=not is_aligned and seed == 0) for seed in range(8)]
    # Rotary positions leave no trace of a patch's place in its token.
    run = train("anomaly", Dataset.from_dict({"image": images}), **TINY, rotary_base=100.0)
    assert (run.scores["position_weight"] > 0) == is_aligned
    assert (Predictor(run)(part(99, is_swapped=True)).score > 2) == is_aligned


def test_which_images_are_good(parts):
    def marks(data, split="train", **options):
        return load_images(data, target="anomalies", validation_fraction=0, **options)[split]["is_anomalous"][:]

    shutil.copytree(parts, "unmasked", ignore=shutil.ignore_patterns("ground_truth"))
    assert marks("unmasked", "test") == [False] * 4 + [True] * 4
    assert inspect_data(parts).command.startswith("hf-vit-igpt train anomaly ")
    write_parts("sides", range(2), name="left_{}.png")
    write_parts("sides", range(2, 4), name="right_{}.png")
    assert marks("sides") == [False] * 4
    write_parts("graded/a", range(2))
    write_parts("graded/b", range(2, 4))
    with pytest.raises(InputError, match="--good_class"):
        marks("graded")
    assert marks("graded", good_class="b") == [True, True, False, False]
    assert marks("graded", layout="unlabelled") == [False] * 4


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"false_alarm_rate": 0}, "over 0 and under 1"),
        ({"learning_rate": 0.1}, "takes no gradient steps"),
        ({"include": "train/good/000.png"}, "at least 2 good"),
        ({"good_class": "fine"}, "not among the data's classes"),
    ],
)
def test_refusals(parts, options, reason):
    with pytest.raises(InputError, match=reason):
        train("anomaly", parts, **TINY, **options)
