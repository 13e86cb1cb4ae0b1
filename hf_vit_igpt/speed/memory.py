"""Keeping tensors that an engine seldom reads out of the process's memory."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from weakref import WeakSet

import torch
from torch import Tensor

_MIN_BYTES = 8 * 2**20  # fewer are not worth a file
_ALIGNMENT = 64
_open_maps: WeakSet[mmap.mmap] = WeakSet()


def memory_mapped_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors into a temporary file, where they take memory only once they are read.

    Small tensors, and those on an accelerator, get ordinary copies.
    """
    can_be_mapped = all(tensor.is_cpu and tensor.numel() > 0 for tensor in tensors)
    if can_be_mapped and sum(tensor.nbytes for tensor in tensors) > _MIN_BYTES:
        with suppress(OSError):  # a full or read-only disk
            return _copy_to_temporary_file(tensors)
    return [tensor.detach().clone() for tensor in tensors]


def _copy_to_temporary_file(tensors: Sequence[Tensor]) -> list[Tensor]:
    offsets = []
    with TemporaryFile() as file:
        for tensor in tensors:
            num_padding_bytes = -file.tell() % _ALIGNMENT
            file.write(bytes(num_padding_bytes))
            offsets.append(file.tell())
            file.write(as_bytes(tensor))
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0)
    _open_maps.add(mapping)
    return [
        torch.frombuffer(mapping, dtype=tensor.dtype, count=tensor.numel(), offset=offset).view(tensor.shape)
        for tensor, offset in zip(tensors, offsets, strict=True)
    ]


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


def release_memory() -> None:
    """Return to the system the pages of memory-mapped tensors, and what building an engine has freed."""
    if sys.platform != "linux":
        return
    for mapping in list(_open_maps):
        mapping.madvise(mmap.MADV_DONTNEED)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.malloc_trim(0)
