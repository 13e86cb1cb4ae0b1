"""Masks, polygons and pairs as downloads and labelling tools have them."""

import json
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image, ImageDraw, ImageFilter
from tiny import noise_image
from trees import PHOTO, SIDE, advised, bands, each, lines, read, write

from hf_vit_igpt import InputError, Predictor, evaluate, inspect_data, load_images, train
from hf_vit_igpt.data.loading import find_data
from hf_vit_igpt.data.mask_encoding import find_mask_encoding
from hf_vit_igpt.data.masks import read_class_ids
from hf_vit_igpt.data.rows import without_decoding

SMALL = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "max_steps": 1}
MASK = bands(0, 1)
SKY, ROAD = (70, 130, 180), (128, 64, 128)


def masks(pattern, mask=MASK, items=range(4)):
    return each(pattern, items, mask)


def with_masks(mask, suffix="png", **others):
    return write(each("images/a{}.jpg") | masks(f"masks/a{{}}.{suffix}", mask) | others)


def classes_and_ids(source="data"):
    found = find_data(source, target="masks", validation_fraction=0)
    coding = find_mask_encoding(found.splits, found.label_map)
    return coding.names, read_class_ids(
        without_decoding(found.splits["train"])[0]["mask"], coding.values, len(coding.names)
    ).numpy()


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("photos/a{}.jpg", "annotations/trimaps/a{}.png"),
        ("a{}.jpg", "a{}.png"),
        ("a{}.jpg", "a{}_mask.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("train/a{}.png", "train_labels/a{}_L.png"),
        ("Task_Input/X_{}.jpg", "Task_GroundTruth/X_{}_segmentation.png"),
        ("case{}/image.png", "case{}/label.png"),
    ],
)
def test_masks_pair_by_stem_up_to_a_suffix(image, mask):
    write(each(image) | masks(mask))
    expected = {"train": {image.format(index): mask.format(index) for index in range(4)}}
    assert read("mask", target="masks") == expected


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/2{}_training.tif", "1st_manual/2{}_manual1.gif"),
        ("images/a{}.jpg", "masks/a{}_1.png"),
        ("scans/img_{}.png", "drawn/mask_{}.png"),
        ("image_2/um_0{}.png", "gt_image_2/um_road_0{}.png"),
        ("case{}/photo.jpg", "case{}/outline.png"),
        ("P{0}/P{0}_Image/P{0}.bmp", "P{0}/P{0}_lesion/P{0}_lesion.png"),
    ],
)
def test_other_names_are_refused_with_their_templates(image, mask):
    write(each(image) | masks(mask))
    with pytest.raises(InputError) as caught:
        read("mask", target="masks")
    expected = {"train": {image.format(index): mask.format(index) for index in range(4)}}
    assert read("mask", **advised(caught.value, "--mask_pattern")) == expected


def test_each_split_has_its_own_masks_and_a_test_split_may_have_none():
    write(each("images/{}/a.jpg", ("training", "val", "test")) | masks("ann/{}/a.png", items=("training", "val")))
    assert read("mask") == {
        "train": {"images/training/a.jpg": "ann/training/a.png"},
        "validation": {"images/val/a.jpg": "ann/val/a.png"},
        "test": {"images/test/a.jpg": None},
    }


def test_the_lists_of_the_segmentation_task_and_its_class_masks():
    write(each("JPEGImages/a{}.jpg") | masks("SegmentationClass/a{}.png", items=(0, 3)))
    write(masks("SegmentationObject/a{}.png", items=(0, 3)))
    write({"ImageSets/Main/train.txt": "a0\na3", "ImageSets/Main/val.txt": "a1\na2"})
    write({"ImageSets/Segmentation/train.txt": "a0", "ImageSets/Segmentation/val.txt": "a3"})
    assert read("mask", target="masks") == {
        "train": {"JPEGImages/a0.jpg": "SegmentationClass/a0.png"},
        "validation": {"JPEGImages/a3.jpg": "SegmentationClass/a3.png"},
    }


def test_two_sets_of_masks_need_one_flag():
    write(each("images/a{}.jpg") | masks("masks_ann/a{}.png") | masks("masks_bob/a{}.png"))
    with pytest.raises(InputError, match="could be the mask") as caught:
        read("mask")
    for name in ("masks_ann", "masks_bob"):
        options = advised(caught.value, f"{name}/{{id}}.png")
        assert read("mask", **options)["train"]["images/a0.jpg"] == f"{name}/a0.png"
    assert read("mask", mask_pattern="masks_bob/{id}.png")["train"]["images/a0.jpg"] == "masks_bob/a0.png"


