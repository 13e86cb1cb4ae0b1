"""What this machine can do."""

import atexit
import os
import platform
import shutil
import tempfile
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import constants

from .distributed import is_launched, local_rank
from .models.errors import InputError

# When the process began, by `time.monotonic`, if it is one of this package's commands and not a user's program.
COMMAND_STARTED: ContextVar[float | None] = ContextVar("COMMAND_STARTED", default=None)

_CAPS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")
_CAPS_WITHOUT_BF16 = (*_CAPS_WITHOUT_VNNI, "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE_VNNI")


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def resolve_device(name: str | torch.device | None) -> torch.device:
    """`cpu`, `cuda:1`, `mps` and the like. Without a name, the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    known = ["cpu"]
    if accelerator is not None:
        known += [
            accelerator.type,
            *(f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())),
        ]
    if str(name) not in known:
        raise InputError(f"there is no device {name} on this machine, only {', '.join(known)}")
    return torch.device(name)


def process_device(name: str | torch.device | None) -> torch.device:
    """`resolve_device`, or under a launcher this process's own accelerator."""
    device = resolve_device(name)
    if device.type == "cpu" or device.index is not None or not is_launched():
        return device
    return torch.device(device.type, local_rank())


def has_fast_bf16(on_cpu: bool) -> bool:
    """Emulated bf16 runs, but far slower than float32."""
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


@cache
def _temporary_replacement(folder: Path) -> Path:
    replacement = tempfile.mkdtemp(prefix=f"hf-vit-igpt-{folder.name}-")
    atexit.register(shutil.rmtree, replacement, ignore_errors=True)
    return Path(replacement)
