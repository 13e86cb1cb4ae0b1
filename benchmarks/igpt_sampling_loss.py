"""What `optimize` costs a sampler: the loss of held-out images, fed step by step through its decoder.

python benchmarks/igpt_sampling_loss.py MODEL --data DATA

`hf-vit-igpt evaluate --optimize` reads whole images, so it does not meet the sampler's int8 arithmetic.
"""

import argparse
import json

import torch
from torch.nn import functional as F

from hf_vit_igpt import IGPTForCausalImageModeling, IGPTImageProcessor, load_images, optimize


def decoded_logits(model, ids):
    if not model.config.is_original:
        logits, positions = model.sampler.fast.logits(ids, num_steps=None)
        return logits[:, positions.argsort()]
    step = model.sampler.fast.decoder.start(torch.zeros(len(ids), model.config.hidden_size), ids.shape[1])
    previous = F.pad(ids, (1, -1), value=model.config.start_token_id).split(1, dim=1)
    logits = [step(pixels, torch.full((len(ids),), position)) for position, pixels in enumerate(previous)]
    return torch.cat(logits, dim=1)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--num_images", type=int, default=32)
    options = parser.parse_args()
    images = load_images(options.data)["test"].shuffle(seed=0)[: options.num_images]["image"]
    ids = IGPTImageProcessor.from_pretrained(options.model)(images)["input_ids"]
    model = IGPTForCausalImageModeling.from_pretrained(options.model)
    logits = {"plain": model(ids).logits, "fast": decoded_logits(optimize(model, "fast"), ids)}
    print(json.dumps({name: float(F.cross_entropy(values.mT, ids)) for name, values in logits.items()}))


if __name__ == "__main__":
    main()
