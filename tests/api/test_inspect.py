import json
import re
import shlex
from pathlib import Path

import pytest
from PIL import ImageEnhance
from trees import bands, each, lines, scene, voc_xml, write

from hf_vit_igpt import inspect_data

HOSTILE = "<script>&"
SMALL = ("--model", "vit-nano", "--hidden_size", 16, "--num_hidden_layers", 1, "--max_steps", 1)


def flawed():
    files = {f"train/{name}/{index}.png": scene((len(name), index)) for name in ("oak", HOSTILE) for index in range(4)}
    files["train/oak/again.bmp"] = files["train/oak/0.png"]
    files[f"train/{HOSTILE}/oak.png"] = files["train/oak/1.png"]
    files["test/oak/small.jpg"] = ImageEnhance.Brightness(files["train/oak/2.png"].resize((48, 48))).enhance(1.1)
    files["test/oak/own.png"] = scene(99).convert("L")
    files["test/oak/cut.png"] = "not an image"
    return write(files)


def names(groups):
    return sorted(sorted(Path(file).name for file in group["files"]) for group in groups)


def test_what_is_found_and_the_command_that_it_advises(cli):
    found = cli("inspect", flawed(), fails=True).result
    assert found == inspect_data("data").to_dict()
    assert (found["layout"], found["task"], found["splits"]) == ("folders", "classification", {"train": 10, "test": 3})
    assert found["classes"] == {"oak": 8, HOSTILE: 5}
    assert (found["sizes"], found["modes"]) == ({"96x96": 11, "48x48": 1}, {"RGB": 11, "L": 1})
    assert names(found["duplicates"]) == [["0.png", "again.bmp"], ["1.png", "oak.png"], ["2.png", "small.jpg"]]
    assert (names(found["leaks"]), found["leaks"][0]["exact"]) == ([["2.png", "small.jpg"]], False)
    assert (names(found["label_conflicts"]), found["label_conflicts"][0]["exact"]) == ([["1.png", "oak.png"]], True)
    assert ["cut.png" in error for error in found["unreadable"]] == [True]
    log = cli(*shlex.split(found["command"])[1:], *SMALL).log
    assert "Read as folders" in log
    assert re.search(r"leak across splits.*small\.jpg \(test\)", log)


def test_the_page_stands_alone_keeps_names_as_text_and_is_no_data():
    before = inspect_data(flawed(), report_dir="data/report").to_dict()
    page = Path("data/report/inspection.html").read_text()
    assert "&lt;script&gt;&amp;" in page
    assert "<script" not in page
    assert len(re.findall('src="data:image', page)) == page.count("src=") > 12
    assert inspect_data("data", report_dir="data/report").to_dict() == before


def test_masks_are_counted_and_other_tasks_are_named():
    masks = each("masks/{}.png", range(3), bands(0, 255)) | {"masks/3.png": bands(0)}
    write(each("images/{}.jpg") | masks | each("labels/{}.txt", content="0 .5 .5 .5 .5"))
    boxed, masked = inspect_data("data", report_dir="a"), inspect_data("data", task="segmentation", report_dir="b")
    assert (boxed.task, boxed.other_tasks, boxed.classes) == ("detection", ["segmentation"], {"0": 4})
    assert (masked.classes, masked.mask_values["foreground"]) == ({"background": 4, "foreground": 3}, "128-255")


DEFECTIVE = {
    "segmentation": (
        each("images/{}.png", range(8))
        | each("masks/{}.png", range(7), bands(0, 1))
        | {
            "id2label.json": {0: "ground", 1: "crack"},
            "masks/3.png": bands(77),
            "masks/5.png": bands(0).resize((8, 8)),
        },
        ["3.png", "5.png", "7.png"],
    ),
    "detection": (
        each("{}.png", range(8))
        | each("{}.xml", range(7), voc_xml())
        | {"3.xml": "<annotation><obj", "5.xml": voc_xml().replace(">9<", ">0<"), "9.xml": voc_xml()},
        ["3.xml", "5.xml", "7.png", "9.xml"],
    ),
    "classification": (
        each("{}.png", range(8))
        | {"labels.csv": "file,label\n0.png,\n9.png,a\n" + lines("{}.png,{}", zip(range(2, 8), "ababab", strict=True))},
        ["line 2", "9.png", "1.png"],
    ),
}


@pytest.mark.parametrize("task", DEFECTIVE)
def test_every_defect_is_listed_and_the_advised_command_trains_without_them(cli, task):
    files, expected = DEFECTIVE[task]
    found = cli("inspect", write(files), "--report_dir", "report", fails=True).result
    page = Path("report/inspection.html").read_text()
    assert (found["task"], len(found["defects"])) == (task, len(expected))
    assert all(name in json.dumps(found["defects"]) and name in page for name in expected)
    cli(
        *shlex.split(found["command"])[1:],
        *(("--model", "detr-nano", "--max_steps", 1) if task == "detection" else SMALL),
    )


def test_multi_label_data_is_called_so():
    write(each("{}.png", range(2)) | {"metadata.csv": "file_name,label\n0.png,a|b\n1.png,b"})
    found = inspect_data("data")
    assert found.is_multi_label
    assert "multi-label" in repr(found)


@pytest.mark.parametrize(
    ("files", "fitting"),
    [
        (each("train/good/{}.png") | each("test/good/{}.png") | each("test/bad/{}.png"), "anomaly"),
        (each("{}.png", range(12)) | {"a.csv": lines("{0}.png,3{0}", range(12), "file,label")}, "regression"),
    ],
)
def test_data_that_no_classifier_can_learn_gets_no_such_command(files, fitting):
    asked = inspect_data(write(files), task="classification")
    assert fitting in asked.error
    assert asked.command == inspect_data("data").command
    assert asked.command.startswith(f"hf-vit-igpt train {fitting} ")


def test_data_with_no_train_split_gets_a_command_that_runs(cli):
    found = inspect_data(write(each("val/a/{}.png") | each("val/b/{}.png")))
    cli(*shlex.split(found.command)[1:], *SMALL)
