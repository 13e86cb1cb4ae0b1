"""What this machine can do."""

import atexit
import os
import platform
import shutil
import tempfile
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import constants

from .distributed import is_launched, local_rank
from .models.errors import InputError

# The `time.monotonic` at which this process started, if it is one of our commands. None inside a user's program.
COMMAND_STARTED: ContextVar[float | None] = ContextVar("COMMAND_STARTED", default=None)

_CAPS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")
_CAPS_WITHOUT_BF16 = (*_CAPS_WITHOUT_VNNI, "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE_VNNI")


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def count_usable_gpus() -> int:
    """`torch.cuda.device_count` alone also counts GPUs whose driver is too old for this build of PyTorch."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_nccl() -> bool:
    """NCCL is the default backend between CUDA processes. PyTorch for Windows lacks it."""
    return torch.distributed.is_available() and torch.distributed.is_nccl_available()


def resolve_device(name: str | int | torch.device | None) -> torch.device:
    """Check a name such as `cpu`, `cuda`, `cuda:1` or `mps`. Without one, take the accelerator if there is one.

    As in transformers' pipelines, a number is an accelerator's index, and -1 is the CPU.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    if str(name) in ("cpu", "cpu:0", "-1"):
        return torch.device("cpu")
    available = ["cpu"]
    if accelerator is not None:
        available.append(accelerator.type)
        available += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
        if str(name).isdigit():
            name = f"{accelerator.type}:{name}"
    if str(name) not in available:
        raise InputError(f"there is no device {name} on this machine, only {', '.join(available)}")
    return torch.device(name)


def process_device(name: str | int | torch.device | None) -> torch.device:
    """Like `resolve_device`, but an accelerator always gets an index: under a launcher, this process's own."""
    device = resolve_device(name)
    if device.type == "cpu" or device.index is not None:
        return device
    if is_launched():
        # A scheduler may show each process only its own GPU.
        return torch.device(device.type, local_rank() % torch.accelerator.device_count())
    return torch.device(device.type, torch.accelerator.current_device_index())


def has_fast_bf16(on_cpu: bool) -> bool:
    """Whether the hardware computes in bf16 natively. Emulated bf16 is far slower than float32."""
    if on_cpu:
        return torch.cpu._is_avx512_bf16_supported() and _instruction_set_cap() not in _CAPS_WITHOUT_BF16
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def int8_overflows() -> bool:
    """Without VNNI, x86 adds two products of bytes in 16 bits, which overflow unless weights keep to 7 bits."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    has_vnni = torch.cpu._is_vnni_supported() and _instruction_set_cap() not in _CAPS_WITHOUT_VNNI
    return is_x86 and not has_vnni


def _instruction_set_cap() -> str:
    """The user's limit on oneDNN, which computes PyTorch's bf16 and OpenVINO's int8. `torch.cpu` ignores it."""
    return os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()


def cache_folder(name: str) -> Path:
    """Return a writable folder for one of this package's caches, in the Hugging Face home if possible."""
    return writable_folder(Path(constants.HF_ASSETS_CACHE, "hf_vit_igpt", name))


def writable_folder(preferred: str | Path) -> Path:
    """Create and return `preferred`. If it cannot be written to, return a private temporary folder in its place.

    The home folder is read-only in many containers. The temporary folder is removed when the process ends.
    """
    folder = Path(preferred).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _temporary_replacement(folder)
    return folder


def ensure_writable_hub_cache() -> None:
    """If the Hub's cache is read-only, download into a temporary one, which links to all that the real one holds."""
    real_cache = Path(constants.HF_HUB_CACHE).expanduser()
    folder = writable_folder(real_cache)
    if folder == real_cache:
        return
    with suppress(OSError):  # the real cache may be missing or unreadable
        for repository in real_cache.glob("*--*"):
            (folder / repository.name).symlink_to(repository.absolute())
    constants.HF_HUB_CACHE = str(folder)
    os.environ["HF_XET_CACHE"] = str(writable_folder(constants.HF_XET_CACHE))


@cache
def _temporary_replacement(folder: Path) -> Path:
    replacement = tempfile.mkdtemp(prefix=f"hf-vit-igpt-{folder.name}-")
    atexit.register(shutil.rmtree, replacement, ignore_errors=True)
    return Path(replacement)
