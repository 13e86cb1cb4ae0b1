import csv
import json

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from tiny import noise_image, save_image, write_class_folders

from hf_vit_igpt import load_images
from hf_vit_igpt.data.labels import match_classes


def sizes(splits):
    return {name: len(split) for name, split in splits.items()}


def labels_of(split):
    return [split.features["label"].names[index] for index in split["label"]]


def files_of(split):
    return [row["path"] for row in split.cast_column("image", Image(decode=False))["image"]]


def table(count=8):
    features = Features({"img": Image(), "fine_label": ClassLabel(names=["no", "yes"])})
    return Dataset.from_dict({"img": [noise_image()] * count, "fine_label": [0, 1] * (count // 2)}, features)


def test_class_folders_get_a_seeded_balanced_validation_split(tmp_path):
    write_class_folders(tmp_path, 20)
    splits = load_images(tmp_path)
    assert sizes(splits) == {"train": 36, "validation": 4}
    assert sorted(labels_of(splits["validation"])) == ["bright", "bright", "dark", "dark"]
    assert all(
        f"/{label}/" in file for label, file in zip(labels_of(splits["train"]), files_of(splits["train"]), strict=True)
    )
    assert not set(files_of(splits["train"])) & set(files_of(splits["validation"]))
    assert files_of(load_images(tmp_path)["validation"]) == files_of(splits["validation"])
    assert files_of(load_images(tmp_path, split_seed=1)["validation"]) != files_of(splits["validation"])


def test_split_folders_share_one_numbering(tmp_path):
    for name in ("train/ant", "train/bee", "train/cat", "val/cat", "Test/bee"):
        save_image(tmp_path / name / "1.PNG")
    splits = load_images(tmp_path)
    assert {name: split["label"][:] for name, split in splits.items()} == {
        "train": [0, 1, 2],
        "validation": [2],
        "test": [1],
    }


def test_split_names_are_not_labels_but_a_class_may_be_called_train(tmp_path):
    for name in ("flat/train", "flat/test", "vehicles/train", "vehicles/bus"):
        save_image(tmp_path / name / "1.png")
    assert [split.column_names for split in load_images(tmp_path / "flat").values()] == [["image"], ["image"]]
    assert labels_of(load_images(tmp_path / "vehicles")["train"]) == ["bus", "train"]


@pytest.mark.parametrize(
    "layout", ["{split}/{split}/{name}", "seg_{split}/{name}", "{name}/{split}", "all/{split}ing set/{name}"]
)
def test_other_common_layouts_keep_the_test_images_apart(tmp_path, layout):
    for split, names in (("train", ["cat", "dog"]), ("test", ["dog"])):
        for name in names:
            save_image(tmp_path / layout.format(split=split, name=name) / "1.png")
    assert {name: labels_of(split) for name, split in load_images(tmp_path).items()} == {
        "train": ["cat", "dog"],
        "test": ["dog"],
    }


def test_splits_below_images_and_masks(tmp_path):
    for name in ("train/1", "train/2", "val/1"):
        for kind in ("images", "masks"):
            save_image(tmp_path / kind / f"{name}.png")
    assert sizes(load_images(tmp_path)) == {"train": 2, "validation": 1}


def test_a_split_column_is_obeyed(tmp_path):
    for index in range(3):
        save_image(tmp_path / f"{index}.png")
    (tmp_path / "metadata.csv").write_text("file_name,label,Split\n0.png,a,train\n1.png,b,Test\n2.png,a,val")
    assert {name: labels_of(split) for name, split in load_images(tmp_path).items()} == {
        "train": ["a"],
        "validation": ["a"],
        "test": ["b"],
    }
    (tmp_path / "metadata.csv").write_text("file_name,label,split\n0.png,a,train\n1.png,b,spare")
    with pytest.raises(ValueError, match="holds 'spare'"):
        load_images(tmp_path)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["['a b' 'c']", "c"], [["a b", "c"], ["c"]]),
        (['["it\'s", "c"]', "[]"], [["it's", "c"], []]),
        (["[true, false]", "[False  True]"], [["0"], ["1"]]),
        (["[1. 0. 1.]", "[0, 1, 0]"], [["0", "2"], ["1"]]),
        (["[unknown]", "[1] x"], ["[unknown]", "[1] x"]),
    ],
)
def test_lists_in_cells(tmp_path, cells, expected):
    with (tmp_path / "metadata.csv").open("w", newline="") as file:
        rows = [(save_image(tmp_path / f"{index}.png").name, cell) for index, cell in enumerate(cells)]
        csv.writer(file).writerows([("file_name", "labels"), *rows])
    split = load_images(tmp_path, validation_fraction=0)["train"]
    feature = getattr(split.features["label"], "feature", split.features["label"])
    assert [feature.int2str(row) for row in split["label"]] == expected


@pytest.mark.parametrize("name", ["train.parquet", "train.tar"])
def test_a_damaged_shard_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"PAR1 and no more")
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load_images(tmp_path / name)


def test_a_transform_is_not_dropped_in_silence():
    with pytest.raises(ValueError, match="transform would be skipped"):
        load_images(table().with_transform(dict))


