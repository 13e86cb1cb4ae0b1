"""Dividing a batch among the CPU's threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Output = TypeVar("Output")

# Enough rows to keep a matrix product busy, and few enough that a block's tensors stay in the CPU's cache.
_TOKENS_PER_CALL = 256


@dataclass(frozen=True, kw_only=True)
class CallPlan:
    num_workers: int  # each makes its own calls, and never waits for another
    threads_per_call: int
    images_per_call: int

    def map(self, run: Callable[[Tensor], Output], batch: Tensor) -> list[Output]:
        chunks = batch.detach().contiguous().split(self.images_per_call)
        if self.num_workers == 1:
            return [run(chunk) for chunk in chunks]
        with ThreadPoolExecutor(self.num_workers) as workers:
            return list(workers.map(run, chunks))


def fills_a_call(num_tokens: int) -> bool:
    """Whether each call holds a single image of this many tokens."""
    return 2 * num_tokens > _TOKENS_PER_CALL


def plan_calls(batch_size: int, num_tokens: int) -> CallPlan:
    """If a batch divides among the threads, each thread takes whole images. Otherwise they share each operator."""
    num_threads = torch.get_num_threads()
    divides_well = batch_size % num_threads == 0 or batch_size >= 8 * num_threads
    num_workers = num_threads if divides_well else 1
    threads_per_call = num_threads // num_workers
    images_per_call = min(_TOKENS_PER_CALL * threads_per_call // num_tokens, batch_size // num_workers)
    if fills_a_call(num_tokens) or images_per_call == 0:
        images_per_call = 1
    return CallPlan(num_workers=num_workers, threads_per_call=threads_per_call, images_per_call=images_per_call)
