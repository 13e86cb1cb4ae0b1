"""Accuracy and time of `train` on small datasets, beside an earlier release and timm.

python benchmarks/small_sets.py DATA... --release CHECKOUT --others FOLDER

Each DATA has train/CLASS/ and test/CLASS/. CHECKOUT holds the package of the earlier release, and FOLDER photos of
other things. Seconds are of the whole command, with its imports and scores.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from timm.optim import create_optimizer_v2
from torchvision.datasets import ImageFolder

from hf_vit_igpt import PatchViTModel, Predictor
from hf_vit_igpt.data.files import expand_images
from hf_vit_igpt.hardware import has_fast_bf16

MODEL = "facebook/dinov2-small"
RUNS = ("release", "default", "limited", "head", "timm")
LIMITED = 0.4  # of the release's time
TIMM_NAMES = {
    r"embeddings\.patchify": "patch_embed.proj",
    r"embeddings\.positions": "pos_embed",
    r"embeddings\.class_token": "cls_token",
    r"attention\.qkv": "attn.qkv",
    r"attention\.out": "attn.proj",
    r"scale(\d)\.weight": r"ls\1.gamma",
}


def command(data, folder, seed, flags=(), checkout=None):
    words = [
        "train",
        "classification",
        "--model",
        MODEL,
        "--data",
        data,
        "--output_dir",
        folder,
        "--seed",
        seed,
        *flags,
    ]
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-P", "-m", "hf_vit_igpt", *map(str, words)], env=environment)
    scores = json.loads(output.splitlines()[-1])
    facts = {"seconds": time.perf_counter() - started, "validation": scores["validation"]["accuracy"]}
    return facts | {name: scores["test"].get(name) for name in ("accuracy", "log_loss", "calibration_error")}


def trust(folder, data, others, most):
    """The test scores without the temperature, and how many images are marked as unfamiliar."""
    predictor, temperature = Predictor(folder), json.loads(Path(folder, "results.json").read_text())["temperature"]
    names = predictor.model.config.class_names
    own = predictor(Path(data, "test"), top_k=len(names))
    scores = torch.tensor([[{c["label"]: c["score"] for c in each.top_k}[name] for name in names] for each in own])
    labels = torch.tensor([names.index(Path(each.path).parent.name) for each in own])
    return {
        "log_loss_uncalibrated": float(torch.nn.functional.cross_entropy(scores.log() * temperature, labels)),
        "own_unfamiliar": float(np.mean([each.unfamiliar for each in own])),
        "others_unfamiliar": float(np.mean([each.unfamiliar for each in predictor(expand_images(others)[:most])])),
    }


def with_timm(data, seed):
    """Three epochs of timm's ViT, transforms and layer decay, on the same weights and on all the training images."""
    started, bf16 = time.perf_counter(), has_fast_bf16(on_cpu=True)
    torch.manual_seed(seed)
    crops = timm.data.create_transform(224, is_training=True, scale=(0.7, 1), color_jitter=0, interpolation="bicubic")
    train = ImageFolder(Path(data, "train"), crops)
    test = ImageFolder(Path(data, "test"), timm.data.create_transform(224, interpolation="bicubic"))
    model = timm.create_model("vit_small_patch14_dinov2", img_size=224, num_classes=len(train.classes))
    weights = PatchViTModel.from_pretrained(MODEL, image_size=224).state_dict()
    for ours, theirs in TIMM_NAMES.items():
        weights = {re.sub(ours, theirs, name): value for name, value in weights.items()}
    model.load_state_dict(weights | {f"head.{name}": value for name, value in model.head.state_dict().items()})
    optimizer = create_optimizer_v2(model, "adamw", 5e-5, weight_decay=0.05, layer_decay=0.8)
    batches = torch.utils.data.DataLoader(train, 16, shuffle=True)
    head = set(model.head.parameters())
    peaks = [2e-3 if set(group["params"]) <= head else 5e-5 * group["lr_scale"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, peaks, 3 * len(batches), pct_start=0.1, cycle_momentum=False
    )
    for images, labels in (batch for _ in range(3) for batch in batches):
        with torch.autocast("cpu", enabled=bf16):
            torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        hits = [model.eval()(images).argmax(1) == labels for images, labels in torch.utils.data.DataLoader(test, 32)]
    return {"seconds": time.perf_counter() - started, "accuracy": float(torch.cat(hits).float().mean())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--release", required=True)
    parser.add_argument("--others", required=True)
    parser.add_argument("--most_others", type=int)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS, help="limited needs release before it")
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 1, 2])
    options, seconds = parser.parse_args(), {}
    for seed, data, run in (
        (seed, data, run) for seed in options.seeds for data in options.data for run in options.runs
    ):
        with tempfile.TemporaryDirectory() as folder:
            flags = {"limited": ["--time_limit", LIMITED * seconds.get("release", 0)], "head": ["--method", "head"]}
            checkout = options.release if run == "release" else None
            row = with_timm(data, seed) if run == "timm" else command(data, folder, seed, flags.get(run, ()), checkout)
            row |= trust(folder, data, options.others, options.most_others) if run == "default" else {}
        seconds[run] = row["seconds"]
        print(json.dumps({"data": Path(data).name, "run": run, "seed": seed, **row}), flush=True)


if __name__ == "__main__":
    main()
