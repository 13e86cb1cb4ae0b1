"""Predictive sampling (Wiggers and Hoogeboom, 2020), for the paper's iGPT.

With its Gumbel noise fixed in advance, each pixel is a function of those before it. A pass reads the last final pixel
and guesses at the next few. Its results are final for as long as the guesses were right, and its other results are the
next guesses. The image is the one that sampling pixel by pixel gives.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.base_config import VisionConfig
from ..models.igpt_sampling import ColorChooser, Progress

# A decoding step. It takes ids, (batch, n), and the position of each row's first id, (batch,).
# It returns logits, (batch, n, colours).
Step = Callable[[Tensor, Tensor], Tensor]
NUM_PROBED_STEPS = 8  # the decoding steps on which a sampler is compared with its model


class Decoder(Protocol):
    def window(self, batch_size: int) -> int:
        """How many tokens of each image a pass should read. Guessing pays only while a pass is bound by memory."""

    def start(self, condition: Tensor, capacity: int) -> Step:
        """Start decoding, with an empty cache of `capacity` tokens for each row of `condition`, (batch, width)."""


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """PyTorch has little to do between decoding steps, and its idle threads would spin on the decoder's cores."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


class PredictiveSampler:
    def __init__(self, config: VisionConfig, decoder: Decoder) -> None:
        self.config = config
        self.decoder = decoder

    def logits(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Feed known images with no class to the decoder. Return the first few pixels' logits, and their positions."""
        pixels = pixels[:, :NUM_PROBED_STEPS]
        batch_size, num_pixels = pixels.shape
        no_class = torch.zeros(batch_size, self.config.hidden_size, device=pixels.device)
        step = self.decoder.start(no_class, num_pixels)
        previous_pixels = F.pad(pixels, (1, -1), value=self.config.start_token_id)
        logits = step(previous_pixels, pixels.new_zeros(batch_size))
        return logits, torch.arange(num_pixels, device=pixels.device)

    def __call__(
        self, tokens: Tensor, num_known: int, condition: Tensor | None, choose: ColorChooser, progress: Progress
    ) -> Tensor:
        """Complete `tokens`, (batch, 1 + pixels), which hold the start token and `num_known` pixels."""
        batch_size = len(tokens)
        num_pixels = self.config.num_pixels
        device = tokens.device
        if condition is None:
            condition = torch.zeros(batch_size, self.config.hidden_size, device=device)
        window = self.decoder.window(len(condition))  # guidance doubles the rows
        # A window may reach past the last pixel. A finished image waits there for the others.
        step = self.decoder.start(condition, num_pixels + window)
        tokens = F.pad(tokens, (0, window))
        noise = torch.zeros(num_pixels + 2 * window, batch_size, self.config.num_colors, device=device)
        for pixel in range(num_known, num_pixels):  # in the order of the plain sampler, so a seed gives the same image
            noise[pixel] = choose.noise(noise[pixel])
        if num_known:
            step(choose.doubled(tokens[:, :num_known]), choose.doubled(tokens.new_zeros(batch_size)))

        num_final = tokens.new_full((batch_size,), num_known)  # the pixels of each image that will not change
        min_final = num_known
        guesses = tokens[:, num_known, None].repeat(1, window)  # the first of them is the last final pixel
        rows = torch.arange(batch_size, device=device)[:, None]
        # A pass samples two windows. Past the first, the last distribution stands in for those that are not known.
        offsets = torch.arange(2 * window, device=device)
        score_columns = offsets.clamp(max=window - 1)
        with one_torch_thread():
            for pixel in progress(range(num_known, num_pixels)):
                if pixel < min_final:
                    continue
                logits = step(choose.doubled(guesses), choose.doubled(num_final))
                scores = choose.scores(logits)[:, score_columns]  # (batch, 2 * window, colours)
                positions = num_final[:, None] + offsets
                sampled = (scores + noise[positions, rows]).argmax(-1)  # (batch, 2 * window)
                tokens.scatter_(1, positions[:, :window] + 1, sampled[:, :window])

                is_right = sampled[:, : window - 1] == guesses[:, 1:]
                num_right = is_right.cumprod(1).sum(1)  # up to the first wrong guess
                guesses = sampled.gather(1, num_right[:, None] + offsets[:window])
                num_final = (num_final + num_right + 1).clamp(max=num_pixels)
                if window > 1:  # reading a value makes an accelerator wait, and without guesses no pixel is skipped
                    min_final = int(num_final.min())
        return tokens[:, : 1 + num_pixels]
