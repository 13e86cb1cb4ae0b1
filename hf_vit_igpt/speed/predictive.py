"""Predictive sampling (Wiggers and Hoogeboom, 2020).

With its Gumbel noise fixed in advance, each pixel is a function of those before it. A pass reads the last final pixel
and guesses at the next few, and keeps its results for as long as the guesses held. Its other results are the next
guesses. The image is the one that sampling pixel by pixel gives.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.base_config import VisionConfig
from ..models.igpt_sampling import ColorChooser, Progress

# From tokens (batch, n) and the position at which each row's begin, (batch,), to logits (batch, n, colours).
Step = Callable[[Tensor, Tensor], Tensor]
NUM_PROBED = 8  # steps on which a sampler is compared with its model


class Decoder(Protocol):
    def window(self, batch: int) -> int:
        """How many tokens of each image a pass should read. Guesses pay while a pass waits for memory."""

    def start(self, condition: Tensor, capacity: int) -> Step:
        """An empty cache of `capacity` tokens for each row of `condition`, (batch, width)."""


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """The bookkeeping is tiny, and PyTorch's idle threads would spin on the decoder's cores."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


class PredictiveSampler:
    def __init__(self, config: VisionConfig, decoder: Decoder) -> None:
        self.config, self.decoder = config, decoder

    def logits(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Of the first few pixels of images with no class, and the positions that they are of."""
        pixels, device = pixels[:, :NUM_PROBED], pixels.device
        step = self.decoder.start(torch.zeros(len(pixels), self.config.hidden_size, device=device), pixels.shape[1])
        logits = step(F.pad(pixels, (1, -1), value=self.config.start_token_id), pixels.new_zeros(len(pixels)))
        return logits, torch.arange(pixels.shape[1], device=device)

    def __call__(
        self, tokens: Tensor, num_known: int, condition: Tensor | None, choose: ColorChooser, progress: Progress
    ) -> Tensor:
        """Complete `tokens`, (batch, 1 + pixels), which hold the start token and `num_known` pixels."""
        batch, num_pixels, device = len(tokens), self.config.num_pixels, tokens.device
        if condition is None:
            condition = torch.zeros(batch, self.config.hidden_size, device=device)
        window = self.decoder.window(len(condition))  # guidance doubles the rows
        # Windows may reach past the last pixel, and a finished image idles there.
        step = self.decoder.start(condition, num_pixels + window)
        tokens = torch.cat([tokens, tokens.new_zeros(batch, window)], dim=1)
        noise = torch.zeros(num_pixels + 2 * window, batch, self.config.num_colors, device=device)
        for pixel in range(num_known, num_pixels):  # in the order of the plain sampler, so that seeds carry over
            noise[pixel] = choose.noise(noise[pixel])

        rows, offsets = torch.arange(batch, device=device)[:, None], torch.arange(window, device=device)
        num_final = torch.zeros(batch, dtype=torch.long, device=device)
        if num_known:
            step(choose.doubled(tokens[:, :num_known]), choose.doubled(num_final))
        num_final, least_final = num_final + num_known, num_known
        guesses = tokens[:, num_known, None].repeat(1, window)
        ahead = torch.arange(2 * window, device=device)
        scored_as = ahead.clamp(max=window - 1)  # past the window, the last distribution stands in
        with one_torch_thread():
            for pixel in progress(range(num_known, num_pixels)):
                if pixel < least_final:
                    continue
                scores = choose.scores(step(choose.doubled(guesses), choose.doubled(num_final)))
                places = num_final[:, None] + ahead
                sampled = (scores[:, scored_as] + noise[places, rows]).argmax(-1)  # (batch, 2 * window)
                tokens.scatter_(1, places[:, :window] + 1, sampled[:, :window])
                num_held = (sampled[:, : window - 1] == guesses[:, 1:]).cumprod(1).sum(1)
                guesses = sampled.gather(1, num_held[:, None] + offsets)
                num_final = (num_final + num_held + 1).clamp(max=num_pixels)
                least_final = int(num_final.min()) if window > 1 else pixel + 1  # reading it stalls an accelerator
        return tokens[:, : 1 + num_pixels]
