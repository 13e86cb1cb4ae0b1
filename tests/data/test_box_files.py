"""The same boxes in every format, and files that go wrong."""

import json
from functools import partial
from pathlib import Path

import pytest
from datasets import Dataset, Image
from PIL import ExifTags
from tiny import noise_image, save_image

from hf_vit_igpt import load_images

load_whole = partial(load_images, validation_fraction=0)

# Images are 40 wide and 20 high.
BOXES = {"a": [("cat", [4, 2, 20, 12]), ("café", [10, 5, 40, 20])], "b": [], "c": [("café", [0, 0, 8, 10])]}


def write_images(folder):
    return [str(save_image(Path(folder, f"{name}.png"), noise_image(20, 40))) for name in BOXES]


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def write_coco(encoding="utf-8", change=lambda content: None):
    write_images("data/train2017")
    ids = {"cat": 3, "café": 90}
    content = {
        "images": [{"id": name, "file_name": f"{name}.png", "width": 40, "height": 20} for name in BOXES],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [
            {"image_id": name, "category_id": ids[label], "bbox": xywh(box)}
            for name in BOXES
            for label, box in BOXES[name]
        ],
    }
    change(content)
    Path("data/annotations").mkdir()
    Path("data/annotations/instances_train2017.json").write_text(json.dumps(content, ensure_ascii=False), encoding)


def write_voc(encoding="utf-8"):
    write_images("data/JPEGImages")
    Path("data/Annotations").mkdir()
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    for name, objects in BOXES.items():
        parts = [
            f"<object><name>{label}</name><bndbox>{corners.format(*box)}</bndbox></object>" for label, box in objects
        ]
        text = f"<annotation><filename>stale.jpg</filename>{''.join(parts)}</annotation>"
        Path(f"data/Annotations/{name}.xml").write_text(text, encoding)


def write_yolo(encoding="utf-8"):
    write_images("data/images/train")
    Path("data/labels/train").mkdir(parents=True)
    Path("data/data.yaml").write_text("names: [cat, café]", encoding)
    for name, objects in BOXES.items():
        lines = []
        for label, box in objects:
            left, top, width, height = xywh(box)
            centre = (left + width / 2) / 40, (top + height / 2) / 20
            lines.append(" ".join(map(str, [int(label != "cat"), *centre, width / 40, height / 20])))
        Path(f"data/labels/train/{name}.txt").write_text("\r\n".join(lines), encoding)


def write_table(convert):
    objects = [
        {"bbox": [convert(box) for _, box in found], "category": [label for label, _ in found]}
        for found in BOXES.values()
    ]
    Dataset.from_dict({"image": write_images("images"), "objects": objects}).cast_column("image", Image()).save_to_disk(
        "data"
    )


def boxes_of(dataset):
    names = dataset.features["objects"]["label"].feature.names
    return [
        [(names[label], [round(side, 6) for side in box]) for label, box in zip(row["label"], row["xyxy"], strict=True)]
        for row in dataset["objects"]
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo])
def test_every_format_gives_the_same_boxes(write, encoding):
    write(encoding)
    assert boxes_of(load_whole("data")["train"]) == list(BOXES.values())


@pytest.mark.parametrize(
    ("box_format", "convert"),
    [
        ("xyxy", list),
        ("xywh", xywh),
        ("relative_xyxy", lambda box: [box[0] / 40, box[1] / 20, box[2] / 40, box[3] / 20]),
        ("cxcywh", lambda box: [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, *map(float, xywh(box)[2:])]),
    ],
)
def test_an_objects_column_in_a_stated_format(box_format, convert):
    write_table(convert)
    assert boxes_of(load_whole("data", box_format=box_format)["train"]) == list(BOXES.values())