def test_litter_is_passed_over_and_new_files_are_seen(tmp_path):
    write_class_folders(tmp_path, 2)
    for name in ("dark/._0.png", "__MACOSX/dark/0.png", ".ipynb_checkpoints/0.png"):
        save_image(tmp_path / name)
    assert sizes(load_images(tmp_path, validation_fraction=0)) == {"train": 4}
    save_image(tmp_path / "dark" / "nested" / "café 1.jpg")
    assert sizes(load_images(tmp_path, validation_fraction=0)) == {"train": 5}


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_metadata_labels_stay_as_typed(tmp_path, kind):
    rows = [{"file_name": f"{index}.png", "label": label} for index, label in enumerate(["007", "NA", "None", "7"])]
    for row in rows:
        save_image(tmp_path / row["file_name"])
    lines = map(json.dumps, rows) if kind == "jsonl" else map(",".join, [rows[0], *(row.values() for row in rows)])
    (tmp_path / f"metadata.{kind}").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert labels_of(load_images(tmp_path, validation_fraction=0)["train"]) == ["007", "NA", "None", "7"]


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\r\nFile Name;Label;\r\n\r\n.\\0.png; a b ;\r\n;;",
        'label\tfilename\n"a b"\t./0.png',
        ",file_name,label\n0,0.png,a b",
    ],
)
def test_tables_as_spreadsheets_and_pandas_save_them(tmp_path, content):
    save_image(tmp_path / "0.png")
    (tmp_path / "metadata.csv").write_bytes(content.encode())
    assert labels_of(load_images(tmp_path)["train"]) == ["a b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file_name,label\n9.png,a", "line 2: there is no image '9.png'"),
        ("file_name,label\n0.png,a\n0.png,b", "listed twice"),
        ("name,label\nzero,a", "needs a file_name column"),
        ("file_name,label\n0.png,a,b", "3 cells"),
        ("file_name,label\n,a", "file name is empty"),
        ("file_name,label,label\n0.png,a,b", "two columns named 'label'"),
        ("file_name,label\n", "has no rows"),
    ],
)
def test_bad_metadata_is_explained(tmp_path, content, message):
    save_image(tmp_path / "0.png")
    (tmp_path / "metadata.csv").write_text(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_images(tmp_path)


@pytest.mark.parametrize(
    ("cells", "names"),
    [([["a", "c"], [], ["b"]], ["a", "b", "c"]), ([[1, 0, 1], [0, 0, 0], [0, 1, 0]], ["0", "1", "2"])],
)
def test_lists_of_labels(cells, names):
    given = Dataset.from_dict({"image": [noise_image()] * 3, "labels": cells})
    split = load_images(given, validation_fraction=0)["train"]
    assert (split["label"][:], split.features["label"].feature.names) == ([[0, 2], [], [1]], names)


def test_parquet_with_other_column_names(tmp_path):
    table(20).to_parquet(tmp_path / "train-00000.parquet")
    table(4).to_parquet(tmp_path / "test-00000.parquet")
    splits = load_images(tmp_path)
    assert sizes(splits) == {"train": 18, "validation": 2, "test": 4}
    assert splits["test"].column_names == ["image", "label"]
    assert np.array_equal(splits["test"][0]["image"], noise_image())
    assert sizes(load_images(tmp_path / "test-00000.parquet")) == {"test": 4}


def test_a_hub_id_goes_to_load_dataset_and_withheld_labels_are_dropped(monkeypatch):
    withheld = table().map(lambda _: {"fine_label": -1})
    published = {("owner/name", "small"): DatasetDict(train=table(), valid=table(), test=withheld)}
    monkeypatch.setattr("datasets.load_dataset", lambda *key, **_: published[key])
    splits = load_images("owner/name", data_config="small", target="labels")
    assert splits.column_names == {"train": ["image", "label"], "validation": ["image", "label"], "test": ["image"]}


def test_ambiguous_columns_must_be_named():
    feature = ClassLabel(names=["a", "b"])
    given = table().rename_column("fine_label", "kind").add_column("size", [1] * 8, feature=feature)
    with pytest.raises(ValueError, match="any of kind, size"):
        load_images(given)
    assert set(labels_of(load_images(given, label_column="size")["train"])) == {"b"}


def test_the_digits_test_split_is_fixed():
    first, second = load_images("digits"), load_images("digits", split_seed=5)
    assert sizes(first) == {"train": 1295, "validation": 142, "test": 360}
    assert first["test"]["label"][:] == second["test"]["label"][:]


def test_an_image_without_a_mask_is_named(tmp_path):
    for name in ("images/a.jpg", "masks/a.png", "images/b.jpg"):
        save_image(tmp_path / name)
    with pytest.raises(ValueError, match=r"b\.jpg has no mask"):
        load_images(tmp_path)


def test_an_unreadable_format_is_named(tmp_path):
    (write_class_folders(tmp_path, 1) / "dark" / "photo.NEF").write_bytes(b"raw")
    with pytest.raises(ValueError, match=r"(?s)NEF.*--exclude '\*.NEF'"):
        load_images(tmp_path)


def test_classes_are_matched_by_name_or_as_ids():
    assert match_classes(["cat", "ant"], ["ant", "bee", "cat"], [0, 1]) == {0: 2, 1: 0}
    assert match_classes(["0", "2"], ["ant", "bee", "cat"], [0, 1]) == {0: 0, 1: 2}
    with pytest.raises(ValueError, match="lacks: 'dog'"):
        match_classes(["cat", "dog"], ["ant", "cat"], [0, 1])
