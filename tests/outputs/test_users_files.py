"""What the user wrote stays, and what we wrote never becomes data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from tiny import assert_same_weights, noise_image, save_image, vit_config, vit_processor, write_class_folders

from hf_vit_igpt import (
    InputError,
    PatchViTForImageClassification,
    PatchViTForSemanticSegmentation,
    Predictor,
    VisionTrainer,
    VisionTrainingArguments,
    evaluate,
    export,
    load_images,
    train,
)
from hf_vit_igpt.plots import text
from hf_vit_igpt.training.console import Console

SMALL = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "max_steps": 2}


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text('{"mine": true}')


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name", ["results.json", "curves.png", "layers.py", "config.json", "report/mistakes.json", "report"]
)
def test_a_run_stops_before_it_would_replace_a_users_file(shades, name, overwrite):
    write(f"out/{name}", "out/tsconfig.json")
    before = contents("out")
    with pytest.raises(InputError, match=name):
        train("classification", shades, "out", overwrite_output_dir=overwrite, **SMALL)
    assert contents("out") == before


def test_a_run_spares_what_is_not_in_its_way(shades):
    write(
        "out/checkpoint-500/a.txt",
        "out/checkpoint-best/a.txt",
        "out/samples.png",
        "out/report/a.txt",
        "out/README.md",
        "out/train.py",
    )
    before = contents("out")
    for _ in range(2):
        train("classification", shades, "out", overwrite_output_dir=True, save_steps=1, save_total_limit=1, **SMALL)
        assert contents("out").items() >= before.items()
    with pytest.raises(InputError, match="checkpoint-500"):
        train("classification", shades, "out", overwrite_output_dir=True, **SMALL | {"max_steps": 600})
    assert contents("out").items() >= before.items()


def test_the_trainer_spares_them_too(shades):
    write("out/checkpoint-500/a.txt", "out/checkpoint-best/a.txt", "out/curves.png")
    before, args = contents("out"), VisionTrainingArguments("out", max_steps=3, save_steps=1, save_total_limit=1)
    model = PatchViTForImageClassification(vit_config(num_labels=2))
    trainer = VisionTrainer(model, args, None, load_images(shades)["train"], None, vit_processor())
    trainer.train()
    trainer.create_model_card()
    trainer.save_model()
    assert contents("out").items() >= before.items()
    assert {path.name for path in Path("out").glob("checkpoint-?")} == {"checkpoint-3"}
    assert "curves.png" not in Path("out/README.md").read_text()
    write("other/tsconfig.json", "other/losses.py")
    for save in (trainer.save_model, model.save_pretrained):
        with pytest.raises(FileExistsError, match=r"losses\.py"):
            save("other")


@pytest.mark.parametrize(
    "command",
    [
        "explain {classifier} a.png --output a.png",
        "explain {classifier} a.png --output link.png",
        "sample {next_pixel_model} --complete . --output a.png",
        "sample {masked_pixel_model} --complete a_sr2.png --mask a.png --output ./a.png",
        "embed {classifier} a.png a.npz --output a.npz",
        "predict {restorer} . --restoration sr2 --output_dir .",
        "predict {segmenter} . --output_dir .",
        "predict {segmenter} a.png --output_dir .",
    ],
)
def test_no_output_replaces_an_input_or_an_image_of_the_users(cli, request, command):
    for name in ("a.png", "a_sr2.png", "a.mask.png"):
        save_image(Path(name))
    shutil.copy("a.png", "a.npz")
    Path("link.png").symlink_to("a.png")
    before = contents(".")
    words = [request.getfixturevalue(word[1:-1]) if word[0] == "{" else word for word in command.split()]
    assert "would replace" in cli(*words, fails=True).error
    assert contents(".") == before


def test_every_command_runs_again_into_the_same_place(cli, shades, classifier, segmenter):
    small = ("--hidden_size", 16, "--num_colors", 4, "--max_steps", 2, "--data", shades, "--overwrite_output_dir")
    commands = [
        ("train", "next-pixel", "--output_dir", "igpt", *small),
        ("train", "classification", "--model", classifier, "--lora_rank", 2, "--output_dir", "vit", *small[4:]),
        ("probe", classifier, "--output_dir", "probe", *small[6:]),
        ("convert", classifier, "--to", "transformers", "--output_dir", "stock", small[-1]),
        ("evaluate", classifier, "--data", shades, "--report_dir", "report"),
        ("evaluate", classifier, "--data", shades, "--report_dir", "vit/report"),
        ("predict", segmenter, shades / "test"),
    ]
    listings = []
    for _ in range(2):
        for command in commands:
            cli(*command)
        listings.append(set(contents(".")))
    assert listings[0] == listings[1]


def test_a_run_that_fails_leaves_the_earlier_one_whole_and_can_be_resumed(shades, classifier, monkeypatch):
    shutil.copytree(classifier, "out")
    before, options = contents("out"), SMALL | {"max_steps": 4, "save_steps": 2}
    with pytest.raises(InputError, match="lower learning_rate"):
        train("classification", shades, "out", overwrite_output_dir=True, learning_rate=1e30, **options)
    assert contents("out").items() >= before.items()

    def interrupt(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Console, "on_step_end", interrupt)
        train("classification", shades, "out", overwrite_output_dir=True, **options)
    assert contents("out").items() >= before.items()
    resumed = train("classification", shades, "out", resume_from_checkpoint=True, **options)
    assert_same_weights(resumed.model, train("classification", shades, **options).model)
    assert sorted(path.name for path in Path("out").glob("*[-]*") if path.is_dir()) == ["checkpoint-2", "checkpoint-4"]


def test_a_graph_stands_beside_its_own_model_and_no_other(classifier, shades):
    shutil.copytree(classifier, "out")
    export("out", "out", overwrite_output_dir=True)
    assert Path("out/model.onnx").exists()
    assert evaluate("out", shades)["accuracy"] == 1
    train("classification", shades, "out", overwrite_output_dir=True, **SMALL)
    assert not Path("out/model.onnx").exists()
    export(classifier, "out", overwrite_output_dir=True)
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize("place", ["data", "data/dark", "data/run"])
def test_our_outputs_never_come_back_as_data(cli, classifier, segmenter, next_pixel_model, place):
    data = write_class_folders(Path("data"), 5)
    before = load_images(data, validation_fraction=0)["train"].to_dict()
    train("classification", data, place, **SMALL)
    cli("evaluate", classifier, "--data", data, "--report_dir", "data/scores")
    cli("predict", segmenter, data, "--output_dir", "data/predictions")
    cli("predict", segmenter, data / "bright", "--output_dir", data / "bright")
    cli("sample", next_pixel_model, "--output", "data/sheets/a.png")
    assert load_images(data, validation_fraction=0)["train"].to_dict() == before
    assert len(cli("predict", classifier, "data/predictions").records) == 20  # asked for, they are read


def test_a_finished_run_keeps_one_checkpoint_and_says_its_size(shades, capsys):
    train("classification", shades, "out", **SMALL | {"max_steps": 6})
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-6"]
    size = sum(map(len, contents("out/checkpoint-6").values()))
    assert f"checkpoint-6 ({size / 1e6:.2f} MB)" in capsys.readouterr().err


def test_a_long_dataset_name_keeps_the_card(shades):
    train("classification", shades, "out", dataset_name="a/" + "x" * 400, **SMALL)
    assert "x" * 400 in Path("out/README.md").read_text()


@pytest.fixture
def system_fonts(monkeypatch):
    """None, until the test adds one."""
    files, caches = [], (text._font_files, text._font_file, text._warn_of_missing_fonts)
    monkeypatch.setattr(text.font_manager, "findSystemFonts", lambda: files)
    for cache in caches:
        cache.cache_clear()
    yield files
    for cache in caches:
        cache.cache_clear()


def font_of_one_square(letter):
    pen, font = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    for corner in ((0, 900), (5000, 900), (5000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    font.setupGlyphOrder([".notdef", "square"])
    font.setupCharacterMap({ord(letter): "square"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (500, 0), "square": (5000, 0)})
    font.setupHorizontalHeader(ascent=900, descent=-100)
    font.setupNameTable({"familyName": "One Square", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save("square.ttf")
    return str(Path("square.ttf").absolute())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model_class", [PatchViTForImageClassification, PatchViTForSemanticSegmentation])
def test_names_in_any_script_use_the_systems_fonts_or_say_once_that_there_is_none(model_class, system_fonts, caplog):
    model = model_class(vit_config(id2label={0: "猫\nb", 1: "猫猫", 2: "猫 c"}))
    result = Predictor(model, processor=vit_processor())(noise_image(99, 99, low=200))
    boxes, _ = result.plot(), result.plot()
    assert caplog.text.count("No font") == 1
    system_fonts.append(font_of_one_square("猫"))
    text._font_files.cache_clear(), text._font_file.cache_clear()
    ink = [(np.asarray(plot).max(2) < 20).sum() for plot in (boxes, result.plot())]
    assert ink[1] > ink[0] + 300
