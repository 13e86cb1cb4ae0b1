"""From a segmenter's logits to class ids at an image's own size, a few rows at a time."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

_LOGITS_AT_ONCE = 1 << 20


def resize_and_argmax(bands: Iterable[Tensor], num_rows: int, out: Tensor) -> Tensor:
    """Fill `out`, (height, width), with the class whose bilinearly resized logits are the highest.

    `bands` are the logits from the top down, each (classes, rows, columns), with `num_rows` rows in all.
    """
    height, width = out.shape
    # Each row of the output lies between two rows of the logits, as in `F.interpolate`.
    positions = ((torch.arange(height) + 0.5) * (num_rows / height) - 0.5).clamp(0, num_rows - 1)
    above = positions.long()
    below = (above + 1).clamp(max=num_rows - 1)
    fractions = positions - above

    held = None  # the rows of logits from `first_held` on
    first_held = 0
    num_done = 0
    for band in bands:
        held = band if held is None else torch.cat([held, band], dim=1)
        num_ready = int((below < first_held + held.shape[1]).sum())
        rows_at_once = max(1, _LOGITS_AT_ONCE // (len(held) * max(width, held.shape[2])))
        for start in range(num_done, num_ready, rows_at_once):
            rows = slice(start, min(start + rows_at_once, num_ready))
            upper = held[:, above[rows] - first_held].float()
            lower = held[:, below[rows] - first_held].float()
            logits = upper.lerp(lower, fractions[rows, None].to(held.device))
            logits = F.interpolate(logits[None], (logits.shape[1], width), mode="bilinear")[0]
            out[rows] = logits.max(0).indices  # several times as fast as `argmax` on a CPU
        num_done = num_ready
        first_held += held.shape[1] - 1
        held = held[:, -1:].clone()  # the next row of the output may lie between two bands
    return out
