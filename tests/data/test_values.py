"""The numbers that regression predicts, from tables, paths, datasets and streams."""

import pytest
from datasets import ClassLabel, Dataset, Image
from tiny import noise_image
from trees import advised, each, lines, write

from hf_vit_igpt import InputError, load_images
from hf_vit_igpt.data.numbers import read_numbers

PHOTOS = each("images/t{}.jpg", range(3))


def read(source="data", **options):
    splits = load_images(source, target="values", validation_fraction=0, **options)
    return {name: [row.get("values") for row in split] for name, split in splits.items()}


def in_memory(**columns):
    images = [noise_image(8, 8, seed) for seed in range(3)]
    return Dataset.from_dict({"image": images, **columns}).cast_column("image", Image())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.250", "2.500"], [1.25, 2.5]),
        (["1,250", "0,5"], [1.25, 0.5]),
        (["1,250", "1,000,000"], [1250, 1e6]),
        (["1.250", "2.000,5"], [1250, 2000.5]),
        (["1\u202f250,5", "\u22123", "1,5E-3"], [1250.5, -3, 0.0015]),
        (["1'250.5", "+.5"], [1250.5, 0.5]),
        (["12 m²", "3.5m2"], [12, 3.5]),
        (["$1,250.50", "-$3"], [1250.5, -3]),
        (["<5", "inf", "1e999", "2024-01-02", "1.2.3", "3-4", "12:30", None, "7"], [*[None] * 8, 7]),
    ],
)
def test_a_column_decides_how_its_numbers_are_spelled(cells, expected):
    assert read_numbers(cells, str, decimal_mark=None) == expected


@pytest.mark.parametrize(
    ("cells", "cause"),
    [(["1,250", "300"], "decimal_mark"), (["1,5", "2.5"], "decimal comma"), (["300 g", "1.2 kg"], "another unit")],
)
def test_numbers_that_could_be_misread_are_refused(cells, cause):
    with pytest.raises(InputError, match=cause):
        read_numbers(cells, str, decimal_mark=None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", lines("t{0},{0}.5,box{0},{0},24,24", range(3), "file,grams,item,plot_id,width,height")),
        ("a.csv", lines("t{0};{0},5 g", range(3), "file;grams")),
        ("metadata.jsonl", lines('{{"file_name": "images/t{0}.jpg", "grams": {0}.5}}', range(3))),
    ],
)
def test_the_only_measurement_in_a_table_is_the_target(name, content):
    write(PHOTOS | {name: content})
    assert read() == {"train": [{"grams": 0.5}, {"grams": 1.5}, {"grams": 2.5}]}


def test_among_several_measurements_the_user_chooses():
    write(PHOTOS | {"a.csv": lines("t{0},{0}.5,1{0}", range(3), "file,grams,height")})
    with pytest.raises(InputError, match="'grams', 'height'") as caught:
        read()
    assert read(**advised(caught.value, "--label_column"))["train"][2] == {"grams": 2.5, "height": 12}
    assert read(label_column="Height")["train"][2] == {"height": 12}


def test_a_point_in_a_table_of_semicolons_may_separate_thousands():
    write(PHOTOS | {"a.csv": lines("t{0};1{0}.500", range(3), "file;price")})
    with pytest.raises(InputError, match=r"line 2"):
        read()
    assert read(decimal_mark=",")["train"][0] == {"price": 10500}
    assert read(decimal_mark=".")["train"][0] == {"price": 10.5}


@pytest.mark.parametrize("cell", ["", "NaN", "n/a", "heavy", "inf"])
def test_a_row_without_a_number_is_named_and_never_becomes_one(cell):
    write(PHOTOS | {"a.csv": f"file,grams\nt0,1.5\nt1,{cell}\nt2,3"})
    with pytest.raises(InputError, match=r"a\.csv, line 3: the grams is"):
        read()
    assert read(skip_bad_images=True) == {"train": [{"grams": 1.5}, {"grams": 3}]}


def test_a_test_split_may_lack_its_numbers():
    write(PHOTOS | {"a.csv": "file,grams,split\nt0,1.5,train\nt1,2,train\nt2,,test"})
    assert read() == {"train": [{"grams": 1.5}, {"grams": 2}], "test": [None]}
    withheld = {"train": in_memory(age=[3, 4, 5]), "test": in_memory(age=[-1, -1, -1])}
    assert read(withheld)["test"] == [None] * 3


def test_numbers_in_paths():
    write(each("{0}_face.jpg", (25, 31)), "names")
    assert read("names", label_pattern=r"^(\d+)_") == {"train": [{"value": 25}, {"value": 31}]}
    write(each("18/a{}.jpg", [0]) | each("20.5/b{}.jpg", [1]), "folders")
    assert read("folders") == {"train": [{"value": 18}, {"value": 20.5}]}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_columns_of_a_dataset(is_streamed):
    def read_dataset(dataset, **options):
        return read(dataset.to_iterable_dataset() if is_streamed else dataset, **options)["train"]

    assert read_dataset(in_memory(id=[1, 2, 3], label=[0.5, 1, 2], name=list("abc")))[0] == {"label": 0.5}
    assert read_dataset(in_memory(pose=[[1, -2.5], [3, 4], [5, 6]]))[0] == {"pose_0": 1, "pose_1": -2.5}
    ages = in_memory(age=[2, 0, 1]).cast_column("age", ClassLabel(names=["20", "30", "45"]))
    assert read_dataset(ages) == [{"age": 45}, {"age": 20}, {"age": 30}]
    with_gap = in_memory(age=[1, float("nan"), 3])
    with pytest.raises(InputError, match="the age is missing"):
        read_dataset(with_gap)
    assert read_dataset(with_gap, skip_bad_images=True) == [{"age": 1}, {"age": 3}]