def test_a_columns_format_is_never_guessed(cli):
    write_table(xywh)
    assert (
        "box_format"
        in cli("train", "detection", "--model", "detr-nano", "--data", "data", "--output_dir", "run", fails=True).error
    )
    with pytest.raises(ValueError, match="run from 0 to 1"):
        load_whole("data", box_format="relative_xywh")


def test_crowds_are_marked_and_boxes_with_no_area_left_out(caplog):
    def change(content):
        content["annotations"][1]["iscrowd"] = 1
        content["annotations"][0]["bbox"] = [3, 3, 0, 5]

    write_coco(change=change)
    assert [row["crowd"] for row in load_whole("data")["train"]["objects"]] == [[True], [], [False]]
    assert "no area" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["annotations"][0].update(category_id=4), "category_id 4"),
        (lambda content: content["annotations"][0].update(bbox=[1, 2, 3]), "four numbers"),
        (lambda content: content["annotations"][0].update(bbox=[9, 9, -3, 2]), "negative width"),
        (lambda content: content["images"][0].update(width=80, height=40), "at another size"),
        (lambda content: content["images"][0].update(file_name="lost.png"), "lost.png"),
        (lambda content: content["categories"][0].update(name=None), "class without a name"),
        (lambda content: content.pop("categories"), "categories"),
    ],
)
def test_a_faulty_coco_file_is_named_with_its_fault(change, message):
    write_coco(change=change)
    with pytest.raises((ValueError, FileNotFoundError), match=f"instances_train2017.json.*{message}"):
        load_whole("data")


def test_boxes_drawn_before_a_rotation_are_refused():
    write_coco()
    image = noise_image(20, 40)
    image.getexif()[ExifTags.Base.Orientation] = 6
    image.save("data/train2017/a.png", exif=image.getexif())
    with pytest.raises(ValueError, match="EXIF rotation"):
        load_whole("data")


def test_voc_lists_give_the_splits_and_may_not_overlap():
    write_voc()
    lists = Path("data/ImageSets/Main")
    lists.mkdir(parents=True)
    for name, text in {"train": "a\nb\n", "test": "c\n"}.items():
        (lists / f"{name}.txt").write_text(text)
    assert load_whole("data").num_rows == {"train": 2, "test": 1}
    (lists / "val.txt").write_text("a\n")
    with pytest.raises(ValueError, match="in the train split too"):
        load_whole("data")


def test_a_yolo_line_of_no_known_shape_is_refused_with_its_line():
    write_yolo()
    Path("data/labels/train/c.txt").write_text("\n0 0.1 0.1 0.5 0.1 0.5")
    with pytest.raises(ValueError, match=r"c\.txt, line 2"):
        load_whole("data")


@pytest.mark.parametrize("name", ["instances_val.json", "_annotations.coco.json"])
@pytest.mark.parametrize("left", ["", '{"images": [{"id": 1,'])
def test_a_coco_file_that_was_cut_short_is_not_passed_over(tmp_path, name, left):
    save_image(tmp_path / "a.png")
    (tmp_path / name).write_text(left)
    with pytest.raises(ValueError, match=f"{name}, line 1: not valid JSON"):
        load_whole(tmp_path)


def write_tree(root, files):
    for name, text in files.items():
        if text is None:
            save_image(root / name)
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)


def classes_by_file(root):
    found = {}
    for split, rows in load_whole(root).items():
        names = rows.features["objects"]["label"].feature.names
        for row in rows.cast_column("image", Image(decode=False)):
            path = Path(row["image"]["path"]).relative_to(root).as_posix()
            found[path] = split, *(names[index] for index in row["objects"]["label"])
    return found


def coco_of(name):
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4]}
    images, categories = [{"id": 1, "file_name": name}], [{"id": 1, "name": "cat"}]
    return json.dumps({"images": images, "annotations": [box], "categories": categories})


