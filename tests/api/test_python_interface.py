"""The functions and `Predictor`, as a program or a notebook calls them."""

import copy
import csv
import io
import itertools
import json
import logging
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from PIL import Image
from tiny import assert_same_scores, assert_same_weights, noise_image, save_image, scrambled, vit_config, vit_processor

from hf_vit_igpt import (
    InputError,
    PatchViTForImageClassification,
    PatchViTForSemanticSegmentation,
    PatchViTImageProcessor,
    Predictor,
    evaluate,
    explain,
    export,
    load_images,
    probe,
    push,
    sample,
    train,
)

SMALL = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "max_steps": 2}
FILE_KEYS = {"mask", "heatmap", "overlay", "drawing", "output", "rebuilt"}


def rounded(record):
    return json.loads(json.dumps(record), parse_float=lambda text: pytest.approx(float(text), abs=1e-4))


def test_every_task_gives_the_commands_line_and_shows_itself(cli, trained, market):
    photo, gallery = market / "query" / "0008_c1s1_000000_00.png", market / "bounding_box_test"
    predictor = Predictor(trained)
    options = {"reid": {"gallery": gallery}, "restoration": {"restoration": "sr2"}, "detection": {"threshold": 0.0}}
    options = options.get(predictor.task, {})
    result = predictor(photo, **options)
    assert not list(Path().iterdir())
    line = cli(
        "predict", trained, photo, *(word for name, value in options.items() for word in (f"--{name}", value))
    ).result
    assert result.to_dict() == rounded({name: line[name] for name in line.keys() - FILE_KEYS})
    assert np.std(Image.open(io.BytesIO(result._repr_png_()))) > 0
    assert predictor(gallery, **options)._repr_html_().count("<img") == 12
    assert json.loads((trained / "config.json").read_text())["task"] == predictor.task


def test_an_image_may_come_in_any_form(classifier):
    image, predictor = noise_image(9, 12, low=120), Predictor(classifier)
    file, array = save_image(Path("photo.png"), image), np.array(image)
    forms = [file, "photo.png", file.read_bytes(), image, array, array / 255, torch.from_numpy(array).permute(2, 0, 1)]
    scores = [predictor(form).score for form in forms]
    assert scores == pytest.approx([scores[0]] * len(forms), abs=2e-3)
    assert [result.score for result in predictor(forms)] == pytest.approx(scores, abs=1e-5)
    assert [len(predictor(many)) for many in (np.stack([array] * 2), iter(forms), [file], [], Path())] == [
        2,
        7,
        1,
        0,
        1,
    ]
    assert np.array_equal(predictor(array).image, array)
    assert predictor.embed(forms).shape == (7, 16)


def test_embeddings_are_the_commands(cli, classifier, shades):
    for layer in (-1, 1):
        cli("embed", classifier, shades / "test", "--output", "vectors.npz", "--layer", layer)
        found = Predictor(classifier).embed(shades / "test", layer=layer)
        np.testing.assert_allclose(found, np.load("vectors.npz")["embeddings"], atol=1e-5)


def test_results_hold_real_objects(segmenter, detector, restorer, boxes, squares):
    truth = np.array(Image.open(boxes / "validation/masks/0.png"))
    assert (Predictor(segmenter)(boxes / "validation/images/0.png").mask == truth).mean() > 0.8
    _, x, *_ = map(float, (squares / "labels/val/1.txt").read_text().split())
    found = Predictor(detector)(squares / "images/val/1.png")
    np.testing.assert_allclose(found.boxes[0], [64 * x - 12, 12, 64 * x + 12, 36], atol=6)
    assert Predictor(restorer, restoration="sr2")(noise_image(9, 12)).image.size == (24, 18)


def test_a_bad_image_is_an_error_in_a_call_and_a_result_in_a_stream(classifier):
    predictor, images = Predictor(classifier), [b"no image", noise_image()]
    with pytest.raises(InputError, match="8 bytes"):
        predictor(images)
    assert [list(result.to_dict())[0] for result in predictor.stream(images)] == ["error", "label"]  # noqa: RUF015
    assert [list(result.to_dict())[1] for result in predictor.stream(iter(["absent.png"]))] == ["error"]


