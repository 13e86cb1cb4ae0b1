"""DataLoader workers: how many suit the hardware, and processes that leave signals to their parent."""

import copy
import multiprocessing
import os
import re
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from joblib import cpu_count
from PIL import Image
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..hardware import COMMAND_STARTED
from ..models.errors import InputError

_MAX_WORKERS, _CORES_PER_WORKER = 8, 8
_MIN_IMAGES = {"fork": 256, "spawn": 4096}  # fewer are read sooner than workers start
_HAS_SIGNAL_MASKS = os.name == "posix"


def _start_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def default_num_workers(device: torch.device, num_images: float) -> int:
    """Beside an accelerator, the spare cores. Beside a model on the CPU, which needs the cores itself, few."""
    forks, cores = _start_method() == "fork", cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # Without `fork`, a worker runs the user's script again, which may have no `if __name__ == "__main__"`.
    may_start = (forks or COMMAND_STARTED.get()) and not multiprocessing.current_process().daemon
    if not may_start or num_images < _MIN_IMAGES["fork" if forks else "spawn"]:
        return 0
    return max(0, min(_MAX_WORKERS, cores // _CORES_PER_WORKER if device.type == "cpu" else cores - 1))


class _Worker(BaseProcess):
    """Ctrl-C and a scheduler's SIGTERM reach every process of a job. Workers must outlive them, for the last step."""

    def __init__(self, method: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._start_method, self.most_pixels = method, Image.MAX_IMAGE_PIXELS

    @staticmethod
    def _Popen(worker: "_Worker") -> Any:
        start = multiprocessing.get_context(worker._start_method).Process._Popen  # type: ignore[attr-defined]
        if not _HAS_SIGNAL_MASKS:
            return start(worker)
        if worker._start_method != "fork":
            resource_tracker.ensure_running()  # its own start would lift the mask
        before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))  # inherited, also by `spawn`
        try:
            started = start(worker)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        started.terminate = partial(started._send_signal, signal.SIGUSR1)
        return started

    def run(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if _HAS_SIGNAL_MASKS:
            signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
        Image.MAX_IMAGE_PIXELS = self.most_pixels
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        super().run()


def worker_context(num_workers: int, method: str | None = None) -> Any:
    """For a DataLoader's `multiprocessing_context`."""
    if not num_workers:
        return None
    context: Any = copy.copy(multiprocessing.get_context(method := method or _start_method()))
    context.Process = partial(_Worker, method)
    return context


@contextmanager
def plain_errors() -> Iterator[None]:
    """A DataLoader puts its worker's whole traceback into the message."""
    try:
        yield
    except InputError as error:
        if found := re.match(r"Caught (\w+) in DataLoader worker.*\n[\w.]*\1: (.*)", str(error), re.DOTALL):
            raise type(error)(found[2].strip()) from error
        raise


def read_batches(
    rows: Any, size: int, collate: Callable[..., Any], title: str, device: torch.device, num_workers: int | None = None
) -> Iterator[Any]:
    """One pass in order, with a progress bar, for a model on `device`."""
    if (count := default_num_workers(device, len(rows)) if num_workers is None else num_workers) < 0:
        raise InputError(f"dataloader_num_workers={count} must not be negative")
    loader = DataLoader(
        rows, size, collate_fn=collate, num_workers=count, multiprocessing_context=worker_context(count)
    )
    with plain_errors():
        yield from tqdm(loader, title, unit="batch", leave=False, delay=2, disable=None)
