"""DataLoader workers: how many to start, how they hand over batches, and how they leave signals to their parent."""

import copy
import mmap
import multiprocessing
import os
import re
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import reduction, resource_tracker
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch
from joblib import cpu_count
from PIL import Image
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..console import announce_long_pass
from ..distributed import local_world_size
from ..hardware import COMMAND_STARTED
from ..models.errors import InputError

_MAX_WORKERS = 8
_CPU_CORES_PER_WORKER = 8
# Fewer images than these are read in less time than it takes to start the workers.
_MIN_IMAGES_TO_FORK = 256
_MIN_IMAGES_TO_SPAWN = 4096
_MAX_BYTES_THROUGH_PIPE = 4096  # labels and boxes are not worth a file descriptor each
_HAS_SIGNAL_MASKS = os.name == "posix"


def _default_start_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def default_num_workers(device: torch.device, num_images: float) -> int:
    """A model on an accelerator leaves the cores to the workers. One on the CPU needs most of them itself."""
    if multiprocessing.current_process().daemon:  # may have no children
        return 0
    if _default_start_method() == "fork":
        min_images = _MIN_IMAGES_TO_FORK
    elif COMMAND_STARTED.get():
        min_images = _MIN_IMAGES_TO_SPAWN
    else:  # a spawned worker runs the user's script again, which may lack `if __name__ == "__main__"`
        return 0
    if num_images < min_images:
        return 0
    num_cores = cpu_count() // local_world_size()
    num_workers = num_cores // _CPU_CORES_PER_WORKER if device.type == "cpu" else num_cores - 1
    return max(0, min(_MAX_WORKERS, num_workers))


def _send_storage(storage: torch.UntypedStorage) -> tuple:
    """Pickle a tensor's memory as an anonymous in-memory file (a memfd).

    PyTorch would put it in /dev/shm. Docker limits that to 64 MB, which a few prefetched batches exceed.
    """
    if storage.device.type != "cpu":
        return reduce_storage(storage)
    content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    if content.nbytes <= _MAX_BYTES_THROUGH_PIPE:
        return _storage_from_array, (content,)
    with os.fdopen(os.memfd_create("batch"), "wb") as file:
        file.write(content.data)
        return _storage_from_file, (reduction.DupFd(file.fileno()), content.nbytes)


def _storage_from_array(content: np.ndarray) -> torch.UntypedStorage:
    return torch.from_numpy(content).untyped_storage()


def _storage_from_file(handle: Any, num_bytes: int) -> torch.UntypedStorage:
    with os.fdopen(handle.detach(), "r+b") as file:
        memory = mmap.mmap(file.fileno(), num_bytes)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


class _Worker(BaseProcess):
    """A worker that ignores Ctrl-C and SIGTERM.

    Both signals reach every process of a job, and the trainer needs its workers to finish the step that it saves.
    The parent ends a worker with SIGUSR1 instead.
    """

    def __init__(self, start_method: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._start_method = start_method
        self.max_image_pixels = Image.MAX_IMAGE_PIXELS  # a spawned process would fall back to Pillow's default

    @staticmethod
    def _Popen(worker: "_Worker") -> Any:
        start = multiprocessing.get_context(worker._start_method).Process._Popen  # type: ignore[attr-defined]
        if not _HAS_SIGNAL_MASKS:
            return start(worker)
        if worker._start_method != "fork":
            resource_tracker.ensure_running()  # starting it later would unblock the signals
        # The child inherits the blocked signals, so it is safe from its first moment, even while it imports.
        original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            process = start(worker)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
        process.terminate = partial(process._send_signal, signal.SIGUSR1)
        return process

    def run(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if _HAS_SIGNAL_MASKS:
            signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
        if hasattr(os, "memfd_create"):  # Linux
            reduction.ForkingPickler.register(torch.UntypedStorage, _send_storage)
        Image.MAX_IMAGE_PIXELS = self.max_image_pixels
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        super().run()


def worker_context(num_workers: int, start_method: str | None = None) -> BaseContext | None:
    """Return the `multiprocessing_context` that makes a DataLoader start our workers."""
    if not num_workers:
        return None
    start_method = start_method or _default_start_method()
    context: Any = copy.copy(multiprocessing.get_context(start_method))
    context.Process = partial(_Worker, start_method)
    return context


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """A DataLoader replaces the message of a worker's error with its whole traceback. Restore an InputError's."""
    try:
        yield
    except InputError as error:
        match = re.match(r"Caught (\w+) in DataLoader worker.*\n[\w.]*\1: (.*)", str(error), re.DOTALL)
        if match is None:
            raise
        raise type(error)(match[2].strip()) from error


def read_batches(
    rows: Any, size: int, collate: Callable[..., Any], title: str, device: torch.device, num_workers: int | None = None
) -> Iterator[Any]:
    """Yield the batches of one pass over `rows`, in order and with a progress bar, for a model on `device`."""
    if num_workers is None:
        num_workers = default_num_workers(device, len(rows))
    context = worker_context(num_workers)
    loader = DataLoader(rows, size, collate_fn=collate, num_workers=num_workers, multiprocessing_context=context)
    with unwrap_worker_errors():
        batches = tqdm(loader, title, unit="batch", leave=False, delay=2, disable=None)
        yield from announce_long_pass(batches, len(loader), title)
