"""Sampling whole images: us beside transformers' `generate`.

python benchmarks/igpt_sampling.py MODEL

MODEL is a trained next-pixel model: an untrained one ignores its context, which flatters predictive sampling.
transformers runs the same weights or, beside a model that it cannot represent, random ones of the same size.
The limit is the slower of one reading of the weights and the cache per step, and the arithmetic.
The CPU's caches and right guesses can take it past 100%.
"""

import tempfile
from functools import partial
from itertools import count

import torch
from limits import measure_limits
from transformers import ImageGPTConfig, ImageGPTForCausalImageModeling
from turns import apart, arguments, print_hardware, print_table, race

from hf_vit_igpt import IGPTConfig, IGPTForCausalImageModeling, export, optimize
from hf_vit_igpt.models.igpt_embeddings import turns


def save_stock(source, folder):
    config = IGPTConfig.from_pretrained(source)
    if config.is_original:
        export(source, folder, to="transformers")
        return
    sizes = {"n_embd": config.hidden_size, "n_layer": config.num_hidden_layers, "n_head": config.num_attention_heads}
    same_size = ImageGPTConfig(vocab_size=config.num_colors + 1, n_positions=config.num_pixels, **sizes)
    ImageGPTForCausalImageModeling(same_size).save_pretrained(folder)


def stock(folder):
    model = ImageGPTForCausalImageModeling.from_pretrained(folder)
    options = {"max_new_tokens": model.config.n_positions, "do_sample": True, "top_k": 0}
    return lambda size: model.generate(torch.full((size, 1), model.config.vocab_size - 1), **options)


def ours(source, mode=None, window=None):
    model, seeds = IGPTForCausalImageModeling.from_pretrained(source), count()
    model = optimize(model, mode) if mode else model
    if window:
        model.sampler.fast.decoder.window = lambda batch: window
    return lambda size: model.sample(size, generator=torch.Generator().manual_seed(next(seeds)))


def main():
    parser = arguments(__doc__, turns=3)
    parser.add_argument("model")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=(1, 8))
    parser.add_argument("--windows", type=int, nargs="*", default=(1,), help="also try these; 1 makes no guesses")
    options = parser.parse_args()
    print_hardware()
    limits, config = measure_limits(), IGPTConfig.from_pretrained(options.model)
    width, depth, num_pixels = config.hidden_size, config.num_hidden_layers, config.num_pixels
    num_turns = len(turns(config, torch.arange(num_pixels)).unique())

    with tempfile.TemporaryDirectory() as folder:
        apart(save_stock, options.model, folder)
        contenders = {"transformers": partial(stock, folder), "ours, plain": partial(ours, options.model)}
        for mode in ("exact", "fast"):
            contenders[f"ours, {mode}"] = partial(ours, options.model, mode)
            for window in options.windows if config.is_original else ():
                contenders[f"ours, {mode}, window {window}"] = partial(ours, options.model, mode, window)
        for size, results in race(contenders, options.batch_sizes, options.turns):
            weights = depth * width * (4 * width + 2 * config.intermediate_size)
            cache = depth * width * num_pixels  # keys and values, half full

            def share(name, result, size=size, weights=weights, cache=cache):
                is_fast, steps = "fast" in name, num_pixels if name == "transformers" else num_turns
                reading = steps * (weights + size * cache) * (1 if is_fast else 4) / limits["memory"]
                products = weights / limits["int8" if is_fast else "float32"] + cache / limits["float32"]
                return f"{max(reading, 2 * size * num_pixels * products) / result.median:.0%}"

            print_table(f"{size} images of {num_pixels} pixels", results, "transformers", fraction_of_limit=share)


if __name__ == "__main__":
    main()