YOLO_BOX = "0 .5 .5 .4 .4"
VOC_BOX = (
    "<annotation><object><name>cat</name>"
    "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></object></annotation>"
)
YOLO_PAIR = {"images/a.png": None, "images/b.png": None, "labels/a.txt": YOLO_BOX, "labels/b.txt": YOLO_BOX}
TREES = {
    "a class list for each split": (
        {f"{split}/a.{kind}": text for split in ("train", "val") for kind, text in (("png", None), ("txt", YOLO_BOX))}
        | {"train/classes.txt": "cat\ndog", "val/_darknet.labels": "dog\ncat"},
        {"train/a.png": ("train", "cat"), "val/a.png": ("validation", "dog")},
    ),
    "autosplit": (
        YOLO_PAIR
        | {"classes.txt": "cat", "autosplit_train.txt": "./images/a.png", "autosplit_val.txt": "./images/b.png"},
        {"images/a.png": ("train", "cat"), "images/b.png": ("validation", "cat")},
    ),
    "an unknown split": (
        {"a.png": None, "b.png": None, "train.json": coco_of("a.png"), "holdback.json": coco_of("b.png")},
        {"a.png": ("train", "cat")},
    ),
    "a split's name inside a folder's": (
        {"val/train_station/a.png": None, "val/train_station/a.xml": VOC_BOX},
        {"val/train_station/a.png": ("validation", "cat")},
    ),
    "VOC's masks": (
        {"JPEGImages/1.jpg": None, "SegmentationClass/1.png": None, "Annotations/1.xml": VOC_BOX},
        {"JPEGImages/1.jpg": ("train", "cat")},
    ),
    "VOC in subfolders": (
        {"JPEGImages/v1/1.jpg": None, "JPEGImages/v2/1.jpg": None}
        | {"Annotations/v1/1.xml": VOC_BOX.replace("cat", "dog"), "Annotations/v2/1.xml": VOC_BOX},
        {"JPEGImages/v1/1.jpg": ("train", "dog"), "JPEGImages/v2/1.jpg": ("train", "cat")},
    ),
    "one split of COCO": (
        {
            "val2017/a.png": None,
            "instances_val2017.json": coco_of("a.png"),
            "instances_train2017.json": coco_of("b.png"),
        },
        {"val2017/a.png": ("validation", "cat")},
    ),
}


@pytest.mark.parametrize("name", TREES)
def test_folders_as_tools_leave_them(tmp_path, name):
    files, expected = TREES[name]
    write_tree(tmp_path, files)
    assert classes_by_file(tmp_path) == expected


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            YOLO_PAIR | {"data.yaml": "names: [cat]", "coco.yaml": "names: [person]"},
            "0 is 'person' in one and 'cat' in the other",
        ),
        (YOLO_PAIR | {"data.yaml": "names: [cat]", "labels/classes.txt": "dog"}, "number the classes differently"),
        (YOLO_PAIR | {"data.yaml": "names: [cat, null]"}, "class without a name"),
        ({"a.png": None, "b.png": None, "a.xml": VOC_BOX, "b.xml": ""}, r"b\.xml is not valid XML"),
        ({"a.png": None, "b.png": None, "a.xml": VOC_BOX}, r"b\.png has no annotation"),
        ({"train/1.xml": VOC_BOX, "test/1.png": None}, "no image in its split"),
        ({"a.png": None, "train.json": coco_of("b.png")}, "none of the images"),
    ],
)
def test_ambiguous_folders_are_refused(tmp_path, files, cause):
    write_tree(tmp_path, files)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        load_whole(tmp_path)


@pytest.mark.parametrize("kind", ["jpg", "tiff", "png"])
def test_relative_boxes_span_the_upright_image(tmp_path, kind):
    write_tree(tmp_path, {"a.txt": "0 .5 .5 1 1", "classes.txt": "cat"})
    image = noise_image().resize((64, 48))
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / f"a.{kind}", exif=exif)
    assert load_whole(tmp_path)["train"][0]["objects"]["xyxy"] == [[0, 0, 48, 64]]
