"""What unlabelled images add to 1,000 labels, by masked-patch pre-training or by distillation.

python benchmarks/few_labels.py pretraining FASHION_MNIST
python benchmarks/few_labels.py distillation CIFAR10

A tenth of the labels are for validation, which chooses among the settings. The test split is scored for the chosen one.
"""

import argparse
import json
import timeit
from pathlib import Path

import torch
import yaml

from hf_vit_igpt import evaluate, load_images, train

NUM_LABELS = 1000
RECIPE = Path(__file__).parents[1] / "training_scripts/recipes/fashion-mnist-masked-patch.yaml"
QUIET = {"save_strategy": "no", "eval_strategy": "no", "disable_tqdm": True}


def train_best(name, data, settings, **shared):
    """Train with each of `settings`, and print the test accuracy of the one that does best on validation data."""
    labelled = load_images(data["train"].shuffle(0).select(range(NUM_LABELS)))
    runs = [train("classification", labelled, **QUIET, **shared, **each) for each in settings]
    validation = [run.scores["validation"]["accuracy"] for run in runs]
    chosen = validation.index(max(validation))
    run = runs[chosen]
    row = {
        "run": name,
        "validation": validation,
        "chosen": settings[chosen],
        "parameters": run.scores["num_parameters"],
    }
    print(json.dumps(row | {"test": evaluate(run, data, split="test")["accuracy"]}), flush=True)
    return run


def measure_pretraining(data):
    recipe = yaml.safe_load(RECIPE.read_text()) | {"data": data["train"].select_columns("image")}
    encoder = train("masked-patch", **recipe | QUIET)
    print(json.dumps(encoder.scores), flush=True)
    shared = {"horizontal_flip": 0.5, "pooling": "cls_mean"}
    schedules = [{"num_train_epochs": 40}, {"num_train_epochs": 40, "muon": True}]
    train_best("pre-trained", data, schedules, model=encoder, **shared)
    train_best("from scratch", data, [*schedules, {"num_train_epochs": 100, "muon": True}], model="vit-nano", **shared)


def images_per_second(run):
    images = torch.randn(32, 3, *run.processor.output_size)
    with torch.no_grad():
        return round(len(images) / min(timeit.repeat(lambda: run.model(images), number=1, repeat=3)))


def measure_distillation(data):
    teacher = train_best("teacher", data, [{"image_size": 112}], model="facebook/dinov2-small")
    shared = {"model": "cvt-nano", "max_steps": 3000, "horizontal_flip": 0.5, "learning_rate": 2e-3}
    train_best("alone", data, [{}], **shared)
    student = train_best("distilled", data, [{}], **shared, teacher=teacher, unlabelled_data=data["train"])
    speeds = {"teacher": images_per_second(teacher), "student": images_per_second(student)}
    print(json.dumps({"images_per_second": speeds}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["pretraining", "distillation"])
    parser.add_argument("data")
    options = parser.parse_args()
    data = load_images(options.data, validation_fraction=0)
    if options.method == "pretraining":
        measure_pretraining(data)
    else:
        measure_distillation(data)


if __name__ == "__main__":
    main()
