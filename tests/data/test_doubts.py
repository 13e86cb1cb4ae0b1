"""Folders whose files could be taken for something else: versions of one picture, regions of masks, or splits."""

import numpy as np
import pytest
from trees import SIDE, advised, all_advised, bands, commands_in, each, lines, read, voc_xml, write

from hf_vit_igpt import InputError, inspect_data, load_images
from hf_vit_igpt.data.loading import find_data
from hf_vit_igpt.data.masks import read_class_ids
from hf_vit_igpt.data.options import ReadOptions
from hf_vit_igpt.data.rows import without_decoding
from hf_vit_igpt.tasks import TASKS, get_task

MASK = bands(0, 255)
SPLITS = ("train", "test")


def refusal(**options):
    with pytest.raises(InputError) as caught:
        read(**options)
    return caught.value


def readings(column, **options):
    """What each command of the refusal gives."""
    return [read(column, **options | advice) for advice in all_advised(refusal(**options))]


def pairs(clean, degraded, items):
    return {clean.format(item): degraded.format(item) for item in items}


def test_a_refusal_names_tasks_that_read_data_in_that_way():
    for task in TASKS:
        declared = task.data.data_options
        options = ReadOptions(target=declared["target"], hold_out_classes=declared.get("hold_out_classes", False))
        assert get_task(options.task).data.data_options == declared


def test_endings_of_any_name_are_no_clean_images():
    ids = ("Canon5D_160_chair_11", "Canon5D_160_chair_14", "Sony_200_plug_3")
    write(each("crops/{}_mean.JPG", ids) | each("crops/{}_real.JPG", ids))
    assert {"train": pairs("crops/{}_mean.JPG", "crops/{}_real.JPG", ids)} in readings("degraded", target="pairs")


def test_of_three_series_the_masks_are_offered_only_as_masks():
    for split in SPLITS:
        write(each(f"{split}/{split}_A/{{}}-1.png") | each(f"{split}/{split}_C/{{}}-1.png"))
        write(each(f"{split}/{split}_B/{{}}-1.png", content=MASK))
    expected = {
        split: pairs(f"{split}/{split}_C/{{}}-1.png", f"{split}/{split}_A/{{}}-1.png", range(4)) for split in SPLITS
    }
    assert expected in readings("degraded", target="pairs")
    assert "_B/" not in str(all_advised(refusal(target="pairs")))
    assert {advice["mask_pattern"] for advice in all_advised(refusal(target="masks"))} == {"{split}/*_B/{id}.png"}


def test_many_counted_namesakes_are_classes_but_not_clean_images():
    write(each("canon/{}.jpg", range(20)) | each("phone/{}.jpg", range(20)))
    assert set(read()["train"].values()) == {"canon", "phone"}
    assert "--mask_pattern" in commands_in(refusal(target="pairs"))[0]


def test_the_inputs_of_one_clean_image_stay_on_one_side_of_the_split():
    hazy = [f"hazy/{scene}_{number}_0.9{scene}.png" for scene in range(4) for number in (1, 2)]
    write(each("clear/{}.png") | dict.fromkeys(hazy))
    options = advised(refusal(target="pairs"), "--mask_pattern")
    splits = load_images("data", target="pairs", validation_fraction=0.25, **options)
    rows = {name: list(without_decoding(split)) for name, split in splits.items()}
    everything = rows["train"] + rows["validation"]
    assert sorted(row["degraded"]["path"].partition("/data/")[2] for row in everything) == hazy
    assert all(row["image"]["path"][-5] == row["degraded"]["path"][-5] for row in everything)
    assert len({row["image"]["path"] for row in rows["validation"]}) == len(rows["validation"]) // 2 == 1


def test_copies_in_another_format_are_no_masks():
    write({f"{name}/{name}{index}.{kind}": None for name in "ab" for index in range(3) for kind in ("jpg", "png")})
    expected = {"train": {f"{name}/{name}{index}.jpg": name for name in "ab" for index in range(3)}}
    assert readings("label") == [expected] == [read(target="labels")]


def test_names_that_differ_in_a_separator_are_not_paired():
    write(each("images/{}-2.jpg") | each("masks/{}_2.png", content=MASK))
    assert "no masks" in str(refusal(target="masks"))


def test_a_list_finds_renamed_images_by_their_id():
    labels = "train_0.jpg 1\ntrain_1.jpg 2\ntest_0.jpg 2"
    write(each("aligned/{}_aligned.jpg", ("train_0", "train_1", "test_0")) | {"EmoLabel/list.txt": labels})
    assert readings("label") == [
        {
            "train": {"aligned/train_0_aligned.jpg": "1", "aligned/train_1_aligned.jpg": "2"},
            "test": {"aligned/test_0_aligned.jpg": "2"},
        }
    ]


def test_an_archive_inside_its_own_classes_is_no_class():
    write({f"{top}{name}/{name}1.jpg": None for top in ("", "again/") for name in ("yes", "no")})
    assert readings("label")[0] == {"train": {"no/no1.jpg": "no", "yes/yes1.jpg": "yes"}}


