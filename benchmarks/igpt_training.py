"""One AdamW step on 1,024 tokens in float32: us beside transformers' ImageGPT, neither with dropout.

python benchmarks/igpt_training.py
"""

from functools import partial

import torch
from limits import block_operations, measure_limits
from timing import make_parser, print_hardware, print_table, time_contenders
from transformers import ImageGPTConfig, ImageGPTForCausalImageModeling

from hf_vit_igpt import IGPTConfig, IGPTForCausalImageModeling

# Width, layers, heads and batch size. The second has iGPT-S's blocks.
SHAPES = ((128, 4, 4, 8), (512, 6, 8, 4))


def build_stock(config):
    shape = {"n_embd": config.hidden_size, "n_layer": config.num_hidden_layers, "n_head": config.num_attention_heads}
    return ImageGPTForCausalImageModeling(
        ImageGPTConfig(**shape, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    )


def set_up(build, config):
    model = build(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(batch_size):
        ids = torch.randint(config.num_colors, (batch_size, config.num_pixels))
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    options = make_parser(__doc__).parse_args()
    print_hardware()
    limit = measure_limits()["float32"]
    for width, depth, heads, batch_size in SHAPES:
        config = IGPTConfig(hidden_size=width, num_hidden_layers=depth, num_attention_heads=heads)
        # The backward pass has twice the operations of the forward pass.
        min_seconds = 3 * batch_size * block_operations(config, config.num_pixels, causal=True) / limit
        builders = {"transformers": build_stock, "ours": IGPTForCausalImageModeling}
        contenders = {name: partial(set_up, build, config) for name, build in builders.items()}
        for _, results in time_contenders(contenders, [batch_size], options.rounds):
            print_table(
                f"{depth} layers of {width}, {heads} heads, batch {batch_size}",
                results,
                "transformers",
                fraction_of_limit=lambda _, result, seconds=min_seconds: f"{seconds / result.median:.0%}",
            )


if __name__ == "__main__":
    main()
