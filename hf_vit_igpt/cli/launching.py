"""`train` on several GPUs, through Accelerate's launcher."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from ..api.methods import HEAD
from ..hardware import COMMAND_STARTED
from ..training.processes import num_processes_launched
from .parsing import UsageError


def processes_to_launch(wanted: int | None, options: dict[str, Any]) -> int:
    """One for each GPU, unless the run is launched already, or its options need one process."""
    if "WORLD_SIZE" in os.environ:
        return 1
    device = "cpu" if options.get("use_cpu") else options.get("device", "cuda")
    num_gpus = torch.cuda.device_count() if device != "cpu" else 0
    needs_one = options.get("method") == HEAD or options.get("folds") or device not in ("cpu", "cuda")
    if wanted is None:
        return 1 if needs_one else max(1, num_gpus)
    if wanted < 1 or wanted > (num_gpus or wanted):
        raise UsageError(f"num_processes={wanted} must be at least 1, and at most the number of GPUs")
    if wanted > 1 and needs_one:
        raise UsageError("method=head, folds and a device's number are for one process")
    return wanted


@contextmanager
def as_one_of_the_processes() -> Iterator[None]:
    """Gloo may print its greetings where the results go, from C++."""
    if num_processes_launched() == 1:
        yield
        return
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(results, 1)
        os.close(results)


def launch(num_processes: int, words: list[str]) -> NoReturn:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"--multi_gpu --num_processes {num_processes} --num_machines 1 --main_process_port {port}"
    flags += " --mixed_precision no --dynamo_backend no"  # the run's own arguments choose these
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *flags.split()]
    command = [*launcher, "-m", "hf_vit_igpt", "train", *words]
    if COMMAND_STARTED.get() and os.name == "posix":  # in this process's place, the launcher gets the signals
        os.execv(sys.executable, command)
    raise SystemExit(subprocess.call(command))
