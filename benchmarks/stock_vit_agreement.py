"""Our logits and accuracy beside transformers', from the same ViT checkpoint.

python benchmarks/stock_vit_agreement.py FOLDER

FOLDER holds photos and a metadata.csv of file_name and label, the ImageNet class id. Each library uses its own image
processor. Our accuracy is the one that `hf-vit-igpt evaluate` prints; logits are compared on the first 50 photos.
"""

import argparse
import csv
import json
from pathlib import Path

import torch
from PIL import Image
from tqdm.auto import tqdm
from transformers import AutoImageProcessor, AutoModelForImageClassification

from hf_vit_igpt import PatchViTForImageClassification, PatchViTImageProcessor, evaluate

NUM_COMPARED = 50


@torch.no_grad()
def logits_of(model_class, processor_class, name, files):
    model = model_class.from_pretrained(name)
    processor = processor_class.from_pretrained(name)
    batches = (files[start : start + 10] for start in tqdm(range(0, len(files), 10), leave=False))
    images = ([Image.open(file).convert("RGB") for file in batch] for batch in batches)
    return torch.cat([model(**processor(batch, return_tensors="pt")).logits for batch in images])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    options = parser.parse_args()

    rows = list(csv.DictReader((options.folder / "metadata.csv").read_text().splitlines()))
    files = [options.folder / row["file_name"] for row in rows]
    labels = torch.tensor([int(row["label"]) for row in rows])
    accuracy = evaluate(options.model, options.folder, batch_size=10)["accuracy"]
    ours = logits_of(PatchViTForImageClassification, PatchViTImageProcessor, options.model, files[:NUM_COMPARED])
    stock = logits_of(AutoModelForImageClassification, AutoImageProcessor, options.model, files)
    results = {
        "num_images": len(rows),
        "largest_logit_difference": float((ours - stock[:NUM_COMPARED]).abs().max()),
        "accuracy": accuracy,
        "stock_accuracy": int((stock.argmax(1) == labels).sum()) / len(rows),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