def disc():
    ImageDraw.Draw(mask := Image.new("L", (SIDE, SIDE))).ellipse((3, 3, 19, 19), 255)
    return mask


@pytest.mark.parametrize(
    ("mask", "suffix"),
    [
        (disc(), "png"),
        (disc().convert("RGB"), "jpg"),
        (disc().convert("P"), "gif"),
        (disc().filter(ImageFilter.GaussianBlur(0.8)), "png"),
        (Image.merge("LA", (Image.new("L", (SIDE, SIDE), 255), disc())), "png"),
    ],
    ids=["plain", "jpeg", "palette", "soft", "transparent"],
)
def test_black_and_white_masks_are_two_classes(mask, suffix):
    with_masks(mask, suffix)
    names, ids = classes_and_ids()
    assert len(names) == 2
    assert np.mean(ids == (np.array(disc()) > 0)) > 0.98


COLORED = bands(SKY, ROAD, (0, 0, 0))


@pytest.mark.parametrize(
    ("mask", "legend", "names", "column"),
    [
        (bands(0, 1, 255), {}, ["0", "1"], [0, 1, 255]),
        (bands(0, 1, 2).convert("LA"), {"classes.txt": "leaf\nstem"}, ["background", "leaf", "stem"], [0, 1, 2]),
        (bands(0, 1, 1), {"_classes.csv": "Pixel Value, Class\n0, soil\n1, leaf"}, ["soil", "leaf"], [0, 1, 1]),
        (bands(0, 128, 255), {}, ["0", "128", "255"], [0, 1, 2]),
        (bands(0, 255, 255), {"id2label.json": {"0": "sound", "1": "crack"}}, ["sound", "crack"], [0, 1, 1]),
        (bands(0, 1, 255), {"id2label.json": {"0": " a ", "1": "b", "255": "c"}}, ["a", "b", "c"], [0, 1, 2]),
        (bands(0, 1, 255), {"id2label.json": {"0": "a", "1": "b", "255": "void"}}, ["a", "b"], [0, 1, 255]),
        (COLORED, {}, ["#000000", "#4682b4", "#804080"], [1, 2, 0]),
        (COLORED, {"class_dict.csv": "name,r,g,b\nsky,70,130,180\nroad,128,64,128"}, ["sky", "road"], [0, 1, 255]),
        (COLORED, {"class_dict.csv": "b,g,r,name\n180,130,70,sky\n128,64,128,road"}, ["sky", "road"], [0, 1, 255]),
        (COLORED, {"label_colors.txt": "128 64 128\tdry road\n70 130 180\tsky"}, ["dry road", "sky"], [1, 0, 255]),
        (
            COLORED.quantize(3),
            {"labelmap.txt": "# label:color_rgb\nvoid:0,0,0::\nsky:70,130,180::\nroad:128,64,128::"},
            ["void", "sky", "road"],
            [1, 2, 0],
        ),
    ],
)
def test_values_and_colours_become_class_ids(mask, legend, names, column):
    with_masks(mask, **legend)
    found, ids = classes_and_ids()
    assert (found, ids[4::8, 0].tolist()) == (names, column)


@pytest.mark.parametrize(
    ("mask", "suffix", "legend", "message"),
    [
        (COLORED, "png", {"classes.csv": "name,r,g,b\nsky,70,130,180\nsea,1,2,3"}, r"a0\.png holds #804080"),
        (COLORED, "jpg", {}, "JPEG file, whose colours are inexact"),
        (bands(0, 1, 2), "jpg", {}, "does not keep class ids"),
        (MASK, "png", {"id2label.json": {"0": "a", "1": "a"}}, r"json: the ids 0 and 1 are both named 'a'"),
        (MASK, "png", {"id2label.json": {"0": "a", "1": None}}, "json has a class without a name"),
        (MASK, "png", {"classes.txt": "a\nb", "labelmap.txt": "b\na"}, "0 is 'a' in one and 'b' in the other"),
    ],
)
def test_masks_that_cannot_be_read_for_sure_are_refused(mask, suffix, legend, message):
    with_masks(mask, suffix, **legend)
    with pytest.raises(InputError, match=message):
        classes_and_ids()


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_few_blended_pixels_are_unlabelled_and_no_classes(mode):
    clean = bands(0, 128, 255) if mode == "L" else COLORED
    blended = np.array(clean)
    blended[8, :5] = np.linspace(blended[7, 0], blended[9, 0], 7)[1:-1]
    with_masks(clean, **{"masks/a0.png": Image.fromarray(blended)})
    names, ids = classes_and_ids()
    assert (len(names), np.argwhere(ids == 255).tolist()) == (3, [[8, column] for column in range(5)])