@pytest.mark.parametrize("as_frame", [np.asarray, torch.from_numpy])
def test_an_endless_camera_with_one_buffer_is_read_a_batch_ahead(classifier, as_frame):
    buffer = np.zeros((16, 16, 3), np.uint8)
    shades_read = []

    def camera():
        for shade in range(0, 256, 10):
            buffer[:] = shade
            shades_read.append(shade)
            yield as_frame(buffer)
        pytest.fail("the camera was read to its end")

    results = list(itertools.islice(Predictor(classifier, batch_size=3).stream(camera()), 4))
    assert len(shades_read) == 6
    assert [result.image.getpixel((0, 0))[0] for result in results] == [0, 10, 20, 30]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: Predictor(model, device="cuda:9"), "no device cuda:9"),
        (lambda model: Predictor(model, threshold=0.1), "threshold does not apply"),
        (lambda model: Predictor(model, top_k=0), "at least 1"),
        (lambda model: Predictor(model)("absent.jpg"), "does not exist"),
        (lambda model: Predictor(model)(object()), "an image is a path"),
        (lambda model: Predictor(model)(None), "no image"),
        (lambda model: Predictor(Predictor(model).model), "processor="),
        (lambda model: Predictor(torch.nn.Linear(1, 1)), "not a Linear"),
        (lambda model: Predictor("x" * 400), "is no model folder"),
        (lambda model: evaluate(model, [1, 2]), "not a list"),
        (lambda model: evaluate(model, "digits", splitt="test"), "splitt does not apply"),
        (lambda model: train("clasification", "digits"), "unknown task"),
        (lambda model: train("classification", "digits", model=model, optim="eve"), "eve"),
        (lambda model: train("classification", "digits", model=model, learning_rate=-1), "at least 0"),
        (lambda model: sample(model), "does not generate"),
    ],
)
def test_a_mistake_is_an_input_error(classifier, call, message):
    with pytest.raises(InputError, match=message):
        call(classifier)


def test_an_error_about_a_file_is_also_an_os_error():
    with pytest.raises(FileNotFoundError):
        load_images("nowhere")
    Path("empty.png").touch()
    with pytest.raises(OSError, match=r"empty\.png"):
        vit_processor()("empty.png")


