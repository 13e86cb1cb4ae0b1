"""Accuracy and time of `train` on small datasets, beside timm's fine-tuning of the same weights.

python benchmarks/small_sets.py DATA... [--others FOLDER] [--keep FOLDER]

Each DATA has train/CLASS/ and test/CLASS/. Our seconds are those of the whole command, with its imports and scores, and
with empty caches. The run named limited gets half the seconds that the default took. `--others` holds photos of other
things, which should be flagged as out of distribution.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import timm
import torch
from timm.optim import create_optimizer_v2
from timm_names import TIMM_NAMES
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from hf_vit_igpt import PatchViTModel, Predictor
from hf_vit_igpt.convert.state_dicts import rename_tensors
from hf_vit_igpt.data.files import expand_images
from hf_vit_igpt.hardware import has_fast_bf16

MODEL = "facebook/dinov2-small"
RUNS = ("default", "limited", "head", "timm")
TIMM_EPOCHS = 3


def train_ours(data, folder, seed, flags):
    command = [sys.executable, "-m", "hf_vit_igpt", "train", "classification", "--model", MODEL]
    command += ["--data", data, "--output_dir", folder, "--seed", str(seed), *flags]
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        output = subprocess.check_output(command, env=os.environ | {"HF_ASSETS_CACHE": cache})
        seconds = time.perf_counter() - started
    scores = json.loads(output.splitlines()[-1])
    test_scores = {name: scores["test"].get(name) for name in ("accuracy", "log_loss", "calibration_error")}
    return {"seconds": seconds, "validation": scores["validation"]["accuracy"], **test_scores}


def measure_fast_mode(folder, data, other_images):
    """The test accuracy in `fast` mode, and the fractions of images that it flags as out of distribution."""
    predictor = Predictor(folder, optimize="fast")
    results = predictor(Path(data, "test"))
    return {
        "fast_accuracy": mean(result.label == Path(result.path).parent.name for result in results),
        "own_unfamiliar": mean(result.unfamiliar for result in results),
        "others_unfamiliar": mean(result.unfamiliar for result in predictor(other_images)),
    }


def load_timm_model(num_classes):
    model = timm.create_model("vit_small_patch14_dinov2", img_size=224, num_classes=num_classes)
    weights = rename_tensors(PatchViTModel.from_pretrained(MODEL, image_size=224).state_dict(), TIMM_NAMES)
    model.load_state_dict(weights | model.head.state_dict(prefix="head."))
    return model


def train_timm(data, seed):
    """timm's ViT, transforms and layer decay, on all the training images."""
    started = time.perf_counter()
    torch.manual_seed(seed)
    crops = timm.data.create_transform(224, is_training=True, scale=(0.7, 1), color_jitter=0, interpolation="bicubic")
    train_dataset = ImageFolder(Path(data, "train"), crops)
    test_dataset = ImageFolder(Path(data, "test"), timm.data.create_transform(224, interpolation="bicubic"))
    model = load_timm_model(len(train_dataset.classes))
    batches = DataLoader(train_dataset, 16, shuffle=True)

    optimizer = create_optimizer_v2(model, "adamw", 5e-5, weight_decay=0.05, layer_decay=0.8)
    head_parameters = set(model.head.parameters())
    peak_learning_rates = [
        2e-3 if head_parameters.issuperset(group["params"]) else 5e-5 * group["lr_scale"]
        for group in optimizer.param_groups
    ]
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, peak_learning_rates, TIMM_EPOCHS * len(batches), pct_start=0.1, cycle_momentum=False
    )
    for _ in range(TIMM_EPOCHS):
        for images, labels in batches:
            with torch.autocast("cpu", enabled=has_fast_bf16(on_cpu=True)):
                F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    model.eval()
    with torch.no_grad():
        hits = [model(images).argmax(1) == labels for images, labels in DataLoader(test_dataset, 32)]
    return {"seconds": time.perf_counter() - started, "accuracy": float(torch.cat(hits).float().mean())}


def measure_run(run, data, seed, options, default_seconds):
    if run == "timm":
        return train_timm(data, seed)
    flags = ["--method", "head"] if run == "head" else []
    if run == "limited":
        flags = ["--time_limit", str(options.time_limit or default_seconds / 2)]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(options.keep or temporary, f"{Path(data).name}-{run}-{seed}")
        row = train_ours(data, folder, seed, flags)
        if run == "default" and options.others:
            row |= measure_fast_mode(folder, data, expand_images(options.others)[: options.max_others])
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--others")
    parser.add_argument("--keep", help="a folder for the trained models")
    parser.add_argument("--max_others", type=int)
    parser.add_argument("--time_limit", type=float, help="other seconds for the run named limited")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 1, 2])
    options = parser.parse_args()
    default_seconds = None
    for seed, data, run in itertools.product(options.seeds, options.data, options.runs):
        row = measure_run(run, data, seed, options, default_seconds)
        if run == "default":
            default_seconds = row["seconds"]
        print(json.dumps({"data": Path(data).name, "run": run, "seed": seed, **row}), flush=True)


if __name__ == "__main__":
    main()
