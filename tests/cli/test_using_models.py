"""The commands and pipelines that take a trained model."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from tiny import noise_image, save_image, vit_config, vit_processor
from transformers import AutoImageProcessor, AutoModel, AutoModelForCausalLM, pipeline

from hf_vit_igpt import PatchViTForImageClassification, explain
from hf_vit_igpt.cli.commands import COMMANDS
from hf_vit_igpt.cli.main import main
from hf_vit_igpt.tasks.base.explanation import attention_rollout


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: hf-vit-igpt {command}" in capsys.readouterr().out


def test_predict_agrees_with_the_pipeline(cli, classifier, shades):
    records = cli("predict", classifier, shades / "test", "--batch_size", 5).records
    assert [record["label"] for record in records] == ["bright"] * 6 + ["dark"] * 6
    best = pipeline("image-classification", str(classifier))(records[0]["path"])[0]
    assert (best["label"], best["score"]) == ("bright", pytest.approx(records[0]["score"], abs=1e-5))


def test_predict_reports_a_bad_file_and_finishes_the_rest(cli, classifier):
    whole = save_image(Path("photos/b.jpg"), noise_image(64, 64)).read_bytes()
    Path("photos/a.jpg").write_bytes(whole[: len(whole) // 2])
    run = cli("predict", classifier, "photos", fails=True)
    assert "photos/a.jpg" in run.records[0]["error"]
    assert "label" in run.records[1]


def test_evaluation_matches_classes_by_name_and_reports_mistakes(cli, classifier, shades):
    shutil.copytree(shades / "test" / "dark", "photos/dark")
    assert cli("evaluate", classifier, "--data", "photos").result["accuracy"] == 1
    shutil.copy(shades / "test" / "bright" / "0.png", "photos/dark/stray.png")
    result = cli("evaluate", classifier, "--data", "photos", "--report_dir", "report").result
    assert (result["accuracy"], result["num_images"]) == (pytest.approx(6 / 7), 7)
    (mistake,) = json.loads(Path("report/mistakes.json").read_text())
    assert (Path(mistake["path"]).name, mistake["true"], mistake["predicted"]) == ("stray.png", ["dark"], ["bright"])
    _, dark = json.loads(Path("report/per_class.json").read_text())
    assert (dark["precision"], dark["recall"]) == (1, pytest.approx(6 / 7))
    assert {path.name for path in Path("report").glob("*.png")} == {"confusion_matrix.png", "mistakes.png"}


def test_a_backbone_is_not_scored(cli, classifier, shades):
    AutoModel.from_pretrained(classifier).save_pretrained("bare")
    assert "image processor of bare" in cli("evaluate", "bare", "--data", shades, fails=True).error
    AutoImageProcessor.from_pretrained(classifier).save_pretrained("bare")
    assert "no trained head" in cli("evaluate", "bare", "--data", shades, fails=True).error


def test_segmentation_is_scored_at_the_masks_own_size(cli, segmenter, boxes):
    result = cli("evaluate", segmenter, "--data", boxes).result
    records = cli("predict", segmenter, boxes / "validation" / "images").records
    predicted = np.stack([Image.open(record["mask"]) for record in records])
    truth = np.stack([Image.open(record["path"].replace("images", "masks")) for record in records])
    ious = jaccard_score(truth[truth != 255], predicted[truth != 255], average=None)
    assert [result["iou/ground"], result["iou/box"]] == pytest.approx(ious)
    assert result["mean_iou"] > 0.8
    assert Image.open(records[0]["overlay"]).width > 24


def test_the_segmentation_pipeline(cli, segmenter, boxes):
    photo = str(boxes / "validation" / "images" / "0.png")
    masks = {
        part["label"]: np.array(part["mask"]) > 0 for part in pipeline("image-segmentation", str(segmenter))(photo)
    }
    assert np.array_equal(masks["box"], np.array(Image.open(cli("predict", segmenter, photo).result["mask"])) == 1)


READERS = {
    ".npz": lambda file: (list(np.load(file)["paths"]), np.load(file)["embeddings"]),
    ".parquet": lambda file: tuple(pq.read_table(file).to_pydict().values()),
    ".jsonl": lambda file: tuple(
        zip(*(json.loads(line).values() for line in file.read_text().splitlines()), strict=True)
    ),
}


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("source", ["classifier", "next_pixel_model"])
def test_embeddings_are_saved_with_their_paths(cli, shades, suffix, source, request):
    folder = request.getfixturevalue(source)
    cli("embed", folder, shades / "test", "--output", f"vectors{suffix}", "--batch_size", 5)
    paths, vectors = READERS[suffix](Path(f"vectors{suffix}"))
    inputs = AutoImageProcessor.from_pretrained(folder)(list(paths), return_tensors="pt")
    assert len(paths) == 12
    torch.testing.assert_close(torch.tensor(vectors), AutoModel.from_pretrained(folder)(**inputs).pooler_output)


def test_rollout_is_the_product_of_the_layers():
    first, second = torch.rand(2, 1, 3, 5, 5).softmax(-1)
    product = (second.mean(1) + torch.eye(5)) / 2 @ ((first.mean(1) + torch.eye(5)) / 2)
    torch.testing.assert_close(attention_rollout([first, second], torch.eye(5)[:1]), product[:, 0])


@pytest.mark.parametrize(("row", "column"), [(0, 1), (1, 0)])
def test_explain_lights_the_patch_that_the_model_attends_to(row, column):
    """Every query is the same, and every key measures brightness."""
    model = PatchViTForImageClassification(vit_config(num_hidden_layers=1)).requires_grad_(False)
    embeddings, qkv = model.vit.embeddings, model.vit.blocks[0].attention.qkv
    for tensor in (embeddings.positions, embeddings.class_token, embeddings.patchify.weight, qkv.weight):
        tensor.zero_()
    embeddings.patchify.weight[0] = qkv.bias[[0, 8]] = qkv.weight[[16, 24], 0] = 2
    photo = np.zeros((8, 8, 3), np.uint8)
    photo[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = 255
    explanation = explain(model, photo, processor=vit_processor())
    assert explanation.heat[row, column] > 0.9 * explanation.heat.sum()
    plot = np.array(explanation.plot(), float)
    tint = (plot[..., 0] - plot[..., 2])[:, plot.shape[1] // 2 :]  # the map's high end is yellow
    middle = np.argwhere(tint > 50).mean(0) / tint.shape
    assert (middle > 0.5).tolist() == [row, column]


def test_explain(cli, classifier, restorer, shades):
    photo = shades / "test" / "dark" / "0.png"
    assert cli("explain", classifier, photo, "--output", "why.png").result["label"] == "dark"
    assert np.array_equal(Image.open("why.png"), explain(classifier, photo).plot())
    assert "ViT" in cli("explain", restorer, photo, "--output", "why.png", fails=True).error


def test_likelihoods_agree_everywhere(cli, next_pixel_model, shades):
    result = cli("evaluate", next_pixel_model, "--data", shades).result
    records = cli("predict", next_pixel_model, shades / "test").records
    ids = AutoImageProcessor.from_pretrained(next_pixel_model)([each["path"] for each in records])["input_ids"]
    loss = AutoModelForCausalLM.from_pretrained(next_pixel_model)(ids, ids).loss.item()
    assert result["nats_per_pixel"] == pytest.approx(loss)
    assert np.mean([record["bits_per_pixel"] for record in records]) == pytest.approx(loss / math.log(2))
    assert "palette indices" in result["remark"]


@pytest.mark.parametrize("source", ["next_pixel_model", "masked_pixel_model"])
def test_likelihood_finds_the_outlier(cli, shades, source, request):
    odd = save_image(Path("odd.png"), noise_image())
    records = cli("predict", request.getfixturevalue(source), shades / "test", odd).records
    assert max(records, key=lambda record: record["nats_per_pixel"])["path"] == "odd.png"


def sheet(cli, model, *flags):
    cli("sample", model, "--output", "sheet.png", *flags)
    return np.array(Image.open("sheet.png"))


def cells(pixels):
    """The 8x8 images on the first row of a sheet, which shows them eight times as large with gaps of 4."""
    return [pixels[4:68:8, left : left + 64 : 8] for left in range(4, pixels.shape[1] - 4, 68)]


def test_sampling_follows_its_seed_and_label(cli, next_pixel_model):
    first, again, other = (sheet(cli, next_pixel_model, "--seed", seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    dark, bright = (np.mean(cells(sheet(cli, next_pixel_model, "--label", label))) for label in ("dark", "bright"))
    assert bright > dark + 30


@pytest.mark.parametrize("source", ["next_pixel_model", "masked_pixel_model"])
def test_completion_keeps_the_top(cli, shades, source, request):
    flags = ("--complete", shades / "test" / "dark" / "0.png", "--keep", 0.25, "--num_images", 3)
    original, _, *endings = cells(sheet(cli, request.getfixturevalue(source), *flags))
    assert len(endings) == 3
    for ending in endings:
        assert np.array_equal(ending[:2], original[:2])
        assert not np.array_equal(ending[2:], original[2:])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, bool])
def test_the_masked_model_fills_a_drawn_region(cli, masked_pixel_model, shades, dtype):
    region = np.zeros((8, 8), bool)
    region[1:6, 2:7] = True
    Image.fromarray(region if dtype is bool else region.astype(dtype) * np.iinfo(dtype).max).save("region.png")
    flags = ("--complete", shades / "test" / "dark" / "0.png", "--mask", "region.png")
    original, _, ending, *_ = cells(sheet(cli, masked_pixel_model, *flags))
    assert np.array_equal(ending[~region], original[~region])
    assert not np.array_equal(ending[region], original[region])


def test_a_classifier_generates_nothing(cli, classifier):
    assert "does not generate" in cli("sample", classifier, "--output", "sheet.png", fails=True).error
