"""Timing several contenders in alternation. Each has its own process, so its memory and its allocator are its own.

A contender is a function that sets up, and returns a function of the workload, such as a batch size. In a round, each
contender runs once. Ratios are taken within a round, so a machine whose speed drifts affects both sides alike.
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

# Forking is safe only while this process has computed nothing, so do any work with `run_in_subprocess`.
_FORK = multiprocessing.get_context("fork")
_REST_SECONDS = 0.1  # idle threads spin for a while, on the next contender's cores


def make_parser(description, rounds=5):
    """Also silences transformers, whose logs would break up the tables."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=rounds)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return parser


def run_in_subprocess(function, *inputs):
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
    libraries = [f"{name} {version(name)}" for name in ("torch", "transformers", "timm", "onnxruntime", "openvino")]
    print(f"{features['cpu_name']} ({', '.join(present)}), {torch.get_num_threads()} threads; {', '.join(libraries)}")


@dataclass
class Call:
    """One run of a contender. Memory is counted above that of the imported libraries."""

    seconds: float
    peak_megabytes: float
    held_megabytes: float  # what remains after the call
    output: object


@dataclass
class Result:
    calls: list[Call]  # one for each round, without the warm-up
    setup_seconds: float  # loading, and what the warm-up took beyond a later call

    @property
    def median(self):
        return statistics.median(call.seconds for call in self.calls)

    @property
    def output(self):
        return self.calls[-1].output


def _serve(setup, connection, clock):
    """A contender's process: report the time of the set-up, and then run each workload that arrives."""
    baseline = held_megabytes()
    started = clock()
    run = setup()
    connection.send(clock() - started)
    while True:
        workload = connection.recv()
        started = clock()
        output = run(workload)
        call = Call(
            seconds=clock() - started,
            peak_megabytes=peak_megabytes() - baseline,
            held_megabytes=held_megabytes() - baseline,
            output=output.numpy() if torch.is_tensor(output) else output,
        )
        connection.send(call)


def time_contenders(contenders, workloads, rounds, clock=time.perf_counter):
    """Yield each workload with every contender's `Result`, by name.

    On a busy machine, `time.process_time` is the steadier clock. It is fair only with one thread.
    """
    connections = {}
    processes = []
    loading_seconds = {}
    try:
        for name, setup in contenders.items():
            connections[name], far_end = _FORK.Pipe()
            process = _FORK.Process(target=_serve, args=(setup, far_end, clock))
            process.start()
            processes.append(process)
            far_end.close()
            loading_seconds[name] = connections[name].recv()
        for workload in workloads:
            calls = {name: [] for name in contenders}
            for _ in range(1 + rounds):
                for name, connection in connections.items():
                    time.sleep(_REST_SECONDS)
                    connection.send(workload)
                    calls[name].append(connection.recv())
            yield workload, {name: _summarize(calls[name], loading_seconds[name]) for name in contenders}
    finally:
        for process in processes:
            process.terminate()


def _summarize(calls, loading_seconds):
    warm_up, *timed_calls = calls
    usual_seconds = statistics.median(call.seconds for call in timed_calls)
    return Result(calls=timed_calls, setup_seconds=loading_seconds + max(0, warm_up.seconds - usual_seconds))


def print_table(title, results, peer, **columns):
    """Speed is the median of each round's ratio to `peer`. Each further column is a function of a name and a result."""
    headings = ["", "Seconds", f"Speed against {peer}", "Range", "Peak MB", "Held MB", "Set-up seconds"]
    headings += [name.replace("_", " ").capitalize() for name in columns]
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name, result in results.items():
        ratios = [theirs.seconds / own.seconds for theirs, own in zip(results[peer].calls, result.calls, strict=True)]
        last_call = result.calls[-1]
        cells = [
            name,
            f"{result.median:.3g}",
            f"{statistics.median(ratios):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{last_call.peak_megabytes:,.0f}",
            f"{last_call.held_megabytes:,.0f}",
            f"{result.setup_seconds:.1f}",
        ]
        cells += [column(name, result) for column in columns.values()]
        print(f"| {' | '.join(cells)} |", flush=True)
