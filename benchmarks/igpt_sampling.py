"""Sampling whole images: us beside transformers' `generate`.

python benchmarks/igpt_sampling.py [MODEL]

Without MODEL, the paper's iGPT and a wavefront one are timed, each with 6 blocks of iGPT-S's width and 64 colours.
The time does not depend on the weights, so theirs are random, and so are those of transformers' model of the same size.
The limit is the slower of one reading of the weights and the cache per step, and the arithmetic.
With one thread (OMP_NUM_THREADS=1), CPU time is measured, which other processes disturb less.
"""

import time
from functools import partial

import torch
from limits import measure_limits
from timing import make_parser, print_hardware, print_table, time_contenders
from transformers import ImageGPTConfig, ImageGPTForCausalImageModeling

from hf_vit_igpt import IGPTConfig, IGPTForCausalImageModeling, optimize
from hf_vit_igpt.models.base_config import height_and_width
from hf_vit_igpt.models.igpt_order import decoding_steps

PEER = "transformers"
PRESETS = {"raster": "igpt-small", "wavefront": "igpt-wave-small"}


def set_up_stock(config):
    sizes = {"n_embd": config.hidden_size, "n_layer": config.num_hidden_layers, "n_head": config.num_attention_heads}
    same_size = ImageGPTConfig(vocab_size=config.num_colors + 1, n_positions=config.num_pixels, **sizes)
    model = ImageGPTForCausalImageModeling(same_size).eval()
    options = {"max_new_tokens": config.num_pixels, "do_sample": True, "top_k": 0}
    return lambda size: model.generate(torch.full((size, 1), config.num_colors), **options)


def set_up_ours(config, mode):
    torch.manual_seed(0)
    model = IGPTForCausalImageModeling(config).eval()
    return (model if mode == "plain" else optimize(model, mode)).sample


def fraction_of_limit(configs, limits, batch_size, name, result):
    """The least time that this machine could take, as a fraction of the measured time."""
    config = configs[name]
    width = config.hidden_size
    num_weights = config.num_hidden_layers * width * (4 * width + 2 * config.intermediate_size)
    num_cached = config.num_hidden_layers * width * config.num_pixels  # keys and values, in a cache that is half full
    steps = decoding_steps(config, torch.arange(config.num_pixels), height_and_width(config.image_size))
    num_steps = config.num_pixels if name == PEER else len(steps.unique())
    precision = "int8" if "fast" in name else "float32"
    bytes_per_value = 1 if precision == "int8" else 4
    memory_seconds = num_steps * (num_weights + batch_size * num_cached) * bytes_per_value / limits["memory"]
    seconds_per_token = 2 * (num_weights / limits[precision] + num_cached / limits["float32"])
    arithmetic_seconds = batch_size * config.num_pixels * seconds_per_token
    return f"{max(memory_seconds, arithmetic_seconds) / result.median:.0%}"


def main():
    parser = make_parser(__doc__, rounds=3)
    parser.add_argument("model", nargs="?", help="a next-pixel model with a palette, whose architecture is timed")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=(1, 8))
    parser.add_argument("--modes", nargs="+", default=("plain", "exact", "fast"))
    options = parser.parse_args()
    print_hardware()
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    limits = measure_limits(clock)
    if options.model:
        models = {"ours": IGPTConfig.from_pretrained(options.model)}
    else:
        models = {
            name: IGPTConfig.from_preset(each, num_hidden_layers=6, num_colors=64) for name, each in PRESETS.items()
        }

    configs = {PEER: next(iter(models.values()))}
    contenders = {PEER: partial(set_up_stock, configs[PEER])}
    for name, config in models.items():
        for mode in options.modes:
            configs[f"{name}, {mode}"] = config
            contenders[f"{name}, {mode}"] = partial(set_up_ours, config, mode)
    for batch_size, results in time_contenders(contenders, options.batch_sizes, options.rounds, clock):
        title = f"{batch_size} images of {configs[PEER].num_pixels} pixels"
        print_table(title, results, PEER, fraction_of_limit=partial(fraction_of_limit, configs, limits, batch_size))


if __name__ == "__main__":
    main()
