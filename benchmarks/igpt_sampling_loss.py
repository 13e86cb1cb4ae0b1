"""What `optimize` costs a sampler: the loss of held-out images, fed step by step through its decoder.

python benchmarks/igpt_sampling_loss.py MODEL --data DATA

`hf-vit-igpt evaluate --optimize` reads whole images, so it does not meet the sampler's int8 arithmetic.
"""

import argparse
import json

import torch

from hf_vit_igpt import IGPTForCausalImageModeling, IGPTImageProcessor, load_images, optimize
from hf_vit_igpt.models.igpt_likelihood import pixel_nats
from hf_vit_igpt.speed.guarding import decode_known_images


def decoded_logits(model, ids):
    hidden, positions = decode_known_images(model, ids)
    head_inputs = [model.igpt.neighbour_ids(ids, model.igpt.check_size())] if model.config.full_color else []
    return model.lm_head(model.igpt.norm(hidden[:, positions.argsort()]), *head_inputs)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--num_images", type=int, default=32)
    options = parser.parse_args()
    splits = load_images(options.data)
    images = splits.get("test", splits["validation"]).shuffle(seed=0)[: options.num_images]["image"]
    ids = IGPTImageProcessor.from_pretrained(options.model)(images, do_resize=True)["input_ids"]
    model = IGPTForCausalImageModeling.from_pretrained(options.model)
    logits = {"plain": model(ids).logits, "fast": decoded_logits(optimize(model, "fast"), ids)}
    print(json.dumps({name: float(pixel_nats(model.config, values, ids).mean()) for name, values in logits.items()}))


if __name__ == "__main__":
    main()
