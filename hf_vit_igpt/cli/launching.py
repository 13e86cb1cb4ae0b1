"""Restarting the `train` command in several processes, one for each GPU."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from accelerate.utils import check_cuda_p2p_ib_support
from joblib import cpu_count

from ..distributed import is_launched, world_size
from ..hardware import COMMAND_STARTED, count_usable_gpus, has_nccl
from ..tasks import get_task
from .parsing import UsageError

_STDOUT, _STDERR = 1, 2


def processes_to_launch(requested: int | None, options: dict[str, Any]) -> int:
    """Return `requested` after checking it. The default is one process for each GPU, where the options allow that."""
    if is_launched():
        return 1
    device = "cpu" if options.get("use_cpu") else options.get("device", "cuda")
    num_gpus = 0 if device == "cpu" else count_usable_gpus()
    task_needs_one_process = get_task(options["task"]).training.needs_one_process(options)
    needs_one_process = task_needs_one_process or options.get("folds") or device not in ("cpu", "cuda")
    if requested is None:
        # Without NCCL, gradients travel through the CPU, and several GPUs may well be slower than one.
        return 1 if needs_one_process or not has_nccl() else max(1, num_gpus)
    if 0 < num_gpus < requested:
        raise UsageError(f"num_processes={requested} must be at most the number of GPUs")
    if requested > 1 and needs_one_process:
        raise UsageError("this run needs one process: it has folds, a device's number, or a method with no steps")
    return requested


@contextmanager
def as_one_of_the_processes() -> Iterator[None]:
    """Redirect the standard output's file descriptor, which is for results. Gloo prints to it from C++."""
    if world_size() == 1:
        yield
        return
    original_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        os.dup2(original_stdout, _STDOUT)
        os.close(original_stdout)


def launch(num_processes: int, words: list[str]) -> NoReturn:
    """Run `train` with the same flags under torchrun.

    `accelerate launch` would fill in its flags from the user's saved Accelerate config, whose `gpu_ids`, for one,
    override `CUDA_VISIBLE_DEVICES`. torchrun reads no such file.
    """
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "1", "--nproc_per_node", str(num_processes)]
    command += ["--master_addr", "127.0.0.1", "--master_port", str(_find_free_port())]
    command += ["--module", "--", "hf_vit_igpt", "train", *words]
    environment = _default_environment(num_processes) | os.environ
    if COMMAND_STARTED.get() and os.name == "posix":
        os.execve(sys.executable, command, environment)  # the launcher replaces this process, and so gets its signals
    raise SystemExit(subprocess.call(command, env=environment))


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _default_environment(num_processes: int) -> dict[str, str]:
    # torchrun would leave each process one thread, however many cores there are.
    variables = {"OMP_NUM_THREADS": str(max(1, cpu_count(only_physical_cores=True) // num_processes))}
    if not check_cuda_p2p_ib_support():  # an RTX 4000 with an old driver, on which Accelerate demands these
        variables |= {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    return variables
