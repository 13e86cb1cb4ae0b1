"""Test accuracy of a head with each kind of pooling, on a frozen ViT.

python benchmarks/pooling.py --data uoft-cs/cifar10

The backbone runs once and its output tokens are kept, so a head trains in seconds. Each pooling takes the learning
rate that does best on validation data with the first seed, and is then scored on the test split with every seed.
"""

import argparse
import math
import statistics

import torch
from torch import nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from hf_vit_igpt import PatchViTImageProcessor, PatchViTModel, load_images
from hf_vit_igpt.models.layers import output_layer
from hf_vit_igpt.models.vit_classification import AttentionPooling

POOLINGS = ("cls", "mean", "cls_mean", "attention")  # `map` and `distilled` need a backbone that was built for them
LEARNING_RATES = (3e-4, 1e-3, 3e-3)
SEEDS = (0, 1, 2)
EPOCHS = 10
BATCH_SIZE = 64


@torch.no_grad()
def output_tokens(backbone, processor, dataset):
    batches = tqdm(dataset.iter(64), total=math.ceil(len(dataset) / 64), leave=False)
    tokens = [backbone(**processor(batch["image"])).last_hidden_state for batch in batches]
    return torch.cat(tokens), torch.tensor(dataset["label"][:])


def head_inputs(backbone, pooling, tokens):
    """Attention pooling learns, so it reads all the tokens; the others are computed once."""
    if pooling == "attention":
        return tokens
    backbone.config.pooling = pooling
    return backbone._pool(tokens, tokens, nn.Identity())


def train_head(backbone, inputs, labels, learning_rate, seed):
    torch.manual_seed(seed)
    width = inputs.shape[-1]
    pool = AttentionPooling(width, backbone.config.num_attention_heads) if inputs.ndim == 3 else nn.Identity()
    head = nn.Sequential(pool, output_layer(width, int(labels.max()) + 1)).apply(backbone._init_weights)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(labels)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(head.parameters(), learning_rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(head(inputs[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return head


@torch.no_grad()
def accuracy(head, inputs, labels):
    return float((head(inputs).argmax(1) == labels).float().mean())


def table_row(backbone, pooling, features):
    splits = {name: (head_inputs(backbone, pooling, tokens), labels) for name, (tokens, labels) in features.items()}
    candidates = {
        learning_rate: train_head(backbone, *splits["train"], learning_rate, SEEDS[0])
        for learning_rate in LEARNING_RATES
    }
    best = max(candidates, key=lambda learning_rate: accuracy(candidates[learning_rate], *splits["validation"]))
    heads = [candidates[best]]
    heads += [train_head(backbone, *splits["train"], best, seed) for seed in SEEDS[1:]]
    scores = [accuracy(head, *splits["test"]) for head in heads]
    size = sum(parameter.numel() for parameter in heads[0].parameters())
    return f"| `{pooling}` | {statistics.mean(scores):.4f} | {statistics.stdev(scores):.4f} | {best:g} | {size:,} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--image_size", type=int, default=112)
    parser.add_argument("--max_images", type=int, default=3000, help="of each split")
    options = parser.parse_args()

    backbone = PatchViTModel.from_pretrained(options.model, image_size=options.image_size)
    processor = PatchViTImageProcessor.from_pretrained(options.model, size=options.image_size)
    features = {
        name: output_tokens(backbone, processor, split.shuffle(seed=0).take(min(len(split), options.max_images)))
        for name, split in load_images(options.data).items()
    }
    print({name: len(labels) for name, (_, labels) in features.items()})
    print(
        "| Pooling | Mean test accuracy | Standard deviation | Learning rate | Head parameters |\n|---|---|---|---|---|"
    )
    for pooling in POOLINGS:
        print(table_row(backbone, pooling, features), flush=True)


if __name__ == "__main__":
    main()