def test_a_class_of_thin_lines_is_a_class():
    lined = np.array(bands(0, 255))
    lined[4] = 128
    with_masks(Image.fromarray(lined))
    assert classes_and_ids()[0] == ["0", "128", "255"]


def test_instance_masks_give_boxes_or_two_classes():
    write({"images/a.jpg": PHOTO, "instances/a.png": bands(0, 7, 0, 2)})
    assert sorted(boxes()) == [[0, 6, SIDE, 12], [0, 18, SIDE, SIDE]]
    names, ids = classes_and_ids()
    assert (names, ids[::6, 0].tolist()) == (["background", "object"], [0, 1, 0, 1])


def test_the_mapping_is_printed_and_saved_and_evaluate_follows_it(caplog):
    with_masks(COLORED, **{"class_dict.csv": "name,r,g,b\nsky,70,130,180\nroad,128,64,128"})
    train("segmentation", "data", "run", **SMALL)
    assert "#4682b4 is sky, #804080 is road" in caplog.text
    write({"images/a.jpg": PHOTO, "masks/a.png": bands(ROAD)}, "roads")
    right = np.mean(Predictor("run")("roads/images/a.jpg").mask == 1)
    assert evaluate("run", "roads")["pixel_accuracy"] == pytest.approx(right)
    write({"masks/a.png": bands((9, 200, 9))}, "roads")
    with pytest.raises(InputError, match=r"a\.png holds #09c809"):
        evaluate("run", "roads")


def test_an_unused_id_keeps_its_place_but_has_no_score():
    with_masks(bands(1, 2, 3))
    run = train("segmentation", "data", **SMALL, learning_rate=1e-30)
    assert (run.model.config.num_labels, list(inspect_data("data").classes)) == (4, ["1", "2", "3"])
    assert 0 in Predictor(run)("data/images/a0.jpg").mask
    scores = run.scores["validation"]
    assert scores["mean_iou"] == pytest.approx(np.mean([scores[f"iou/{name}"] for name in "123"]))


def test_masks_drawn_before_a_rotation_are_refused():
    write(masks("masks/a{}.png", MASK.resize((32, 16))))
    Path("data/images").mkdir()
    (exif := Image.Exif())[0x0112] = 6
    for index in range(4):
        noise_image(16, 32, index).save(f"data/images/a{index}.jpg", exif=exif)
    assert "EXIF rotation" in inspect_data("data").unreadable[0]
    with pytest.raises(InputError, match="EXIF rotation"):
        train("segmentation", "data", **SMALL)


TRIANGLE = [[4, 4], [20, 4], [4, 16]]


def coco(**annotation):
    found = {"image_id": 1, "category_id": 5, **annotation}
    categories = [{"id": 0, "name": "leaf"}, {"id": 5, "name": "leaf"}]
    return {"a.json": {"images": [{"id": 1, "file_name": "x.jpg"}], "categories": categories, "annotations": [found]}}


def cvat(shape):
    return {"annotations.xml": f'<annotations><image name="x.jpg" width="24" height="24">{shape}</image></annotations>'}


def label_studio(**value):
    skipped = {"was_cancelled": True, "result": []}
    task = {
        "data": {"image": "/data/upload/3/0a1b2c3d-x.jpg"},
        "annotations": [{"result": [{"value": value}]}, skipped],
    }
    return {"project.json": [task]}


def boxes():
    return np.round(load_images("data", target="boxes")["train"][0]["objects"]["xyxy"], 4).tolist()


