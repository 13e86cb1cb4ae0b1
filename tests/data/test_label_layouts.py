"""Labels and splits as downloads have them: in tables, lists, file names and folders."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from trees import PHOTO, advised, bands, commands_in, each, lines, read, write

from hf_vit_igpt import InputError, load_images
from hf_vit_igpt.data.labels import match_classes

KINDS = list(enumerate(["oak", "elm", "oak", "elm"]))
FLAT = each("images/t{}.jpg")
BY_KIND = {"train": {f"images/t{index}.jpg": kind for index, kind in KINDS}}
CLASS_FOLDERS = each("oak/t{}.jpg", (0, 2)) | each("elm/t{}.jpg", (1, 3))
BY_FOLDER = {"train": {f"{kind}/t{index}.jpg": kind for index, kind in KINDS}}
RECORDS = [{"photo": f"t{index}", "tree": kind} for index, kind in KINDS]


def counts(**options):
    return {name: dict(Counter(map(str, files.values()))) for name, files in read(target="labels", **options).items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("survey.csv", lines("t{},{}", KINDS, "id,tree")),
        ("survey.csv", lines("{1};C:\\old\\t{0}.jpg", KINDS, "Trees, spring 2024;\n;\nTree;Photo")),
        ("survey.csv", lines("t{}.JPG,{}", KINDS)),
        ("survey.csv", lines("{0},t{0},{1},0.{0}5,P{0}", KINDS, ",image_id,tree,girth,plot_id")),
        ("survey.csv", lines('t{},{},"two\nlines"', KINDS, "image,label,notes")),
        ("survey.csv", lines("t{},{}\u00a0", KINDS[:2], "image,Tree\u00a0class") + lines("t{},\u200b{}", KINDS[2:])),
        ("survey.csv", "id,oak,elm\nt0,1,0\nt1,0,1\nt2,1.0,0.0\nt3,0,1"),
        ("meta/survey.tsv", lines("https://host/a/t{}.jpg?size=1\t{}", KINDS, "url\tlabel")),
        ("survey.jsonl", lines('{{"file": "images/t{}.jpg", "tree": "{}"}}', KINDS)),
        ("survey.csv", lines("t{},{}", KINDS, "filename,tree_id")),
        ("survey.txt", "4\noak elm\nt0.jpg 1 -1\nt1.jpg -1 1\nt2.jpg 1 -1\nt3.jpg -1 1"),
        ("survey.json", RECORDS),
        ("survey.json", {f"t{index}.jpg": kind for index, kind in KINDS}),
        ("survey.txt", lines("images/t{}.jpg {}", KINDS, "# made in May")),
    ],
)
def test_a_table_of_any_name_and_form(name, content):
    write(FLAT | {name: content})
    assert read() == read(target="labels") == BY_KIND


def test_a_parquet_table_and_its_other_columns():
    write(FLAT)
    pq.write_table(pa.Table.from_pylist([row | {"Plot ID": 7} for row in RECORDS]), "data/survey.parquet")
    assert read() == BY_KIND
    assert load_images("data", validation_fraction=0)["train"]["Plot ID"][:] == ["7"] * 4


@pytest.mark.parametrize("mark", ["|", ";"])
def test_several_labels_in_a_cell(mark):
    cells = enumerate(["rust", f"rust{mark}scab", "scab", "sound"])
    write(FLAT | {"leaves.csv": lines("t{},{}", cells, "id,finding")})
    assert list(read()["train"].values()) == [["rust"], ["rust", "scab"], ["scab"], ["sound"]]
    assert read(label_separator="")["train"]["images/t1.jpg"] == f"rust{mark}scab"


@pytest.mark.parametrize("mark", [" ", ","])
def test_a_mark_that_names_have_too_parts_labels_only_if_the_user_says_so(mark):
    cells = enumerate(["rust", f"rust{mark}scab", "scab", "sound"])
    write(FLAT | {"leaves.csv": lines('t{},"{}"', cells, "id,finding")})
    with pytest.raises(InputError, match="one label or several") as caught:
        read()
    assert read(**advised(caught.value, "--label_separator"))["train"]["images/t1.jpg"] == ["rust", "scab"]


@pytest.mark.parametrize(
    "names",
    [
        ["tench, Tinca tinca", "apple", "apple pie", "cherry pie"],
        ["ace of clubs", "ace of hearts", "two of clubs", "two of hearts"],
    ],
)
def test_names_with_commas_and_spaces_are_one_label(names):
    write(FLAT | {"a.csv": lines('t{},"{}"', enumerate(names), "id,labels")})
    assert list(read()["train"].values()) == names


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("no", [["rust"], ["scab"], ["rust", "scab"], []]), ("yes", [["rust"], *[["rust", "scab"]] * 2, []])],
)
def test_an_uncertain_mark_counts_as_the_user_says(policy, expected):
    write(FLAT | {"a.csv": "id,rust,scab\nt0,1,\nt1,-1,1\nt2,1,1\nt3,0,0"})
    with pytest.raises(InputError, match="holds -1"):
        read()
    assert list(read(uncertain_as=policy)["train"].values()) == expected


@pytest.mark.parametrize("options", [{}, {"label_column": "grams"}])
def test_a_measurement_is_no_class_and_its_refusal_leads_to_regression(options):
    write(FLAT | {"a.csv": lines("t{0},1{0}.5", header="id,grams")})
    with pytest.raises(InputError, match="regression") as caught:
        read(target="labels", **options)
    assert [command[2:4] for command in commands_in(caught.value)] == [["--task", "regression"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", ""),
        ("labels.csv", "id,label\n"),
        ("labels.csv", "id,label\nt0,oak\nt1,elm\nt2"),
        ("labels.json", '[{"id": "t0", "label": "oak"}, {"id"'),
        ("labels.jsonl", ""),
        ("annotations.xml", ""),
        ("test.txt", ""),
    ],
)
def test_a_file_that_is_empty_or_cut_short_is_named(name, content):
    write(CLASS_FOLDERS | {name: content})
    with pytest.raises(InputError, match=f"^data/{name}") as caught:
        read()
    assert read(**advised(caught.value, "--exclude")) == BY_FOLDER


TREES = {
    "ids that are numbers, in two folders": (
        each("train/{:04}.png") | each("test/{:04}.png", (0, 1))
        | {"train.csv": lines("{},{}", KINDS, "id,label"), "sample_submission.csv": "id,label\n0,oak\n1,oak"},
        {"train": {"oak": 2, "elm": 2}, "test": {"None": 2}},
    ),
    "folders that are parts of a download": (
        each("scans_part_1/t{}.jpg", (0, 1)) | each("images_2/t{}.jpg", (2, 3))
        | {"a.csv": lines("t{},{},m", KINDS, "image,diagnosis,sex")},
        {"train": {"oak": 2, "elm": 2}},
    ),
    "lists of splits beside a table": (
        FLAT | {"all.csv": lines("t{},{}", KINDS, "id,tree")}
        | {"train_val_list.txt": "t0\nt1\nt2", "TestImages.txt": "t3"},
        {"train": {"oak": 2, "elm": 1}, "test": {"elm": 1}},
    ),
    "lists of splits beside class folders": (
        CLASS_FOLDERS | {"meta/train.txt": "oak/t0\nelm/t1", "meta/val.txt": "oak/t2", "meta/test.txt": "elm/t3"}
        | {"meta/train.json": {"oak": ["oak/t0"], "elm": ["elm/t1"]}},
        {"train": {"oak": 1, "elm": 1}, "validation": {"oak": 1}, "test": {"elm": 1}},
    ),
    "a test list alone": (
        CLASS_FOLDERS | {"testing_list.txt": "elm/t3.jpg"},
        {"train": {"oak": 2, "elm": 1}, "test": {"elm": 1}},
    ),
    "numbered lists": (
        CLASS_FOLDERS
        | {"images.txt": lines("{0} {1}/t{0}.jpg", KINDS), "train_test_split.txt": "0 1\n1 1\n2 0\n3 1"},
        {"train": {"oak": 1, "elm": 2}, "test": {"oak": 1}},
    ),
    "a column that marks validation": (
        CLASS_FOLDERS
        | {"a.csv": "path,kind,is_valid\noak/t0,oak,False\nelm/t1,elm,False\noak/t2,oak,True\nelm/t3,elm,0"},
        {"train": {"oak": 1, "elm": 2}, "validation": {"oak": 1}},
    ),
    "class folders to train, and a list to validate": (
        each("train/oak/images/a{}.jpg") | each("train/elm/images/b{}.jpg") | each("val/images/t{}.jpg")
        | each("test/images/c{}.jpg", [0])
        | {"val/notes.txt": lines("t{}.jpg\t{}\t0\t0\t9\t9", KINDS), "train/oak/boxes.txt": lines("a{}.jpg 0 0 9 9")},
        {"train": {"oak": 4, "elm": 4}, "validation": {"oak": 2, "elm": 2}, "test": {"None": 1}},
    ),
    "class numbers, named by the files": (
        each("images/red oak_{}.jpg", (1, 2)) | each("images/elm_{}.jpg", (1, 2))
        | {"trainval.txt": "red oak_1 1\nelm_1 2\nelm_2 2", "test.txt": "red oak_2 1"},
        {"train": {"red oak": 1, "elm": 2}, "test": {"red oak": 1}},
    ),
    "class numbers, named by a legend": (
        FLAT | {"train.csv": "id,label\nt0,0\nt1,1\nt2,0\nt3,1", "label_map.json": {"0": "oak", "1": "elm"}},
        {"train": {"oak": 2, "elm": 2}},
    ),
    "numbers under any heading, and lists of labels": (
        each("north/10{}.jpg", (0, 1)) | each("south/10{}.jpg", (2, 3))
        | {"train.jsonl": lines('{{"object": 10{}, "labels": ["{}"]}}', KINDS)},
        {"train": {"['oak']": 2, "['elm']": 2}},
    ),
    "credits, and a class that has the word images": (
        each("oak_images/t{}.jpg") | each("elm/t{}.jpg") | {"LICENSE.txt": lines("elm/t{}.jpg CC-BY by someone")},
        {"train": {"oak_images": 4, "elm": 4}},
    ),
    "file names": (
        each("train/oak.{}.jpg") | each("train/elm.{}.jpg") | each("test1/{}.jpg", [1]),
        {"train": {"oak": 4, "elm": 4}, "test": {"None": 1}},
    ),
    "what cameras call their files": (each("IMG_{}.jpg") | each("DSC_{}.jpg"), {"train": {"None": 8}}),
    "masks beside photos": (
        each("oak/{}.jpg") | each("oak/{}.png", content=bands(0, 255))
        | each("elm/{}.jpg") | each("elm/{}.png", content=bands(0)),
        {"train": {"oak": 4, "elm": 4}},
    ),
    "masks inside each class": (
        each("oak/images/{}.png") | each("oak/masks/{}.png", content=bands(0, 1))
        | each("elm/x ({}).png") | each("elm/x ({})_mask.png", content=bands(0, 255)),
        {"train": {"oak": 4, "elm": 4}},
    ),
    "classes that sound like masks or pairs": (
        each("mask/{}.png") | each("clean/{}.png") | each("noisy/{}.png") | each("blank/{}.png", content=bands(9)),
        {"train": {"mask": 4, "clean": 4, "noisy": 4, "blank": 4}},
    ),
    "classes below a folder of images": (
        each("train/images/oak/{}.png") | each("train/images/elm/{}.png") | each("test/unknown/{}.png"),
        {"train": {"oak": 4, "elm": 4}, "test": {"None": 4}},
    ),
    "captions beside the images": (
        CLASS_FOLDERS | {f"{kind}/t{index}.txt": "A tree in May" for index, kind in KINDS},
        {"train": {"oak": 2, "elm": 2}},
    ),
    "a list of classes, and images that are numbered": (
        each("oak/{}.png", (0, 1)) | each("elm/{}.png", (2, 3)) | {"classes.txt": "0 oak\n1 elm", "README.md": "1 2 3"},
        {"train": {"oak": 2, "elm": 2}},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TREES)
def test_downloads_need_no_flag(name):
    write(TREES[name][0])
    assert counts() == TREES[name][1]


STOPS = {
    "two columns": (FLAT | {"a.csv": lines("t{0},{1},{1}x", KINDS, "id,tree,soil")}, "--label_column", BY_KIND),
    "a column, or the folders": (
        CLASS_FOLDERS | {"a.csv": "id,owner\nt0,x\nt1,x\nt2,y\nt3,y"}, "--exclude", BY_FOLDER,
    ),
    "measurements": (CLASS_FOLDERS | {"a.csv": lines("t{0},1.{0}5", header="id,girth")}, "--exclude", BY_FOLDER),
    "an unknown format": (CLASS_FOLDERS | {"a.xml": lines("<a f='t{}.jpg'/>")}, "--exclude", BY_FOLDER),
    "a list of some images": (CLASS_FOLDERS | {"blurry.txt": "t0.jpg\nt1.jpg"}, "--exclude", BY_FOLDER),
    "a file for each image": (CLASS_FOLDERS | each("notes/t{}.json", content={"a": 1}), "--exclude", BY_FOLDER),
    "boxes of other classes": (
        CLASS_FOLDERS | {f"{kind}/t{index}.txt": "0 .5 .5 .5 .5" for index, kind in KINDS} | {"classes.txt": "nest"},
        "--exclude", BY_FOLDER,
    ),
    "versions beside the images": (
        CLASS_FOLDERS | {name.replace(".jpg", "_edges.png"): PHOTO for name in CLASS_FOLDERS}, "--exclude", BY_FOLDER,
    ),
    "a folder that mirrors the others": (CLASS_FOLDERS | each("thumbnails/t{}.jpg"), "--exclude", BY_FOLDER),
    "unnamed masks": (CLASS_FOLDERS | each("drawn/t{}.png", content=bands(0, 7)), "--exclude", BY_FOLDER),
    "masks of other names": (
        CLASS_FOLDERS | {"images/a.jpg": PHOTO} | each("masks/x{}.png", content=bands(0, 7)), "--layout",
        {"train": BY_FOLDER["train"] | {"images/a.jpg": "images"} | each("masks/x{}.png", content="masks")},
    ),
    "a table that corrects the folders": (
        CLASS_FOLDERS | {"a.csv": lines("t{},oak", header="id,label")}, "--exclude", BY_FOLDER,
    ),
    "two tables": (
        FLAT | {"a.csv": lines("t{},{}", KINDS, "id,label"), "b.csv": lines("t{},ash", header="id,label")},
        "--exclude", BY_KIND,
    ),
    "two folds": (
        CLASS_FOLDERS | {"a_train1.txt": lines("t{}"), "b_train2.txt": "t0\nt1", "b_test2.txt": "t2\nt3"},
        "--exclude", BY_FOLDER,
    ),
    "a stray folder": (
        {f"train/{name}": PHOTO for name in CLASS_FOLDERS} | {"extra/a.jpg": PHOTO}, "--exclude",
        {"train": {f"train/{name}": kind for name, kind in BY_FOLDER["train"].items()}},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", STOPS)
def test_unexplained_evidence_stops_the_run_and_the_advised_flag_works(name):
    files, flag, expected = STOPS[name]
    write(files)
    with pytest.raises(InputError) as caught:
        read(target="labels")
    assert read(target="labels", **advised(caught.value, flag)) == expected


def test_a_spreadsheet_is_evidence_too_but_does_not_stop_unlabelled_training():
    write(CLASS_FOLDERS | {"trees.xlsx": "cells"})
    with pytest.raises(InputError, match=r"trees\.xlsx may hold"):
        read()
    assert set(read(target="images")["train"].values()) == {None}


def test_folders_that_may_be_pairs_are_classes_only_for_a_classifier():
    write(each("sharp/{}.png") | each("blurred/{}.png"))
    with pytest.raises(InputError, match="several ways"):
        read()
    assert counts() == {"train": {"sharp": 4, "blurred": 4}}


def test_a_folder_for_other_tasks_is_refused_with_their_names():
    box = "<annotation><object><name>a</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    files = each("JPEGImages/a{}.jpg") | each("SegmentationClass/a{}.png", content=bands(0, 3))
    write(files | each("Annotations/a{}.xml", content=f"{box}</object></annotation>"))
    write({"ImageSets/Main/a_train.txt": lines("a{} -1"), "ImageSets/Main/train.txt": lines("a{}")})
    with pytest.raises(InputError, match=r"(?s)fits detection.*fits segmentation"):
        read(target="labels")


def test_patterns_and_globs():
    write(each("{}_oak_v1.jpg") | each("{}_elm_v1.jpg") | each("old/{}_ash_v0.jpg") | {"cover.png": PHOTO})
    options = {"label_pattern": r"_(\w+)_v", "include": "*.jpg"}
    assert counts(**options) == {"train": {"oak": 4, "elm": 4, "ash": 4}}
    assert counts(**options, exclude=["old/", "0_*"]) == {"train": {"oak": 3, "elm": 3}}
    with pytest.raises(InputError, match="matches no name"):
        read(label_pattern="(pine)")


def test_a_template_gives_splits_labels_and_groups():
    names = [
        f"{split}/{kind}_{plot}_{index}.jpg"
        for split, plot in (("Val", 7), ("training", 8), ("training", 9))
        for index, kind in enumerate(["red_oak", "elm"])
    ]
    write(each("raw/{}", names) | {"raw/cover.jpg": PHOTO})
    splits = load_images("data", image_pattern="raw/{split}/{label}_{group}_*.jpg")
    assert (splits.num_rows, splits["train"].features["label"].names) == (
        {"train": 4, "validation": 2},
        ["elm", "red_oak"],
    )
    assert splits["train"]["group_key"][:] == ["8", "9", "8", "9"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_pattern": "{klass}/*"}, "only the fields"),
        ({"image_pattern": "{label/*"}, "only the fields"),
        ({"image_pattern": "{label}/*.png"}, "matches no path"),
        ({"image_pattern": "oak/*", "mask_pattern": "elm/{id}.jpg"}, "need the field"),
        ({"image_pattern": "oak/{id}.jpg", "mask_pattern": "elm/{id}.jpg"}, "no mask has the"),
    ],
)
def test_a_wrong_template_is_explained(options, message):
    write(CLASS_FOLDERS)
    with pytest.raises(InputError, match=message):
        read(**options)


def test_rows_about_excluded_images_are_no_error_and_missing_ones_are_named(caplog):
    write(FLAT | {"a.csv": lines("t{},{}", [*KINDS, (9, "oak")], "id,tree")})
    with pytest.raises(InputError, match=r"a\.csv, line 6: there is no image 't9'"):
        read()
    assert counts(skip_bad_images=True, exclude="t0.*") == {"train": {"oak": 1, "elm": 2}}
    write({"a.csv": lines("t{},oak", range(40), "id,label")})
    assert counts() == {"train": {"oak": 4}}
    assert "not there were left out: 36" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("csv", 'file_name,label\nt0.jpg,oak\nt1.jpg,"elm\nt2.jpg,oak\nt3.jpg,elm', "line 3: a quote is not closed"),
        ("csv", 'file_name,label\nt0.jpg,"oak\nt1.jpg,"elm\nt2.jpg,oak', "line 2: a quote is not closed"),
        *(
            ("csv", f"file_name,label\nt0.jpg,oak\nt1.jpg,{cell}", "line 3: the label")
            for cell in ("NaN", "null", '""')
        ),
        *(
            ("jsonl", f'{{"file": "t0.jpg", "label": "a"}}\n{{"file": "t1.jpg", "label": {cell}}}', "line 2: the label")
            for cell in ("NaN", "null", '""')
        ),
        ("csv", "file_name,label,Label\nt0.jpg,oak,elm", "line 1: there are two columns named 'label' and 'Label'"),
        ("jsonl", '{"file": "t0.jpg", "label": "a", "LABEL": "b"}', "line 1: there are two columns"),
        ("jsonl", '{"file": "t0.jpg", "label": "a", "label": "b"}', "line 1: the key 'label' occurs twice"),
    ],
)
@pytest.mark.parametrize("stem", ["metadata", "survey"])
def test_a_fault_in_a_table_names_its_file_and_line(stem, name, content, message):
    write(each("t{}.jpg") | {f"{stem}.{name}": content})
    with pytest.raises(InputError, match=re.escape(f"{stem}.{name}, {message}")):
        read(target="labels")


def test_two_spellings_of_a_class_get_a_warning(caplog):
    write(FLAT | {"a.csv": lines("t{},{}", enumerate(["oak", "Oak", "elm", "elm"]), "id,label")})
    assert counts() == {"train": {"oak": 1, "Oak": 1, "elm": 2}}
    assert "'Oak' and 'oak' count as two classes" in caplog.text


def test_blanks_in_a_list_of_labels_are_no_classes():
    write(each("t{}.jpg", [0]) | {"metadata.jsonl": '{"file": "t0.jpg", "labels": ["a", null, "", NaN, "b\\u00a0c"]}'})
    assert read() == {"train": {"t0.jpg": ["a", "b c"]}}


def test_lists_of_queries_and_a_gallery():
    names = [f"{person}/{person}_{shot}_0{shot}_day.jpg" for person in (0, 1) for shot in (1, 2)]
    write(each("train/{}", names) | each("test/{}", names))
    rows = [f"{name} {name[0]}" for name in names]
    parts = {"train": rows, "query": rows[::2], "gallery": rows[1::2]}
    write({f"list_{role}.txt": lines("{}", part) for role, part in parts.items()})
    train, test = load_images("data", validation_fraction=0).values()
    assert (test["is_query"][:], test["camera"][:]) == ([True, False] * 2, [1, 2] * 2)
    assert not set(train["label"]) & set(test["label"])


def test_our_own_predictions_are_labels_only_if_the_user_says_so(cli, classifier):
    write(CLASS_FOLDERS)
    for name in ("said.csv", "said.jsonl", "said.parquet"):
        records = cli("predict", classifier, "data", "--output", f"data/{name}").records
    cli("embed", classifier, "data", "--output", "data/vectors.jsonl")
    assert read(target="labels") == BY_FOLDER
    said = {record["path"].removeprefix("data/"): record["label"] for record in records}
    assert read(label_column="label") == {"train": said}


def test_a_long_list_of_classes_matches_in_its_usual_spellings():
    model = [f"bird {index}, Avis {index}" for index in range(998)] + ["crane", "crane"]
    short = [name.split(",")[0].replace(" ", "_") for name in model]
    for names in (model, [*model[:-1], "crane2"], short):
        assert match_classes(names, model, [5, 998, 999]) == {5: 5, 998: 998, 999: 999}
    assert match_classes(["Bird_7"], model, [0]) == {0: 7}
    assert match_classes(short[::-1], model, [2]) == {2: 997}
    with pytest.raises(InputError, match="several classes named 'crane'"):
        match_classes(["crane"], model, [0])
