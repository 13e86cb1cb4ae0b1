"""What this machine does at best: operations per second in a matrix product, and bytes per second from memory."""

import timeit

import numpy as np
import torch
from turns import apart

from hf_vit_igpt.speed.graph import Graph, start_session

ROWS, WIDTH = 2048, 1024


def _best(function, work):
    return work / min(timeit.repeat(function, number=1, repeat=12))


def _runtime_product(rows, operator, *operands):
    graph = Graph()
    output = graph(operator, graph.input("rows", rows.dtype, list(rows.shape)), *operands)
    session = start_session(graph.arrays([output]), torch.get_num_threads())
    return lambda: session.run(None, {"rows": rows})


def _measure():
    rows, weights, operations = torch.randn(ROWS, WIDTH), torch.randn(WIDTH, WIDTH), 2 * ROWS * WIDTH**2
    short_rows, short_weights, large = rows.bfloat16(), weights.bfloat16(), torch.ones(1 << 28)
    whole = (rows.byte().numpy(), "MatMulIntegerToFloat", weights.char(), 1.0, 1.0, np.array(128, np.uint8))
    products = {
        "float32": [_runtime_product(rows.numpy(), "MatMul", weights), lambda: rows @ weights],
        "bf16": [lambda: torch.nn.functional.linear(short_rows, short_weights)],
        "int8": [_runtime_product(*whole)],
    }
    limits = {name: max(_best(way, operations) for way in ways) for name, ways in products.items()}
    return limits | {"memory": _best(large.sum, large.nbytes)}


def measure_limits():
    limits = apart(_measure)
    products = ", ".join(f"{name} {limits[name] / 1e9:.0f}" for name in ("float32", "bf16", "int8"))
    print(f"Limits: {products} billion operations per second; memory {limits['memory'] / 1e9:.0f} GB per second")
    return limits


def block_operations(config, num_tokens, causal=False):
    """Multiplications and additions in the blocks' matrix products, for one image with nothing skipped."""
    width = config.hidden_size
    per_token = 8 * width**2 + 4 * width * config.intermediate_size + (2 if causal else 4) * width * num_tokens
    return config.num_hidden_layers * num_tokens * per_token
