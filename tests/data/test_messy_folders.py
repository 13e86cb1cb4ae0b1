"""Users' own ways to name splits, pairs and classes."""

import pytest
from trees import advised, all_advised, bands, commands_in, each, lines, read, write

from hf_vit_igpt import InputError, inspect_data

CLASSES = ("cat", "dog")


def names(**options):
    return {split: sorted(rows) for split, rows in read(**options).items()}


@pytest.mark.parametrize(
    ("trained", "held_out", "split"),
    [
        ("train/{}/1.jpg", "holdout/{}/2.jpg", "test"),
        ("train/{}/1.jpg", "eval/{}/2.jpg", "validation"),
        ("train/{}/1.jpg", "test-dev/{}/2.jpg", "test"),
        ("{}/1.jpg", "{}/test/2.jpg", "test"),
        ("{}/train_1.jpg", "{}/val_2.jpg", "validation"),
    ],
)
def test_held_out_images_stay_out_of_training(trained, held_out, split):
    write(each(trained, CLASSES) | each(held_out, CLASSES))
    assert names() == {"train": list(each(trained, CLASSES)), split: list(each(held_out, CLASSES))}


def test_eval_is_not_merged_with_a_validation_split():
    write({f"{split}/{name}/1.jpg": None for split in ("train", "val", "eval") for name in CLASSES})
    with pytest.raises(InputError, match=r"--exclude \./eval"):
        read()


@pytest.mark.parametrize(
    ("headings", "flags"),
    [("is_training_image", ("1", "1", "0")), ("test", ("no", "no", "yes")), ("is_val,is_test", ("0,0", "0,0", "0,1"))],
)
def test_columns_of_flags_give_the_splits(headings, flags):
    rows = list(zip("abc", ("cat", "dog", "cat"), flags, strict=True))
    write(each("{}.jpg", "abc") | {"labels.csv": lines("{}.jpg,{},{}", rows, f"file,label,{headings}")})
    assert names() == {"train": ["a.jpg", "b.jpg"], "test": ["c.jpg"]}


def test_a_column_of_marks_called_train_is_a_class():
    write(each("{}.jpg", "ab") | {"labels.csv": "file,bus,train\na.jpg,1,0\nb.jpg,0,1"})
    assert read() == {"train": {"a.jpg": "bus", "b.jpg": "train"}}


def test_two_sets_of_label_lists_are_never_mixed():
    lists = {
        f"{kind}_{split}.txt": f"{split}0.jpg {kind}A\n{split}1.jpg {kind}B"
        for kind in ("family", "variant")
        for split in ("train", "test")
    }
    write(each("train{}.jpg", range(2)) | each("test{}.jpg", range(2)) | lists)
    with pytest.raises(InputError) as caught:
        read()
    excluded = [command[command.index("--exclude") + 1 :] for command in commands_in(caught.value)]
    assert sorted(excluded) == [[f"./{kind}_test.txt", f"./{kind}_train.txt"] for kind in ("family", "variant")]


def test_an_empty_list_of_labels_is_named():
    write(each("{}.jpg") | {"labels.txt": ""})
    with pytest.raises(InputError, match=r"labels\.txt is empty"):
        read()


@pytest.mark.parametrize(
    ("clean", "degraded"),
    [
        ("target/a{}.png", "input/a{}_jpeg10.png"),
        ("clean/{}.png", "foggy/{}_fog.png"),
        ("{}_mean.png", "{}_shot.png"),
    ],
)
def test_degraded_images_of_any_name_pair_by_the_templates_of_the_refusal(clean, degraded):
    write(each(clean) | each(degraded))
    with pytest.raises(InputError) as caught:
        read(pairs=True)
    options = next(
        each for each in all_advised(caught.value) if each["image_pattern"].endswith(clean.partition("}")[2])
    )
    found = read("degraded", pairs=True, **options)
    assert found == {"train": {clean.format(index): degraded.format(index) for index in range(4)}}


def test_stems_that_differ_only_in_a_separator_keep_their_own_masks():
    stems = ("1-2", "1_2")
    write(each("images/{}.jpg", stems) | each("masks/{}.png", stems, bands(0, 255)))
    assert read("mask") == {"train": {f"images/{stem}.jpg": f"masks/{stem}.png" for stem in stems}}


@pytest.mark.parametrize(
    ("file", "text"),
    [("classes.txt", "none\ntype 2\nstage 1"), ("classes.csv", "id,name\n0,none\n1,type 2\n2,stage 1")],
)
def test_a_number_in_a_class_name_is_no_id(file, text):
    write(each("images/{}.jpg") | each("masks/{}.png", content=bands(0, 1, 2)) | {file: text})
    assert list(inspect_data("data").classes) == ["none", "type 2", "stage 1"]


def test_nnunet_masks_are_no_images_and_a_second_channel_is_refused():
    write({"imagesTr/a_0000.png": None, "labelsTr/a.png": bands(0, 1)})
    assert names(target="images") == {"train": ["imagesTr/a_0000.png"]}
    write({"imagesTr/a_0001.png": None})
    with pytest.raises(InputError, match="further channel") as caught:
        read(target="masks")
    assert read("mask", **advised(caught.value, "--include")) == {"train": {"imagesTr/a_0000.png": "labelsTr/a.png"}}
