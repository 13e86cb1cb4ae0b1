"""The baseline that an iGPT should beat: count each colour given the pixels to its left and above it.

python benchmarks/neighbour_counts.py runs/cifar10-igpt --data uoft-cs/cifar10

It uses the model's own palette and size. Rare pairs of neighbours fall back on what each neighbour says alone, with a
strength chosen on the validation split.
"""

import argparse
import json

import numpy as np

from hf_vit_igpt import IGPTImageProcessor, load_images

STRENGTHS = (1, 3, 10, 30, 100, 300)


def read_neighbours(processor, dataset):
    """Left, upper and own colour of every pixel. Beyond the edge lies a colour of its own."""
    ids = np.concatenate([processor(batch["image"], return_tensors="np")["input_ids"] for batch in dataset.iter(256)])
    grid = ids.reshape(-1, *processor.output_size)
    padded = np.pad(grid, ((0, 0), (1, 0), (1, 0)), constant_values=processor.num_colors)
    return padded[:, 1:, :-1].ravel(), padded[:, :-1, 1:].ravel(), grid.ravel()


def normalise(counts):
    return counts / counts.sum(-1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--validation_fraction", type=float, default=0.05)
    options = parser.parse_args()

    processor = IGPTImageProcessor.from_pretrained(options.model)
    splits = load_images(options.data, validation_fraction=options.validation_fraction)
    pixels = {name: read_neighbours(processor, split) for name, split in splits.items()}
    num_colors = processor.num_colors
    counts = np.zeros((num_colors + 1, num_colors + 1, num_colors), dtype=np.float32)  # (left, upper, own)
    np.add.at(counts, pixels["train"], 1)
    given_left = normalise(counts.sum(1, keepdims=True) + 0.1)
    given_upper = normalise(counts.sum(0, keepdims=True) + 0.1)
    fallback = (given_left + given_upper) / 2

    def nats(strength, split):
        probabilities = normalise(counts + strength * fallback)[pixels[split]]
        return float(-np.log(probabilities).mean(dtype=np.float64))

    strength = min(STRENGTHS, key=lambda strength: nats(strength, "validation"))
    print(json.dumps({"strength": strength, "test_nats_per_pixel": nats(strength, "test")}))


if __name__ == "__main__":
    main()
