"""The output layer and the likelihood of either kind of iGPT: over a palette, or over all colours."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .errors import InputError
from .igpt_config import IGPTConfig
from .igpt_mixture import Mixture, MixtureHead
from .igpt_neighbourhood import NEIGHBOURHOOD_RADIUS
from .igpt_order import Size
from .igpt_windows import window_margin
from .layers import output_layer
from .losses import IGNORED, dense_loss

_TILE_SIDE = 256


def make_pixel_head(config: IGPTConfig) -> nn.Module:
    if config.full_color:
        return MixtureHead(config)
    return output_layer(config.hidden_size, config.num_colors, bias=False)


def pixel_nats(config: IGPTConfig, logits: Tensor, labels: Tensor) -> Tensor:
    """The negative log-likelihood of each pixel, (batch, pixels). A label of -100 gives 0."""
    if config.full_color:
        nats = -Mixture.from_logits(config, logits).log_probabilities(labels.clamp(min=0))
        return nats * (labels != IGNORED)
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


def pixel_loss(
    config: IGPTConfig, logits: Tensor, labels: Tensor, smoothing: float = 0.0, denominator: Tensor | None = None
) -> Tensor:
    """Nats per labelled pixel. `denominator` is as in `dense_loss`."""
    if not config.full_color:
        return dense_loss(logits.transpose(1, 2), labels, smoothing, denominator=denominator)
    if smoothing:
        raise InputError("label_smoothing_factor needs a palette; it does not apply to a full_color model")
    if denominator is None:
        denominator = (labels != IGNORED).sum().clamp(min=1)
    return (pixel_nats(config, logits, labels).sum(1) / denominator).sum()


def nats_in_tiles(model: Any, input_ids: Tensor, size: Size) -> Tensor:
    """`pixel_nats` of whole images under a next-pixel model, in memory that does not grow with a large image.

    Each tile starts at a window's corner and is read with all the pixels that can affect it, so the result is the same.
    """
    config = model.config
    if config.attention_window is None:
        return pixel_nats(config, model(input_ids).logits, input_ids)
    margin = window_margin(config, NEIGHBOURHOOD_RADIUS)
    side = max(1, _TILE_SIDE // config.attention_window) * config.attention_window
    images = input_ids.unflatten(1, size)
    nats = torch.empty(images.shape, device=images.device)
    for top, left in itertools.product(range(0, size[0], side), range(0, size[1], side)):
        above = min(top, margin)
        beside = min(left, margin)
        tile = images[:, top - above : top + side + margin, left - beside : left + side + margin]
        logits = model(tile.flatten(1), image_sizes=tuple(tile.shape[1:])).logits
        tile_nats = pixel_nats(config, logits, tile.flatten(1)).view(tile.shape)
        nats[:, top : top + side, left : left + side] = tile_nats[:, above : above + side, beside : beside + side]
    return nats.flatten(1)
