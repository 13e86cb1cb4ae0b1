"""What this machine does at best: operations per second in a matrix product, and bytes per second from memory."""

import time
import timeit

import numpy as np
import torch
from timing import run_in_subprocess

from hf_vit_igpt.speed.graph import Graph, start_session

ROWS = 2048
WIDTH = 1024


def _best_rate(function, amount_of_work, clock):
    return amount_of_work / min(timeit.repeat(function, timer=clock, number=1, repeat=12))


def _onnx_product(rows, operator, *operands):
    graph = Graph()
    graph.outputs = [graph.node(operator, graph.input("rows", rows.dtype, list(rows.shape)), *operands)]
    session = start_session(graph.serialize(), torch.get_num_threads())
    return lambda: session.run(None, {"rows": rows})


def _measure(clock):
    rows = torch.randn(ROWS, WIDTH)
    weights = torch.randn(WIDTH, WIDTH)
    bf16_rows = rows.bfloat16()
    bf16_weights = weights.bfloat16()
    zero_point = np.array(128, np.uint8)
    products = {
        "float32": [_onnx_product(rows.numpy(), "MatMul", weights), lambda: rows @ weights],
        "bf16": [lambda: torch.nn.functional.linear(bf16_rows, bf16_weights)],
        "int8": [_onnx_product(rows.byte().numpy(), "MatMulIntegerToFloat", weights.char(), 1.0, 1.0, zero_point)],
    }
    limits = {}
    for precision, functions in products.items():
        limits[precision] = max(_best_rate(function, 2 * ROWS * WIDTH**2, clock) for function in functions)
    gigabyte = torch.ones(2**28)  # far larger than any CPU cache
    limits["memory"] = _best_rate(gigabyte.sum, gigabyte.nbytes, clock)
    return limits


def measure_limits(clock=time.perf_counter):
    limits = run_in_subprocess(_measure, clock)
    products = ", ".join(f"{name} {limits[name] / 1e9:.0f}" for name in ("float32", "bf16", "int8"))
    print(f"Limits: {products} billion operations per second; memory {limits['memory'] / 1e9:.0f} GB per second")
    return limits


def block_operations(config, num_tokens, causal=False):
    """Multiplications and additions in the blocks' matrix products, for one image with nothing skipped."""
    width = config.hidden_size
    linear_layers = 8 * width**2 + 4 * width * config.intermediate_size
    attention = (2 if causal else 4) * width * num_tokens
    return config.num_hidden_layers * num_tokens * (linear_layers + attention)