@pytest.mark.parametrize(
    "files",
    [
        coco(segmentation=[np.ravel(TRIANGLE).tolist()]),
        {"x.txt": "0 " + " ".join(map(str, np.ravel(TRIANGLE) / SIDE)), "classes.txt": "leaf"},
        {"x.json": {"shapes": [{"label": "leaf", "points": TRIANGLE, "shape_type": "polygon"}]}},
        cvat('<polygon label="leaf" points="4,4;20,4;4,16"/>'),
        label_studio(points=(np.array(TRIANGLE) / SIDE * 100).tolist(), polygonlabels=["leaf"]),
    ],
    ids=["coco", "yolo", "labelme", "cvat", "label-studio"],
)
def test_a_polygon_is_a_box_or_a_mask(files):
    write({"x.jpg": PHOTO} | files)
    names, ids = classes_and_ids()
    y, x = np.mgrid[:SIDE, :SIDE] + 0.5
    assert (boxes(), names) == ([[4, 4, 20, 16]], ["background", "leaf"])
    assert np.sum(ids != ((x > 4) & (y > 4) & ((x - 4) / 16 + (y - 4) / 12 < 1))) <= 4


@pytest.mark.parametrize(
    "files",
    [
        coco(bbox=[2, 1, 2, 3], segmentation={"size": [24, 24], "counts": [49, 3, 21, 3, 500]}),
        cvat('<mask label="leaf" rle="0, 6" left="2" top="1" width="2" height="3"/>'),
    ],
)
def test_run_length_masks(files):
    write({"x.jpg": PHOTO} | files)
    assert np.argwhere(classes_and_ids()[1]).tolist() == [[y, x] for y in (1, 2, 3) for x in (2, 3)]


@pytest.mark.parametrize(
    "files",
    [
        coco(bbox=[6, 9, 12, 6], attributes={"rotation": 90}),
        cvat('<box label="leaf" xtl="6" ytl="9" xbr="18" ybr="15" rotation="90"/>'),
        label_studio(x=62.5, y=25, width=50, height=25, rotation=90, rectanglelabels=["leaf"]),
    ],
)
def test_a_rotated_box_gives_its_enclosing_box(files):
    write({"x.jpg": PHOTO} | files)
    assert boxes() == [[9, 6, 15, 18]]


def test_labelme_joins_a_groups_parts_and_has_two_labels_that_are_no_classes():
    def strip(label, left, right, group=None):
        return {"label": label, "group_id": group, "points": [[left, 0], [right, SIDE]], "shape_type": "rectangle"}

    shapes = [strip("sofa", 0, 8, 0), strip("sofa", 16, 20, 0), strip("__ignore__", 8, 12), strip("_background_", 4, 8)]
    write({"x.jpg": PHOTO, "x.json": {"shapes": shapes}})
    names, ids = classes_and_ids()
    assert (boxes(), names, ids[0, ::4].tolist()) == ([[0, 0, 20, SIDE]], ["background", "sofa"], [1, 0, 255, 0, 1, 0])


def test_cvat_paints_by_z_order_and_not_by_size():
    large = '<box label="large" xtl="0" ytl="0" xbr="20" ybr="20" z_order="1"/>'
    write({"x.jpg": PHOTO} | cvat(large + '<box label="small" xtl="16" ytl="0" xbr="24" ybr="4" z_order="0"/>'))
    names, ids = classes_and_ids()
    assert [names[index] for index in ids[0, [18, 22]]] == ["large", "small"]


@pytest.mark.parametrize("attributes", [{}, {"occluded": False}])
def test_brush_masks_that_cvat_exports_as_crowds_are_objects(attributes):
    brush = {"size": [24, 24], "counts": [49, 3, 21, 3, 500]}
    write({"x.jpg": PHOTO} | coco(bbox=[2, 1, 2, 3], segmentation=brush, iscrowd=1, attributes=attributes))
    assert load_images("data")["train"][0]["objects"]["crowd"] == [False]


@pytest.mark.parametrize(("rotation", "box"), [(0, [6, 9, 18, 15]), (90, [9, 6, 15, 18])])
def test_an_ellipse_of_label_studio(rotation, box):
    write(
        {"x.jpg": PHOTO} | label_studio(x=50, y=50, radiusX=25, radiusY=12.5, rotation=rotation, ellipselabels=["leaf"])
    )
    assert boxes() == [box]


@pytest.mark.parametrize("files", [cvat('<tag label="leaf"/>'), label_studio(choices=["leaf"])])
def test_tags_are_labels(files):
    write({"x.jpg": PHOTO} | files)
    assert read() == {"train": {"x.jpg": "leaf"}}


