"""Quality and time of `train anomaly`, beside anomalib's PatchCore.

python benchmarks/anomalies.py DATA...

Each DATA has MVTec's layout. anomalib is no dependency of this project: install it in an environment of its own, or
leave `patchcore` out of --runs. Times are CPU seconds of this process, so run it with OMP_NUM_THREADS=1.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import torch
from datasets import DatasetDict
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as transforms

from hf_vit_igpt import Predictor, evaluate, load_images, train
from hf_vit_igpt.data.anomalies import read_defect_mask
from hf_vit_igpt.tasks.base.features import fast_autocast

RUNS = ("default", "few", "patchcore")
METRICS = ("auroc", "pixel_auroc", "recall", "false_alarm_rate")
NUM_FEW_IMAGES = 8
NUM_TIMED_IMAGES = 8
PIXEL_STRIDE = 3  # the peer's pixel AUROC sorts a ninth of the pixels


def cpu_seconds(function, *inputs, **options):
    started = time.process_time()
    output = function(*inputs, **options)
    return time.process_time() - started, output


@torch.no_grad()
def time_passes(run, images):
    """Seconds for each image: of the model's own backbone as training and as prediction run it, and of a prediction."""
    predictor = Predictor(run)
    predictor(images[0])
    rounds = []
    for image in images:
        pixel_values = run.processor(image, return_tensors="pt")["pixel_values"]
        with fast_autocast(run.model):
            in_training, _ = cpu_seconds(run.model.vit, pixel_values)
        in_float32, _ = cpu_seconds(run.model.vit, pixel_values)
        prediction, _ = cpu_seconds(lambda image=image: predictor(image).heatmap)
        rounds.append((in_training, in_float32, prediction))
    return np.median(rounds, axis=0)


def run_ours(splits, num_images):
    good = splits["train"].select(range(num_images))
    with tempfile.TemporaryDirectory() as empty:
        huggingface_hub.constants.HF_ASSETS_CACHE = empty  # so that no token is cached yet
        seconds, run = cpu_seconds(train, "anomaly", good)
        scores = evaluate(run, DatasetDict(test=splits["test"]))
    in_training, in_float32, prediction = time_passes(run, splits["test"][:NUM_TIMED_IMAGES]["image"])
    return {
        **{name: scores.get(name) for name in METRICS},
        "train_seconds": seconds,
        "train_over_backbone": seconds / (num_images * in_training),
        "predict_seconds": prediction,
        "predict_over_backbone": prediction / in_float32,
    }


@torch.no_grad()
def run_patchcore(splits, backbone, coreset_ratio):
    """anomalib's network and preprocessing. It sets its threshold from defects, so only the AUROCs compare."""
    from anomalib.models import Patchcore

    torch.manual_seed(0)
    module = Patchcore(backbone=backbone, coreset_sampling_ratio=coreset_ratio, visualizer=False)
    network = module.model

    def run_network(image):
        pixels = transforms.to_dtype(transforms.to_image(image.convert("RGB")), torch.float32, scale=True)
        return network(module.pre_processor.transform(pixels)[None])

    def fit():
        network.training = True  # it then collects embeddings; the batch norms stay in evaluation mode
        for image in splits["train"]["image"]:
            run_network(image)
        module.fit()
        network.eval()

    train_seconds, _ = cpu_seconds(fit)
    test = splits["test"]
    test_seconds, outputs = cpu_seconds(lambda: [run_network(image) for image in test["image"]])
    is_defect = []
    heat = []
    for row, output in zip(test, outputs, strict=True):
        mask = np.zeros(row["image"].size[::-1], bool)
        if row["is_anomalous"]:
            mask = read_defect_mask(row["defect_mask"])
        heatmap = F.interpolate(output.anomaly_map, mask.shape, mode="bilinear")[0, 0].numpy()
        is_defect.append(mask[::PIXEL_STRIDE, ::PIXEL_STRIDE].ravel())
        heat.append(heatmap[::PIXEL_STRIDE, ::PIXEL_STRIDE].ravel())
    return {
        "auroc": roc_auc_score(test["is_anomalous"][:], [float(output.pred_score) for output in outputs]),
        "pixel_auroc": roc_auc_score(np.concatenate(is_defect), np.concatenate(heat)),
        "train_seconds": train_seconds,
        "predict_seconds": test_seconds / len(test),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--peer_backbone", default="resnet18.a1_in1k")
    parser.add_argument("--coreset_ratio", type=float, default=0.01, help="the paper's smallest; anomalib's is 0.1")
    args = parser.parse_args()
    for folder in args.data:
        splits = load_images(folder, target="anomalies", validation_fraction=0)
        for name in args.runs:
            if name == "patchcore":
                result = run_patchcore(splits, args.peer_backbone, args.coreset_ratio)
            else:
                result = run_ours(splits, NUM_FEW_IMAGES if name == "few" else len(splits["train"]))
            print(json.dumps({"data": folder.name, "run": name, **result}), flush=True)


if __name__ == "__main__":
    main()
