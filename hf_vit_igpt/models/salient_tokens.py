"""Training a ViT's upper blocks on a random subset of the patch tokens, in which the salient ones are likelier."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_ODDS = 1e-8  # every patch of a blank image must still be drawable
_LOWER_FRACTION = 0.6  # of the blocks


def count_lower_blocks(num_blocks: int) -> int:
    """How many blocks read every token. Below this depth, a token says too little about whether it is salient."""
    return int(num_blocks * _LOWER_FRACTION)


@torch.no_grad()
def draw_salient_tokens(tokens: Tensor, num_prefix_tokens: int, fraction: float) -> Tensor:
    """The indices, (batch, count), of the prefix tokens and of `fraction` of the patches in (batch, tokens, width).

    A patch's odds are its squared cosine distance from the image's mean patch. A small defect is then nearly always
    drawn, while a plain background is thinned out.
    """
    patches = tokens[:, num_prefix_tokens:].float()
    distances = 1 - F.cosine_similarity(patches, patches.mean(1, keepdim=True), dim=-1)  # (batch, patches)
    odds = distances.square().nan_to_num() + _MIN_ODDS
    num_drawn = max(1, round(fraction * patches.shape[1]))
    drawn = torch.multinomial(odds, num_drawn) + num_prefix_tokens
    prefix = torch.arange(num_prefix_tokens, device=tokens.device).expand(len(tokens), -1)
    return torch.cat([prefix, drawn], dim=1)


def take_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """From (batch or 1, tokens, width) to (batch, count, width)."""
    return torch.take_along_dim(tokens, indices[..., None], dim=1)
