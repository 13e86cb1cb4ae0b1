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
from timing import make_parser, print_hardware, print_table, run_in_subprocess, time_contenders
from transformers import ImageGPTConfig, ImageGPTForCausalImageModeling

from hf_vit_igpt import IGPTConfig, IGPTForCausalImageModeling, export, optimize
from hf_vit_igpt.models.igpt_embeddings import decoding_steps


def save_stock(source, folder):
    config = IGPTConfig.from_pretrained(source)
    if config.is_original:
        export(source, folder, to="transformers")
        return
    sizes = {"n_embd": config.hidden_size, "n_layer": config.num_hidden_layers, "n_head": config.num_attention_heads}
    same_size = ImageGPTConfig(vocab_size=config.num_colors + 1, n_positions=config.num_pixels, **sizes)
    ImageGPTForCausalImageModeling(same_size).save_pretrained(folder)


def set_up_stock(folder):
    model = ImageGPTForCausalImageModeling.from_pretrained(folder)
    options = {"max_new_tokens": model.config.n_positions, "do_sample": True, "top_k": 0}
    return lambda size: model.generate(torch.full((size, 1), model.config.vocab_size - 1), **options)


def set_up_ours(source, mode=None, window=None):
    model = IGPTForCausalImageModeling.from_pretrained(source)
    seeds = count()
    model = optimize(model, mode) if mode else model
    if window:
        model.sampler.fast.decoder.window = lambda batch: window
    return lambda size: model.sample(size, generator=torch.Generator().manual_seed(next(seeds)))


def fraction_of_limit(config, limits, batch_size, name, result):
    """The least time that this machine could take, as a fraction of the measured time."""
    width = config.hidden_size
    num_weights = config.num_hidden_layers * width * (4 * width + 2 * config.intermediate_size)
    num_cached = config.num_hidden_layers * width * config.num_pixels  # keys and values, in a cache that is half full
    num_steps = len(decoding_steps(config, torch.arange(config.num_pixels)).unique())
    if name == "transformers":
        num_steps = config.num_pixels
    precision = "int8" if "fast" in name else "float32"
    bytes_per_value = 1 if precision == "int8" else 4
    memory_seconds = num_steps * (num_weights + batch_size * num_cached) * bytes_per_value / limits["memory"]
    seconds_per_token = 2 * (num_weights / limits[precision] + num_cached / limits["float32"])
    arithmetic_seconds = batch_size * config.num_pixels * seconds_per_token
    return f"{max(memory_seconds, arithmetic_seconds) / result.median:.0%}"


def main():
    parser = make_parser(__doc__, rounds=3)
    parser.add_argument("model")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=(1, 8))
    parser.add_argument("--windows", type=int, nargs="*", default=(1,), help="also try these; 1 makes no guesses")
    options = parser.parse_args()
    print_hardware()
    limits = measure_limits()
    config = IGPTConfig.from_pretrained(options.model)

    with tempfile.TemporaryDirectory() as folder:
        run_in_subprocess(save_stock, options.model, folder)
        contenders = {"transformers": partial(set_up_stock, folder), "ours, plain": partial(set_up_ours, options.model)}
        for mode in ("exact", "fast"):
            contenders[f"ours, {mode}"] = partial(set_up_ours, options.model, mode)
            if config.is_original:  # no other model has predictive sampling
                for window in options.windows:
                    contenders[f"ours, {mode}, window {window}"] = partial(set_up_ours, options.model, mode, window)
        for batch_size, results in time_contenders(contenders, options.batch_sizes, options.rounds):
            title = f"{batch_size} images of {config.num_pixels} pixels"
            column = partial(fraction_of_limit, config, limits, batch_size)
            print_table(title, results, "transformers", fraction_of_limit=column)


if __name__ == "__main__":
    main()
