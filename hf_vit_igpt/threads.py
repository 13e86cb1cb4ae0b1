"""Settings for PyTorch's CPU threads on a shared machine. Importing this module loads PyTorch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# By default an idle OpenMP thread spins for milliseconds, on a core that another process may be waiting for.
# OpenMP reads this variable once, when PyTorch loads, so it is set for that moment only. A user's own setting wins.
_SPIN_COUNT = 1000
_user_set_wait_policy = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
if not _user_set_wait_policy:
    os.environ["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
import torch  # noqa: E402

if not _user_set_wait_policy:
    del os.environ["GOMP_SPINCOUNT"]


def limit_to_cpu_quota() -> None:
    """PyTorch starts a thread for each of the host's cores, even in a container that may use only a few."""
    if "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return
    from joblib import cpu_count

    num_cores = cpu_count()
    if num_cores < torch.get_num_threads():
        torch.set_num_threads(num_cores)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)
