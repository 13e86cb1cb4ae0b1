"""A distribution over all 8-bit colours: a discretised mixture of logistics (Salimans et al., 2017).

A pixel's error is its colour minus a predicted one, in the channels of `decorrelate`. Within one component of the
mixture, each channel's error is logistic around a linear function of the errors of the channels before it.
"""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .igpt_colors import MAX_LEVEL, decorrelate, pack_colors, recorrelate, unpack_colors
from .igpt_config import IGPTConfig
from .igpt_neighbourhood import Neighbourhood
from .layers import output_layer

_NUM_FILTER_TAPS = 12  # the nearest neighbours, of which the predicted colour is a weighted sum
# The head's outputs are multiplied by this where a small change of them moves a mean by many levels.
_GAIN = 0.25
_TYPICAL_LOG_SCALES = (1.5, 0.0, 0.0, 1.5)  # of photos, for each decorrelated channel
_CONTRAST_EXPONENT = 0.7  # errors grow with the local contrast, but less than in proportion
_LOG_SCALE_RANGE = (-4.0, 8.0)  # from all the probability on one level, to far wider than all levels


def _channel_pairs(num_channels: int) -> list[tuple[int, int]]:
    """Each channel with each later one, which depends on it."""
    return list(combinations(range(num_channels), 2))


def _parameter_counts(config: IGPTConfig) -> list[int]:
    """How many logits of the weights, offsets, log scales and couplings a pixel has."""
    channels = config.color_channels
    return [config.num_mixture_components * count for count in (1, channels, channels, len(_channel_pairs(channels)))]


@dataclass(frozen=True)
class Mixture:
    """The parts of a full-colour model's `logits`. Positions are the last axis."""

    prediction: Tensor  # (batch, channels, positions), in levels
    weight_logits: Tensor  # (batch, components, positions)
    offsets: Tensor  # (batch, channels, components, positions): each mean, in units of its scale
    log_scales: Tensor  # (batch, channels, components, positions)
    couplings: Tensor  # (batch, pairs of channels, components, positions)

    @classmethod
    def from_logits(cls, config: IGPTConfig, logits: Tensor) -> "Mixture":
        """`logits` is (batch, positions, parameters)."""
        counts = [config.color_channels, *_parameter_counts(config)]
        prediction, weight_logits, *others = logits.float().transpose(1, 2).split(counts, dim=1)
        num_components = config.num_mixture_components
        offsets, log_scales, couplings = (
            part.unflatten(1, (part.shape[1] // num_components, num_components)) for part in others
        )
        return cls(prediction, weight_logits, offsets, log_scales.clamp(*_LOG_SCALE_RANGE), couplings)

    @property
    def num_channels(self) -> int:
        return self.prediction.shape[1]

    def log_probabilities(self, ids: Tensor) -> Tensor:
        """Of the colours `ids`, (batch, positions). The levels 0 and 255 also get the tails beyond them."""
        levels = unpack_colors(ids, self.num_channels, dim=1)
        errors = decorrelate(levels - self.prediction)[:, :, None].unbind(1)  # each (batch, 1, positions)
        residuals = [error.expand_as(self.weight_logits) for error in errors]
        for (earlier, later), coupling in zip(_channel_pairs(self.num_channels), self.couplings.unbind(1), strict=True):
            residuals[later] = residuals[later] - coupling * errors[earlier]
        bin_width = (-self.log_scales).exp()  # one level, in units of the scale
        centre = torch.stack(residuals, dim=1) * bin_width - self.offsets

        # sigmoid(b) - sigmoid(a) = sigmoid(b) * sigmoid(-a) * (1 - exp(a - b)), which loses no digits in the tails.
        half_width = bin_width / 2
        has_upper_edge = (levels < MAX_LEVEL).float()[:, :, None]
        has_lower_edge = (levels > 0).float()[:, :, None]
        log_bins = (
            has_upper_edge * F.logsigmoid(half_width + centre)
            + has_lower_edge * F.logsigmoid(half_width - centre)
            + has_upper_edge * has_lower_edge * (-torch.expm1(-bin_width)).log()
        )
        return (log_bins.sum(1) + self.weight_logits.log_softmax(1)).logsumexp(1)

    def colors(self, components: Tensor, noise: Tensor) -> Tensor:
        """The ids for chosen `components`, (batch, positions), and standard logistic `noise` in each channel."""

        def select(values: Tensor) -> Tensor:
            return values.gather(2, components[:, None, None].expand(-1, values.shape[1], 1, -1))[:, :, 0]

        errors = (select(self.offsets) + noise) * select(self.log_scales).exp()  # (batch, channels, positions)
        couplings = select(self.couplings)
        levels = torch.zeros_like(errors)
        for channel in range(self.num_channels):
            for pair, (earlier, later) in enumerate(_channel_pairs(self.num_channels)):
                if later == channel:
                    errors[:, channel] += couplings[:, pair] * errors[:, earlier]
            levels[:, channel] = (self.prediction + recorrelate(errors))[:, channel].round().clamp(0, MAX_LEVEL)
            # Later channels depend on the rounded level, as they do in `log_probabilities`.
            errors[:, channel] = decorrelate(levels - self.prediction)[:, channel]
        return pack_colors(levels, dim=1)


class MixtureHead(nn.Module):
    """From hidden states to each pixel's `Mixture`.

    It predicts a filter for each pixel, which all channels share, and applies that to the neighbours' exact values.
    So the prediction is finer than the hidden states' own precision, and the logits are always float32.
    """

    def __init__(self, config: IGPTConfig) -> None:
        super().__init__()
        self.config = config
        self.output = output_layer(config.hidden_size, _NUM_FILTER_TAPS + sum(_parameter_counts(config)))

    def forward(self, hidden: Tensor, neighbour_ids: Tensor) -> Tensor:
        config = self.config
        neighbourhood = Neighbourhood.from_ids(config, neighbour_ids[..., :_NUM_FILTER_TAPS])
        outputs = self.output(hidden).transpose(1, 2).contiguous().float()  # (batch, outputs, positions)
        taps, weight_logits, offsets, log_scales, couplings = outputs.split(
            [_NUM_FILTER_TAPS, *_parameter_counts(config)], dim=1
        )
        prediction = neighbourhood.reference + (_GAIN * taps[:, None] * neighbourhood.differences).sum(2)

        typical = outputs.new_tensor(_TYPICAL_LOG_SCALES[: config.color_channels])[:, None]
        expected = typical + _CONTRAST_EXPONENT * neighbourhood.log_contrast  # (batch, channels, positions)
        # The components start at different widths, or they would all learn the same.
        spread = torch.linspace(-1, 1, config.num_mixture_components, device=outputs.device)[:, None]
        log_scales = log_scales + (expected[:, :, None] + spread).flatten(1, 2)
        return torch.cat([prediction, weight_logits, offsets, log_scales, _GAIN * couplings], dim=1).transpose(1, 2)