def test_splits_in_other_languages_are_known_or_asked_about():
    for root, folders in (("german", ("Trainingsdaten", "Validierung")), ("data", ("opetus", "koe"))):
        write(each("{}/a.jpg", folders) | each("{}/a.xml", folders, voc_xml()), root)
    assert load_images("german").num_rows == {"train": 1, "validation": 1}
    assert {"train": {"opetus/a.jpg": None}} in readings("label")


def test_folds_are_not_merged():
    for fold, names in (("fold1", "ab"), ("fold2", "ba")):
        for split, name in zip(SPLITS, names, strict=True):
            write({f"{fold}/{split}/{name}.jpg": None, f"{fold}/{split}/{name}_mask.png": MASK})
    assert {"train": {"fold1/train/a.jpg": None}, "test": {"fold1/test/b.jpg": None}} in readings("label")


def test_a_file_of_splits_is_read_or_stops_the_reading():
    write(each("images/a{}.jpg") | each("masks/a{}.png", content=MASK))
    write({"splits.json": {"train": ["a0", "a1", "a2"], "val": ["a3.jpg"]}})
    assert load_images("data").num_rows == {"train": 3, "validation": 1}
    write({"splits.json": [{"train": ["a0", "a1", "a2"], "val": ["a3"]}, {"train": ["a3"], "val": ["a0"]}]})
    assert "splits.json" in str(refusal())


def masks_by_name():
    found = find_data("data", validation_fraction=0)
    names = np.array(list(found.label_map.names.values()))
    return [names[read_class_ids(row["mask"], None, len(names))] for row in without_decoding(found.splits["train"])]


@pytest.mark.parametrize(
    "table",
    [
        "ImageId,ClassId,EncodedPixels\na0.jpg,dent,26 2 1 1\na0.jpg,rust,576 1",
        "Image_Label,EncodedPixels\na0.jpg_dent,1 1 26 2\na0.jpg_rust,576 1\na1.jpg_dent,",
    ],
)
def test_run_lengths_go_down_the_columns_from_one(table):
    write(each("train_images/a{}.jpg", range(2)) | {"train.csv": table})
    marked, empty = masks_by_name()
    assert np.argwhere(marked == "dent").tolist() == [[0, 0], [1, 1], [2, 1]]
    assert np.argwhere(marked == "rust").tolist() == [[SIDE - 1, SIDE - 1]]
    assert (empty == "background").all()
    assert "fits segmentation" in str(refusal(target="labels"))


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("0a1/images/0a1.png", ("0a1/masks/f3.png", "0a1/masks/e7.png")),
        ("x (1).png", ("x (1)_mask.png", "x (1)_mask_1.png")),
    ],
)
def test_a_mask_for_each_object(image, masks):
    write({image: None, masks[0]: bands(255, 0, 0, 0), masks[1]: bands(0, 255, 0, 0)})
    assert masks_by_name()[0][::6, 0].tolist() == ["object", "object", "background", "background"]
    boxes = load_images("data", target="boxes")["train"][0]["objects"]["xyxy"]
    assert sorted(boxes) == [[0, 0, SIDE, 6], [0, 6, SIDE, 12]]


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"train/_annotations.csv": "a.jpg,6,3,12,18,car"}, "car"),
        ({"boxes.csv": "image,xmin,ymin,xmax,ymax\na.jpg,6,3,12,18"}, "object"),
        ({"boxes.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,car,0.25,0.5,0.125,0.75"}, "car"),
        ({"label_2/a.txt": "car 0 0 -1.5 6 3 12 18 1 1 3 1 1 20 -1\nDontCare" + " -1" * 14}, "car"),
    ],
)
def test_tables_and_lines_of_boxes(files, name):
    write({"train/a.jpg": None} | files)
    split = load_images("data")["train"]
    assert (split[0]["objects"]["xyxy"], split.features["objects"]["label"].feature.names) == ([[6, 3, 12, 18]], [name])


def test_a_column_of_boxes_is_refused_with_the_formats_that_fit():
    write(each("train/a{}.jpg") | {"train.csv": lines('a{},"[10.0, 12.0, 8.0, 6.0]"', range(3), "image_id,bbox")})
    formats = [advice["box_format"] for advice in all_advised(refusal(target="boxes"))]
    assert formats == ["xywh", "cxcywh"]
    objects = load_images("data", box_format="xywh", validation_fraction=0)["train"]["objects"]
    assert [row["xyxy"] for row in objects] == [[[10, 12, 18, 18]]] * 3 + [[]]


def test_records_in_a_cell_are_no_classes():
    write(each("a{}.jpg") | {"b.json": [{"name": f"a{index}.jpg", "labels": [{"x1": index}]} for index in range(4)]})
    assert "holds records" in str(refusal())


def test_inspect_recommends_no_batches_of_one_identity():
    found = inspect_data(write(each("ann/{}.jpg")), task="reid")
    assert "only one identity" in found.error
    assert "reid" not in found.command
