"""Leaving the caller's process as it was."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from .distributed import is_launched


def _without_bar(factory: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


@contextmanager
def restore_global_state() -> Iterator[None]:
    """Trainer seeds every generator, sets transformers' verbosity and picks a GPU, all for the whole process."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    verbosity = transformers.logging.get_verbosity()
    # Asking CUDA anything would initialise it. Until then the current GPU is the first.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    current_gpu = torch.cuda.current_device() if gpus else 0
    # A bar for every file that is read or written is noise. Downloads keep theirs.
    hook = transformers.logging.set_tqdm_hook(_without_bar)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)
        # Under a launcher each process stays on its own GPU, where the process group expects it.
        if torch.cuda.is_initialized() and not is_launched():
            torch.cuda.set_device(current_gpu)
