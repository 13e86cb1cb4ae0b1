"""Sampling whole images: us beside transformers' `generate`, on the same weights.

python benchmarks/igpt_sampling.py MODEL

MODEL is a trained next-pixel model: an untrained one ignores its context, which flatters predictive sampling.
The fraction of the limit counts one reading of the weights and the cache per pixel.
The CPU's caches and right guesses can take it past 100%.
"""

import tempfile
from functools import partial
from itertools import count

import torch
from limits import measure_limits
from transformers import ImageGPTForCausalImageModeling
from turns import apart, arguments, print_hardware, print_table, race

from hf_vit_igpt import IGPTConfig, IGPTForCausalImageModeling, export, optimize


def stock(folder):
    model = ImageGPTForCausalImageModeling.from_pretrained(folder)
    options = {"max_new_tokens": model.config.n_positions, "do_sample": True, "top_k": 0}
    return lambda size: model.generate(torch.full((size, 1), model.config.vocab_size - 1), **options)


def ours(source, mode=None, window=None):
    model, seeds = IGPTForCausalImageModeling.from_pretrained(source), count()
    model = optimize(model, mode) if mode else model
    if window:
        model.sampler.decoder.window = lambda batch: window
    return lambda size: model.sample(size, generator=torch.Generator().manual_seed(next(seeds)))


def main():
    parser = arguments(__doc__, turns=3)
    parser.add_argument("model")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=(1, 8))
    parser.add_argument("--windows", type=int, nargs="*", default=(1,), help="also try these; 1 makes no guesses")
    options = parser.parse_args()
    print_hardware()
    bandwidth, config = measure_limits()["memory"], IGPTConfig.from_pretrained(options.model)
    width, depth, num_pixels = config.hidden_size, config.num_hidden_layers, config.num_pixels

    with tempfile.TemporaryDirectory() as folder:
        apart(partial(export, to="transformers"), options.model, folder)
        contenders = {"transformers": partial(stock, folder), "ours, plain": partial(ours, options.model)}
        for mode in ("exact", "fast"):
            contenders[f"ours, {mode}"] = partial(ours, options.model, mode)
            for window in options.windows:
                contenders[f"ours, {mode}, window {window}"] = partial(ours, options.model, mode, window)
        for size, results in race(contenders, options.batch_sizes, options.turns):
            values = num_pixels * depth * width * (4 * width + 2 * config.intermediate_size + size * num_pixels)

            def share(name, result, values=values):
                return f"{values * (1 if 'fast' in name else 4) / result.median / bandwidth:.0%}"

            print_table(f"{size} images of {num_pixels} pixels", results, "transformers", fraction_of_limit=share)


if __name__ == "__main__":
    main()
