"""Timing contenders in turns. Each has a process of its own, so its memory and its allocator are its own.

A contender is a function that sets up, and returns a function of the workload, such as a batch size.
"""

import argparse
import gc
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version

import psutil
import torch
import transformers

# Forking is safe while this process has computed nothing: do any work with `apart`.
_FORK = multiprocessing.get_context("fork")
_REST_SECONDS = 0.1  # idle threads spin for a while, on the next contender's cores


def arguments(description, turns=5):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=turns)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return parser


def apart(function, *inputs):
    with ProcessPoolExecutor(1, _FORK) as pool:
        return pool.submit(function, *inputs).result()


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def held_megabytes():
    gc.collect()
    gc.freeze()  # so that the next collection is quick
    return psutil.Process().memory_info().rss / 2**20


def print_hardware():
    features = torch.cpu.get_capabilities()
    present = [name for name in ("avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_bf16") if features.get(name)]
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "timm", "onnxruntime", "openvino")
    )
    print(f"{features['cpu_name']} ({', '.join(present)}), {torch.get_num_threads()} threads; {libraries}")


@dataclass
class Result:
    seconds: list[float]
    setup_seconds: float  # loading, and what the first call takes beyond a later one
    megabytes: float  # the peak, above that of the imported libraries
    held: float  # what remains after a call
    output: object

    @property
    def median(self):
        return statistics.median(self.seconds)


def _serve(setup, connection):
    at_start, began = held_megabytes(), time.perf_counter()
    run = setup()
    connection.send(time.perf_counter() - began)
    while True:
        workload, began = connection.recv(), time.perf_counter()
        output = run(workload)
        seconds = time.perf_counter() - began
        connection.send(
            (
                seconds,
                peak_megabytes() - at_start,
                held_megabytes() - at_start,
                output.numpy() if torch.is_tensor(output) else output,
            )
        )


def race(contenders, workloads, turns):
    """Yields each workload with every contender's `Result`. The first turn is a warm-up, and counts as set-up."""
    connections, processes, loading = {}, [], {}
    try:
        for name, setup in contenders.items():
            connections[name], far_end = _FORK.Pipe()
            processes.append(_FORK.Process(target=_serve, args=(setup, far_end)))
            processes[-1].start()
            far_end.close()
            loading[name] = connections[name].recv()
        for workload in workloads:
            replies = {name: [] for name in contenders}
            for _ in range(1 + turns):
                for name, connection in connections.items():
                    time.sleep(_REST_SECONDS)
                    connection.send(workload)
                    replies[name].append(connection.recv())
            results = {}
            for name, ((first, *_), *later) in replies.items():
                results[name] = result = Result([reply[0] for reply in later], loading[name], *later[-1][1:])
                result.setup_seconds += max(0, first - result.median)
            yield workload, results
    finally:
        for process in processes:
            process.terminate()


def print_table(title, results, peer, **columns):
    """Speed is the median of each turn's ratio to `peer`. Each further column is a function of a name and a result."""
    headings = ["", "Seconds", f"Speed against {peer}", "Range", "Peak MB", "Held MB", "Set-up seconds"]
    headings += [name.replace("_", " ").capitalize() for name in columns]
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name, result in results.items():
        ratios = [theirs / own for theirs, own in zip(results[peer].seconds, result.seconds, strict=True)]
        cells = [name, f"{result.median:.3g}", f"{statistics.median(ratios):.2f}"]
        cells += [
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{result.megabytes:,.0f}",
            f"{result.held:,.0f}",
            f"{result.setup_seconds:.1f}",
        ]
        print(f"| {' | '.join([*cells, *(column(name, result) for column in columns.values())])} |", flush=True)
