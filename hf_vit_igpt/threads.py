"""PyTorch's threads on a machine that is shared. Importing this loads PyTorch."""

import os

# An idle OpenMP thread spins for milliseconds by default, on a core that another process's work is waiting for.
# The library reads this once, as it loads.
_SPINS = 1000
_is_ours = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & set(os.environ)
if _is_ours:
    os.environ["GOMP_SPINCOUNT"] = str(_SPINS)
import torch  # noqa: E402

if _is_ours:
    del os.environ["GOMP_SPINCOUNT"]


def keep_to_quota() -> None:
    """PyTorch counts the host's cores, though a container may use only a few."""
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ):
        from joblib import cpu_count

        if (allowed := cpu_count()) < torch.get_num_threads():
            torch.set_num_threads(allowed)
