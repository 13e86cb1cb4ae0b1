"""Choosing an engine by timing it. Which one is fastest depends on the CPU in ways that its flags do not tell."""

import os
import platform
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from ..convert.to_openvino import has_openvino
from ..hardware import has_fast_bf16, int8_overflows
from ..threads import one_torch_thread
from .cache import Arrays, load_or_build

PLAIN = "plain PyTorch"
TORCH_BF16 = "PyTorch in bf16"

# Builds an engine for one thread, and returns a call to time. It returns None if the engine does not work.
Contender = Callable[[], Callable[[], object] | None]

_MIN_GAIN = 1.05  # over plain PyTorch; a smaller one may be noise
_MIN_ROUNDS = 3
_MAX_ROUNDS = 11
_MAX_SECONDS = 1.5  # after which no round is added to the minimum
_CAP_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "OV_CPU_MAX_ISA", "MKL_ENABLE_INSTRUCTIONS")
# Other processes add little to a thread's CPU time. On Windows that clock is too coarse.
_clock = time.perf_counter if sys.platform == "win32" else time.process_time


def pick_fastest(contenders: Mapping[str, Contender], key: Sequence[object]) -> str:
    """Return the name of the fastest contender. `PLAIN` wins unless another is clearly faster.

    The answer is cached for this kind of CPU. `key` describes the work, and needs no weights.
    """
    if len(contenders) == 1:
        return next(iter(contenders))

    def race() -> Arrays:
        with one_torch_thread():
            calls = {name: build() for name, build in contenders.items()}
            times = relative_times({name: call for name, call in calls.items() if call is not None})
        if PLAIN in times:
            times[PLAIN] /= _MIN_GAIN
        winner = min(times, key=times.__getitem__, default=next(iter(contenders)))
        return {"winner": np.array(winner)}

    libraries = ["onnxruntime", "openvino"] if has_openvino() else ["onnxruntime"]
    return str(load_or_build(race, ["race", _describe_cpu(), list(contenders), *key], libraries)["winner"])


def relative_times(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each call's time as a part of its round's, in the median round.

    The calls take turns, so a change in the machine's speed meets all of them, and an interruption spoils one round.
    """
    for call in calls.values():
        call()  # the first call may build the engine
    rounds: list[list[float]] = []
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and np.sum(rounds) < _MAX_SECONDS):
        rounds.append([_time_call(call) for call in calls.values()])
    seconds = np.array(rounds)  # (rounds, calls)
    parts = seconds / seconds.sum(1, keepdims=True)
    return dict(zip(calls, np.median(parts, axis=0).tolist(), strict=True))


def _time_call(call: Callable[[], object]) -> float:
    started = _clock()
    call()
    return max(_clock() - started, 1e-9)  # some systems count CPU time in coarse ticks


def _describe_cpu() -> list[object]:
    """What the winner depends on, since unlike machines may share one cache."""
    names = {platform.machine(), platform.processor()}
    with suppress(OSError):  # only Linux has this file
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names |= {line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))}
    caps = [os.environ.get(name) for name in _CAP_VARIABLES]
    return [sorted(names), caps, torch.backends.cpu.get_cpu_capability(), has_fast_bf16(on_cpu=True), int8_overflows()]
