"""Pre-labels, as other libraries and our own readers see them."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO
from tiny import noise_image
from trees import read, relative

from hf_vit_igpt import InputError, load_images
from hf_vit_igpt.data.loading import find_data
from hf_vit_igpt.data.masks import read_class_ids
from hf_vit_igpt.data.rows import without_decoding
from hf_vit_igpt.data.run_lengths import decode_brush, encode_brush
from hf_vit_igpt.prelabels import WRITERS
from hf_vit_igpt.prelabels.kinds import Boxes, Mask, Tags

TOOLS = ("coco", "yolo", "label-studio")
WIDTH, HEIGHT = 40, 24
CLASSES = ["zebra", "no", "<a> & 'b': é", "unused"]


@pytest.fixture
def files():
    """Names that clash, a name that a URL must quote, and a photo that is stored on its side."""
    paths = [Path("photos", name) for name in ("a/images/1.jpg", "b/1.jpg", "b/1.png", "c #1 50%.png")]
    (exif := Image.Exif())[0x0112] = 6
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        noise_image(HEIGHT, WIDTH, seed).save(path)
    noise_image(WIDTH, HEIGHT, 9).save(paths[0], exif=exif)
    return paths


def write_prelabels(name, files, prelabels, classes=CLASSES):
    writer = WRITERS[name](Path("data"), files, classes)
    copies = [writer.add(file, prelabel) for file, prelabel in zip(files, prelabels, strict=True)]
    writer.finish()
    for file, names in zip(files, copies, strict=True):
        assert all(Path("data", name).read_bytes() == file.read_bytes() for name in names)
    return copies


def rows_by_copy(split):
    return {relative(row["image"], "data"): row for row in without_decoding(split)}


def boxes(*objects):
    return Boxes(
        np.array([box for _, box in objects]).reshape(-1, 4), [name for name, _ in objects], np.ones(len(objects))
    )


OBJECTS = [
    [("zebra", [30.25, 2, 40, 10.5]), (CLASSES[2], [0, 0, 40, 24])],
    [],
    [("no", [1, 2, 3, 4])],
    [("zebra", [5, 6, 7, 8])],
]


@pytest.mark.parametrize("name", TOOLS)
def test_boxes_are_read_back_unchanged(files, name):
    copies = write_prelabels(name, files, [boxes(*objects, ("no", [40, 3, 40, 9])) for objects in OBJECTS])
    (split,) = load_images("data", validation_fraction=0).values()
    rows = rows_by_copy(split)
    assert (split.features["objects"]["label"].feature.names, len(rows)) == (CLASSES, 4)
    for (copy,), objects in zip(copies, OBJECTS, strict=True):
        assert [CLASSES[index] for index in rows[copy]["objects"]["label"]] == [label for label, _ in objects]
        np.testing.assert_allclose(rows[copy]["objects"]["xyxy"], [box for _, box in objects], atol=1e-4)


def test_boxes_are_in_each_formats_own_units(files):
    for name in TOOLS:
        write_prelabels(name, files[:1], [boxes(("no", [10, 6, 30, 12]))])
    coco = COCO("data/annotations/instances_default.json")
    assert coco.loadImgs(1) == [{"id": 1, "file_name": "1.jpg", "width": WIDTH, "height": HEIGHT}]
    (found,) = coco.loadAnns(coco.getAnnIds(imgIds=1, catIds=coco.getCatIds("no"), iscrowd=False))
    assert (found["bbox"], found["area"]) == ([10, 6, 20, 6], 120)

    assert np.loadtxt("data/labels/train/1.txt").tolist() == [1, 0.5, 0.375, 0.5, 0.25]
    assert yaml.safe_load(Path("data/data.yaml").read_text())["names"] == dict(enumerate(CLASSES))

    (task,) = json.loads(Path("data/tasks.json").read_text())
    (result,) = task["predictions"][0]["result"]
    assert result["value"] == {"rectanglelabels": ["no"], "x": 25, "y": 25, "width": 50, "height": 25, "rotation": 0}
    control = ElementTree.parse("data/label_config.xml").find("RectangleLabels")
    assert control.attrib == {"name": result["from_name"], "toName": result["to_name"]}
    assert [label.get("value") for label in control] == CLASSES


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.parametrize("classes", [["background", "b", "a"], ["sky", "road", "car"], ["b", "background", "a"]])
def test_masks_are_read_back_pixel_for_pixel(files, name, classes):
    nested = np.zeros((HEIGHT, WIDTH), int)
    for depth in range(1, 6):
        nested[2 * depth : -2 * depth, 3 * depth : -3 * depth] = depth % 3
    random = np.random.default_rng(0)
    masks = [nested, 0 * nested, random.integers(0, 3, nested.shape), 2 * (random.random(nested.shape) < 0.8)]
    copies = write_prelabels(name, files, map(Mask, masks), classes)
    found = find_data("data", target="masks", validation_fraction=0)
    rows = rows_by_copy(found.splits["train"])
    assert list(found.label_map.names.values()) == classes
    for (copy,), mask in zip(copies, masks, strict=True):
        np.testing.assert_array_equal(read_class_ids(rows[copy]["mask"], None, 3), mask)


def test_a_brush_code_as_label_studio_writes_it():
    code = [0, 0, 0, 24, 57, 27, 252, 96, 19, 255, 206, 1, 31, 248]
    assert decode_brush(code, 2, 3).tolist() == [[False, True, True], [False, False, True]]
    long_runs = np.arange(300 * 300).reshape(300, 300) > 50_000
    np.testing.assert_array_equal(decode_brush(encode_brush(long_runs), 300, 300), long_runs)


@pytest.mark.parametrize("name", ["folders", "yolo", "label-studio"])
def test_labels_are_read_back_unchanged(files, name):
    labels = ["zebra", "no", "no", "zebra"]
    copies = write_prelabels(name, files, [Tags({label: 0.9}, is_multi_label=False) for label in labels])
    assert read() == {"train": {copy: label for (copy,), label in zip(copies, labels, strict=True)}}


def test_several_labels_or_none(files):
    labels = [["zebra", "no"], [], ["no"], ["zebra"]]
    tags = [Tags(dict.fromkeys(own, 0.9), is_multi_label=True) for own in labels]
    copies = write_prelabels("label-studio", files, tags)
    assert read() == {"train": {copy: own for (copy,), own in zip(copies, labels, strict=True)}}
    assert write_prelabels("folders", files, tags)[:3] == [
        ["zebra/a_images_1.jpg", "no/a_images_1.jpg"],
        ["no label/b_1.jpg"],
        ["no/b_1-2.png"],
    ]
    with pytest.raises(InputError, match="yolo has no form for several labels"):
        write_prelabels("yolo", files, tags)


def test_any_class_name_gives_a_folder_of_its_own(files, caplog):
    classes = ["a/b", "a_b", "A_B", "..", "../up", "CON", ".hidden", "é" * 300, ""]
    (copies,) = write_prelabels("folders", files[:1], [Tags(dict.fromkeys(classes, 1.0), True)], classes)
    folders = [copy.removesuffix("/1.jpg") for copy in copies]
    assert folders == ["a_b-3", "a_b", "A_B-2", "__", "_._up", "_CON", "_hidden", "é" * 100, "_"]
    assert "'a/b', so that class is in a_b-3/" in caplog.text


def test_an_export_of_label_studio_overrules_the_predictions_beside_it(files):
    write_prelabels("label-studio", files, [Tags({"no": 0.9}, False)] * 4)
    tasks = [task | {"annotations": []} for task in json.loads(Path("data/tasks.json").read_text())]
    tasks[1]["annotations"] = [{"result": [{"value": {"choices": ["zebra"]}}]}]
    Path("data/project-1.json").write_text(json.dumps(tasks))
    assert read() == {"train": {"images/b/1.jpg": "zebra"}}