@pytest.mark.parametrize("bug", [ValueError, OSError, ImportError])
def test_a_bug_of_ours_keeps_its_traceback(cli, classifier, shades, monkeypatch, bug):
    def broken(*_):
        raise bug("a bug")

    monkeypatch.setattr(PatchViTImageProcessor, "encode", broken)
    with pytest.raises(bug, match="a bug"):
        cli("predict", classifier, shades / "test")


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "transformers", "hf_vit_igpt")]
    return (
        *(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        *(torch.is_grad_enabled(), torch.get_num_threads(), Image.MAX_IMAGE_PIXELS, dict(os.environ)),
        *([(each.level, len(each.handlers)) for each in loggers], transformers.logging.is_progress_bar_enabled()),
    )


def test_objects_in_memory_leave_no_file_and_no_trace(shades, next_pixel_model):
    data, model, processor = (
        load_images(shades),
        PatchViTForImageClassification(vit_config(num_labels=2)),
        vit_processor(),
    )
    original, before = copy.deepcopy(model), process_state()
    run = train(
        "classification", data, model=model, processor=processor, max_steps=12, learning_rate=1e-2, device="cpu"
    )
    assert run.scores["test"]["accuracy"] == 1
    assert_same_scores(evaluate(run, data), run.scores["test"])
    assert evaluate(model, data, processor=processor)["num_images"] == 12
    predictor = Predictor(run)
    assert predictor(data["test"][0]["image"]).label == explain(predictor, data["test"][0]["image"]).label == "bright"
    assert probe(predictor, data)["accuracy"] == 1
    assert [image.size for image in sample(next_pixel_model, num_images=2).images] == [(8, 8)] * 2
    assert "Test accuracy 1.000" in run._repr_html_()

    assert process_state() == before
    assert not list(Path().iterdir())
    assert_same_weights(model, original)
    assert (model.training, model.config.to_dict()) == (True, original.config.to_dict())


def test_a_model_is_loaded_once(classifier, shades):
    predictor = Predictor(shutil.copytree(classifier, "model"))
    shutil.rmtree("model")
    assert evaluate(predictor, shades)["accuracy"] == 1
    assert export(predictor, "stock", to="transformers")["largest_difference"] < 1e-4


def test_revisions_resolve_and_the_card_keeps_the_base_model(hub, classifier, shades):
    push(Predictor(classifier), "owner/base", revision="v1")
    assert Predictor("owner/base@v1")(shades / "test/dark/0.png").label == "dark"
    train("classification", shades, "run", model="owner/base@v1", max_steps=1)
    card = ModelCard.load("run/README.md")
    assert card.data.base_model == "owner/base"
    assert "--model owner/base@v1" in card.text


def test_the_console_is_for_people_and_names_the_default_model(cli, shades):
    flags = ("--hidden_size", 16, "--num_colors", 4, "--max_steps", 4, "--eval_steps", 2, "--disable_tqdm")
    run = cli("train", "masked-pixel", "--data", shades, "--output_dir", "run", *flags)
    assert "starts from igpt-wave-nano" in run.log
    assert re.findall(r"(Step \d of 4), .*validation nats per pixel", run.log) == ["Step 2 of 4", "Step 4 of 4"]
    assert f"Test nats per pixel {run.result['test']['nats_per_pixel']:.3f}" in run.log
    assert "is in run" in run.log
    assert "{" not in run.log  # Trainer's own logs are dicts


def test_the_short_help_has_the_main_flags_and_the_long_one_all(cli, capsys):
    texts = []
    for flag in ("--help", "--help_all"):
        with pytest.raises(SystemExit):
            cli("train", flag)
        texts.append(capsys.readouterr().out)
    for flag, is_main in (("--learning_rate", True), ("--method", True), ("--adam_beta1", False), ("--depths", False)):
        assert [flag in text for text in texts] == [is_main, True]


def test_use_cpu_holds_for_the_scoring_after_training(shades, monkeypatch):
    monkeypatch.setattr(
        torch.accelerator,
        "current_accelerator",
        lambda check_available=False: torch.device("meta") if check_available else None,
    )
    assert train("classification", shades, use_cpu=True, **SMALL).model.device.type == "cpu"


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_predictions_as_a_table(cli, suffix):
    model = PatchViTForImageClassification(vit_config(id2label={0: "=1+1", 1: "@b", 2: "-c"}))
    model.classifier.bias.data = torch.tensor([9.0, 5, 0])
    for part in (model, vit_processor()):
        part.save_pretrained("model")
    save_image(Path("=b.png"))
    Path("a.png").touch()
    lines = cli("predict", "model", "a.png", "=b.png", "--top_k", 2, "--output", f"table{suffix}", fails=True).records
    assert [each["label"] for each in lines[1]["top_k"]] == ["=1+1", "@b"]
    if suffix == ".csv":
        bad, good = csv.DictReader(io.StringIO(Path("table.csv").read_text()))
        assert (good["path"], good["label"], json.loads(good["top_k"])) == ("'=b.png", "'=1+1", lines[1]["top_k"])
        assert (bad["error"], float(good["score"])) == (lines[0]["error"], lines[1]["score"])
    elif suffix == ".jsonl":
        assert list(map(json.loads, Path("table.jsonl").read_text().splitlines())) == lines
    else:
        rows = pq.read_table("table.parquet").to_pylist()
        assert rows == [dict.fromkeys(rows[0]) | line for line in lines]


@pytest.mark.parametrize("model_class", [PatchViTForImageClassification, PatchViTForSemanticSegmentation])
def test_mixed_shapes_with_a_processor_that_keeps_them(model_class):
    model, processor = scrambled(model_class(vit_config())), PatchViTImageProcessor({"shortest_edge": 8})
    predictor = Predictor(model, processor=processor)
    images = [noise_image(*size) for size in ((8, 8), (8, 16), (30, 21))]
    assert [each.to_dict() for each in predictor(images)] == [rounded(predictor(image).to_dict()) for image in images]
    expected = model.vit(**processor(images[1], return_tensors="pt")).pooler_output
    np.testing.assert_allclose(predictor.embed(images)[1:2], expected.detach(), atol=1e-5)


def test_each_gallery_is_its_own_and_a_bad_file_is_left_out(matcher, market, caplog):
    predictor, query = Predictor(matcher, top_k=99), market / "query" / "0008_c1s1_000000_00.png"
    gallery = shutil.copytree(market / "bounding_box_test", Path("gallery"))
    assert len(predictor(query, gallery=market / "bounding_box_train").matches) == 36
    assert len(predictor(query, gallery=gallery).matches) == 15
    (gallery / "0007_c2s1_000001_00.png").write_bytes(b"")
    matches = predictor(query, gallery=gallery).matches
    assert (len(matches), Path(matches[0]["path"]).name[:4]) == (14, "0008")
    assert "0007_c2s1_000001_00.png" in caplog.text
    assert predictor(query, gallery=[noise_image(), Image.open(query)]).matches[0]["index"] == 1


def test_the_trainer_works_from_its_own_module_and_the_package_imports_lightly(shades):
    program = f"""
import sys, hf_vit_igpt
assert not {{"evaluate", "matplotlib", "onnxruntime"}} & set(sys.modules)
import gc, hf_vit_igpt.api.predict, hf_vit_igpt.cli.main
assert not {{"matplotlib.axes", "onnx", "onnxruntime"}} & set(sys.modules)
assert gc.isenabled() and not gc.get_freeze_count()
from hf_vit_igpt.training.trainer import VisionTrainer
model = hf_vit_igpt.PatchViTForImageClassification(hf_vit_igpt.PatchViTConfig.from_preset("vit-nano"))
data, processor = hf_vit_igpt.load_images({str(shades)!r}), hf_vit_igpt.PatchViTImageProcessor(32)
print(VisionTrainer(model, train_dataset=data["train"], processing_class=processor).task.name)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "classification\n"
