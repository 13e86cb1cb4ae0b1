"""The regression task, from a table of numbers to a model that gives them in their own units."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from tiny import noise_image, save_image
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor, pipeline

from hf_vit_igpt import InputError, PatchViTForImageClassification, Predictor, evaluate, export, inspect_data, train
from hf_vit_igpt.tasks.regression.intervals import fit_intervals

SMALL = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
NUM_TRAIN = 40
NUM_TEST = 10


@pytest.fixture(scope="module")
def lamps(tmp_path_factory):
    """An image's brightness gives a price in millions, and a width in millionths."""
    root = tmp_path_factory.mktemp("lamps")
    rows = ["file,price,width_m,split"]
    for index, low in enumerate(np.random.default_rng(0).integers(0, 220, NUM_TRAIN + NUM_TEST)):
        save_image(root / f"images/{index}.png", noise_image(seed=index, low=low, high=low + 30))
        split = "train" if index < NUM_TRAIN else "test"
        rows.append(f"images/{index}.png,{5e6 + 1e4 * low},{-1e-8 * low:.8f},{split}")
    (root / "lamps.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def price_run(tmp_path_factory, lamps, backbone):
    return train(
        "regression", lamps, tmp_path_factory.mktemp("price"), model=backbone, label_column="price", max_steps=3
    )


def read_rows(file):
    with Path(file).open(newline="") as table:
        return list(csv.DictReader(table))


def test_scores_equal_those_of_the_predictions(price_run, lamps):
    rows = read_rows(lamps / "lamps.csv")[NUM_TRAIN:]
    truth = np.array([float(row["price"]) for row in rows])
    results = Predictor(price_run.output_dir)([lamps / row["file"] for row in rows])
    values = [result.value for result in results]
    low, high = np.array([result.interval for result in results]).T
    expected = {
        "mae": mean_absolute_error(truth, values),
        "rmse": root_mean_squared_error(truth, values),
        "r2": r2_score(truth, values),
        "interval_coverage": np.mean((low <= truth) & (truth <= high)),
    }
    for scores in (price_run.scores["test"], evaluate(price_run.output_dir, lamps)):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert expected["r2"] > 0.7
    assert ((low < values) & (values < high)).all()


def test_the_report_lists_every_test_image_by_its_error(price_run, lamps):
    rows = read_rows(price_run.output_dir / "report/errors.csv")
    prices = {row["file"]: float(row["price"]) for row in read_rows(lamps / "lamps.csv")[NUM_TRAIN:]}
    assert {row["file"]: float(row["true"]) for row in rows} == prices
    assert {row["split"] for row in rows} == {"test"}
    errors = [abs(float(row["error"])) for row in rows]
    assert errors == sorted(errors, reverse=True)


def test_pipelines_and_exports_give_the_number_itself(price_run, lamps):
    photo = str(lamps / "images/45.png")
    expected = Predictor(price_run)(photo)
    export(price_run.output_dir, "stock", to="transformers")
    for folder in (price_run.output_dir, "stock"):
        (found,) = pipeline("image-classification", str(folder))(photo)
        assert found == {"label": "price", "score": pytest.approx(expected.value, rel=2e-3)}
    export(price_run.output_dir, "exported", to="onnx")
    found = runpy.run_path("exported/predict.py")["predict"](photo)
    assert [found["value"], *found["interval"]] == pytest.approx([expected.value, *expected.interval], rel=2e-3)


def test_targets_of_very_different_scales_are_learned_together(lamps):
    run = train("regression", lamps, **SMALL, label_column="width_m,price", max_steps=40, learning_rate=5e-3)
    scores = evaluate(run.model, lamps, processor=run.processor)  # the model's own targets decide among the columns
    assert min(scores["r2/price"], scores["r2/width_m"]) > 0.8
    assert "Test r2 0." in "\n".join(run.summary())
    result = Predictor(run)(lamps / "images/45.png")
    assert list(result.value) == list(result.interval) == ["width_m", "price"]


def test_a_stock_regression_model_gives_its_output_as_the_value():
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    stock = ViTForImageClassification(ViTConfig(**shape, image_size=8, patch_size=4, num_labels=1)).eval()
    torch.nn.init.constant_(stock.classifier.bias, 42)
    processor = ViTImageProcessor(size={"height": 8, "width": 8})
    stock.save_pretrained("stock")
    processor.save_pretrained("stock")
    expected = stock(**processor(noise_image(), return_tensors="pt")).logits.item()
    found = Predictor("stock")(noise_image()).to_dict()
    assert found == {"value": pytest.approx(expected), "interval": None, "unfamiliar": None}


def test_a_new_head_has_neither_the_scale_nor_the_intervals_of_the_old_one(price_run):
    model = PatchViTForImageClassification.from_pretrained(price_run.output_dir, num_labels=3)
    assert (model.config.target_mean, model.intervals) == (None, None)


@pytest.mark.parametrize("num_images", [8, 400])
def test_intervals_hold_nine_in_ten_new_values(num_images):
    random = np.random.default_rng(0)

    def draw(count):
        values = random.uniform(10, 100, (count, 1))
        return values, values * random.normal(1, 0.1, values.shape)

    values, truth = draw(4000)
    is_covered = []
    for _ in range(40):
        intervals = fit_intervals(*draw(num_images), groups=np.arange(num_images))
        low, high = intervals(torch.from_numpy(values)).numpy()[:, 0].T
        is_covered.append((low <= truth[:, 0]) & (truth[:, 0] <= high))
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.04)
    if num_images > 100:  # the errors grow with the value, and so must the intervals
        assert np.array(is_covered)[:, values[:, 0] > 80].mean() == pytest.approx(0.9, abs=0.04)


def test_a_constant_target_is_refused():
    for index in range(3):
        save_image(Path(f"data/{index}.png"), noise_image(seed=index))
    Path("data/a.csv").write_text("file,grams\n0.png,0.1\n1.png,0.1\n2.png,0.1")
    with pytest.raises(InputError, match="the same grams"):
        train("regression", "data", **SMALL, label_column="grams")


def test_inspect_finds_the_task_for_a_column_of_measurements(lamps):
    found = inspect_data(lamps, label_column="width_m")
    assert found.task == "regression"
    assert found.command.startswith("hf-vit-igpt train regression ")
