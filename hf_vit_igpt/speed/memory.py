"""Keeping what an engine seldom reads out of the process's memory."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from tempfile import TemporaryFile
from weakref import WeakSet

import torch
from torch import Tensor

_MIN_BYTES = 1 << 23  # fewer are not worth a file
_ALIGNMENT = 64
_MAPS: WeakSet[mmap.mmap] = WeakSet()


def paged(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies in a nameless file, which take memory only once they are read. Failing that, ordinary copies."""
    if all(each.is_cpu and each.numel() for each in tensors) and sum(each.nbytes for each in tensors) > _MIN_BYTES:
        try:
            with TemporaryFile() as file:
                starts = []
                for each in tensors:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    starts.append(file.tell())
                    file.write(as_bytes(each))
                file.flush()
                _MAPS.add(pages := mmap.mmap(file.fileno(), 0))
        except OSError:  # a full or read-only disk
            pass
        else:
            return [
                torch.frombuffer(pages, dtype=each.dtype, count=each.numel(), offset=start).view(each.shape)
                for each, start in zip(tensors, starts, strict=True)
            ]
    return [each.detach().clone() for each in tensors]


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


def release_memory() -> None:
    """Give back the pages of `paged` tensors, and what building an engine has freed."""
    if sys.platform == "linux":
        for pages in list(_MAPS):
            pages.madvise(mmap.MADV_DONTNEED)
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it
