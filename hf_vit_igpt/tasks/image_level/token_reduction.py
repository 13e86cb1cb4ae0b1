"""How many tokens `fast` may take from a trained model without harm.

The model has memorised its training images, so its score on them says nothing. They do show how far a reduction moves
the outputs. Those shifts are added to the held-out predictions, which tell how many images lie near a decision.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...models.base_config import REGRESSION
from ...models.evaluation import evaluation_mode
from ...models.losses import MULTI_LABEL
from ...speed.profiling import make_measuring_runner
from ...speed.reduction import NO_REDUCTION, TokenReduction
from ...speed.techniques import merging_obstacle
from ...speed.vit_graph import ViTOutputs
from ...speed.vit_runners import ViTRunner
from ..base.held_out import Predictions
from ..base.inference import Model
from .features import features_and_logits

NUM_IMAGES = 24

# Each leaves less work than the one before: from about 90% of the plain model's down to a third.
_REDUCTIONS = (
    TokenReduction(late_percent=30),
    TokenReduction(late_percent=50),
    TokenReduction(early_percent=20, late_percent=50),
    TokenReduction(side_percent=87, late_percent=50),
    TokenReduction(side_percent=75, late_percent=50),
    TokenReduction(side_percent=62, late_percent=50),
)
_MIN_PATCHES = 64  # with fewer, the blocks are too quick to be worth the search
_MAX_HELD_OUT_IMAGES = 500
_MAX_ACCURACY_LOSS = 0.005  # int8 may lose about as much again
_MAX_RELATIVE_SHIFT = 0.2  # of a regression's root mean squared error, which then grows by about 2%
_MAX_NEWLY_UNFAMILIAR = 0.02


class Outputs(NamedTuple):
    logits: Tensor  # (images, outputs)
    similarities: Tensor  # (images,), by the out-of-distribution detector


def can_reduce_tokens(model: Model) -> bool:
    return merging_obstacle(model) is None and model.config.count_patches() >= _MIN_PATCHES


def choose_token_reduction(model: Model, images: Sequence[Tensor], held_out: Predictions) -> TokenReduction:
    """The strongest harmless reduction. `images` are batches of one, and `held_out` is calibrated as `model` is."""
    runner = make_measuring_runner(model.base_model)
    plain = _predict(model, runner, images, NO_REDUCTION)
    rows = torch.linspace(0, len(held_out.outputs) - 1, min(len(held_out.outputs), _MAX_HELD_OUT_IMAGES)).long()

    def is_harmful(reduction: TokenReduction) -> bool:
        reduced = _predict(model, runner, images, reduction)
        drops = plain.similarities - reduced.similarities
        if _fraction_newly_unfamiliar(model, held_out.similarities[rows], drops) > _MAX_NEWLY_UNFAMILIAR:
            return True
        if model.config.problem_type == REGRESSION:
            errors = held_out.outputs - held_out.labels.reshape_as(held_out.outputs)
            shifts = reduced.logits - plain.logits
            return bool((_root_mean_square(shifts) > _MAX_RELATIVE_SHIFT * _root_mean_square(errors)).any())
        estimate = estimate_label_loss if model.config.problem_type == MULTI_LABEL else estimate_accuracy_loss
        return estimate(plain.logits, reduced.logits, held_out.outputs[rows]) > _MAX_ACCURACY_LOSS

    num_harmless = bisect_left(_REDUCTIONS, True, key=is_harmful)
    if num_harmless == 0:
        return NO_REDUCTION
    return replace(_REDUCTIONS[num_harmless - 1], min_patches=model.config.count_patches())


def estimate_accuracy_loss(plain: Tensor, reduced: Tensor, held_out: Tensor) -> float:
    """All are logits, (images, classes). The held-out ones are calibrated, so they tell what a changed label costs."""
    plain = plain - plain.mean(1, keepdim=True)
    reduced = reduced - reduced.mean(1, keepdim=True)
    # A factor that is common to all logits changes no label.
    factor = (plain * reduced).sum() / plain.square().sum()
    if not factor > 0:
        return 1.0
    probabilities = held_out.softmax(1)
    losses = []
    for shift in reduced / factor - plain:
        labels = (held_out + shift).argmax(1, keepdim=True)
        losses.append(probabilities.amax(1, keepdim=True) - probabilities.gather(1, labels))
    return float(torch.cat(losses).mean())


def estimate_label_loss(plain: Tensor, reduced: Tensor, held_out: Tensor) -> float:
    """As `estimate_accuracy_loss`, for a multi-label model: the further wrong labels for each label that is present."""
    probabilities = held_out.sigmoid()
    costs = (2 * probabilities - 1).abs()
    losses = [costs[(held_out + shift > 0) != (held_out > 0)].sum() for shift in reduced - plain]
    return float(torch.stack(losses).mean() / probabilities.sum())


def _fraction_newly_unfamiliar(model: Model, similarities: Tensor, drops: Tensor) -> float:
    assert model.ood_detector is not None
    threshold = float(model.ood_detector.threshold)
    is_familiar = similarities[:, None] >= threshold
    becomes_unfamiliar = similarities[:, None] - drops < threshold  # (held-out images, drops)
    return float((is_familiar & becomes_unfamiliar).float().mean())


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean(0).sqrt()


def _predict(model: Model, runner: ViTRunner, images: Sequence[Tensor], reduction: TokenReduction) -> Outputs:
    def run_backbone(pixel_values: Tensor, layers: Sequence[int], pooled_only: bool = False) -> list[Tensor]:
        return runner(pixel_values, ViTOutputs(layers=tuple(layers), reduction=reduction))

    assert model.ood_detector is not None
    vit = model.base_model
    vit.image_engine = run_backbone
    try:
        with evaluation_mode(model):
            results = [features_and_logits(model, {"pixel_values": image.to(model.device)}) for image in images]
    finally:
        del vit.image_engine
    vectors, logits = zip(*results, strict=True)
    return Outputs(torch.cat(logits).cpu(), model.ood_detector.similarity(torch.cat(vectors)).cpu())
