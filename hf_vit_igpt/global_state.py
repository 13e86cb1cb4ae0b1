"""Leaving the caller's process as it was."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers


def _without_bar(factory: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


@contextmanager
def restore_global_state() -> Iterator[None]:
    """Trainer seeds every generator, sets transformers' verbosity and picks a GPU, all for the whole process."""
    states, verbosity = (random.getstate(), np.random.get_state()), transformers.logging.get_verbosity()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    gpu = torch.cuda.current_device() if gpus else 0
    # A bar for every file that is read or written is noise. Downloads keep theirs.
    hook = transformers.logging.set_tqdm_hook(_without_bar)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)
        if torch.cuda.is_initialized():
            torch.cuda.set_device(gpu)