def test_data_yaml_gives_the_splits_and_a_repeated_box_counts_once(caplog):
    names = ("mon/a", "tue/b", "wed/c", "wed/d")
    write(each("images/{}.jpg", names) | each("labels/{}.txt", names, lines("0 .5 .5 .5 .5", (1, 2))))
    yaml = "path: /elsewhere/set\ntrain: [images/mon, ../images/tue]\nval: few.txt\ntest:\nnames: [a]"
    write({"data.yaml": yaml, "few.txt": "./images/wed/d.jpg"})
    assert {name: list(files) for name, files in read().items()} == {
        "train": ["images/mon/a.jpg", "images/tue/b.jpg"],
        "validation": ["images/wed/d.jpg"],
    }
    assert boxes() == [[6, 6, 18, 18]]
    assert "repeat another" in caplog.text


def test_a_table_of_boxes():
    write({"x.jpg": PHOTO, "a.csv": "filename,width,class,xmin,ymin,xmax,ymax\nx.jpg,24,a,1,2,3,4\nx.jpg,24,b,5,6,7,8"})
    assert boxes() == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_inputs_that_cannot_be_paired_are_not_taken_for_clean_images():
    write(each("clear/a{}.png") | each("hazy/b{}.png"))
    with pytest.raises(InputError, match=r"--exclude \./hazy"):
        read(pairs=True)


def test_two_used_ids_with_one_name_are_refused():
    write({"x.jpg": PHOTO, "x.txt": "0 .5 .5 .5 .5\n1 .4 .4 .2 .2", "classes.txt": "a\na"})
    with pytest.raises(InputError, match=r"classes\.txt: the ids 0 and 1"):
        boxes()


@pytest.mark.parametrize(
    ("clean", "small"),
    [("target/{}.png", "input/{}x2.png"), ("S_HR/{}.png", "S_LR_bicubic/X2/{}x2.png"), ("a{}_HR.png", "a{}_LR.png")],
)
def test_smaller_twins_are_the_inputs_of_super_resolution(clean, small):
    write(each(clean) | each(small))
    assert read("degraded") == {"train": {clean.format(index): small.format(index) for index in range(4)}}


def test_restoration_trains_on_the_given_inputs():
    white, black = Image.new("RGB", (SIDE, SIDE), "white"), Image.new("RGB", (12, 12))
    write(each("{}/target/1.png", ("train", "val"), white) | each("{}/input/1x2.png", ("train", "val"), black))
    run = train("restoration", "data", max_steps=1, num_hidden_layers=1, num_decoder_layers=1)
    assert run.model.config.restorations == ["sr2"]
    assert run.scores["validation"]["input_psnr"] < 2  # black for white: the given inputs, and none made afresh


def test_low_resolution_folders_are_never_clean_targets():
    write(each("HR/{}.png") | each("LR/X2/{}x2.png") | each("LR/X4/{}x4.png") | each("LRbicx3/other{}.png"))
    assert read("degraded", pairs=True) == {"train": each("HR/{}.png")}


def test_heic_is_read_upright(cli, classifier):
    upright = Image.new("RGB", (64, 32), "red")
    upright.paste("blue", (0, 0, 32, 32))
    turned = upright.transpose(Image.Transpose.ROTATE_90)
    turned.getexif()[0x0112] = 6
    Path("data/a").mkdir(parents=True)
    pillow_heif.from_bytes("RGB", turned.size, turned.tobytes()).save(
        "data/a/IMG_1.HEIC", exif=turned.getexif().tobytes()
    )
    for image in (load_images("data")["train"][0]["image"], Predictor(classifier)("data/a/IMG_1.HEIC").image):
        assert np.abs(np.array(image, int) - upright).mean() < 8


def test_a_hub_dataset_names_its_ids_and_may_withhold_masks(hub):
    for name, mask in (("train", MASK), ("test", None)):
        rows = Dataset.from_dict({"image": [noise_image(SIDE, SIDE, seed) for seed in range(4)], "label": [mask] * 4})
        rows.cast_column("label", ImageFeature()).to_parquet(f"{name}.parquet")
    files = {f"data/{name}.parquet": Path(f"{name}.parquet").read_bytes() for name in ("train", "test")}
    hub.add("owner/leaves", files | {"id2label.json": json.dumps({0: "soil", 1: "leaf"}).encode()})
    run = train("segmentation", "owner/leaves", **SMALL)
    assert (run.model.config.class_names, "test" in run.scores) == (["soil", "leaf"], False)


def test_a_loading_script_and_a_bare_name_get_one_line(cli, hub):
    hub.add("owner/old", {"old.py": b"raise SystemExit"})
    assert "needs a loading script" in cli("inspect", "owner/old", fails=True).error
    assert "uoft-cs/cifar10" in cli("inspect", "cifar10", fails=True).error
