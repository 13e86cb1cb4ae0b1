"""What this machine can do."""

import torch


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_fast_bf16(on_cpu: bool) -> bool:
    """Emulated bf16 runs, but far slower than float32."""
    if on_cpu:
        return torch.cpu._is_avx512_bf16_supported()
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
