"""The speed profile: what a run measures on a few training images, so that `fast` needs none."""

import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from ..hardware import has_fast_bf16
from ..models.base_model import VisionPreTrainedModel
from ..models.evaluation import evaluation_mode
from ..models.speed_profile import SpeedProfile
from ..models.vit import PatchViTModel
from .cache import fingerprint, load_or_build
from .ranges import RangeRecorder
from .reduction import TokenReduction
from .vit_graph import ViTOutputs
from .vit_runners import TorchRunner

logger = logging.getLogger(__name__)

# With other values, the same weights compute something else.
_MEANING_FIELDS = ("num_attention_heads", "hidden_act", "layer_norm_eps", "pooling", "norm_after_pooling")


@dataclass(frozen=True)
class Measurements:
    ranges: Tensor  # see `RangeRecorder`
    reduction: TokenReduction


def attach_speed_profile(model: VisionPreTrainedModel, measurements: Measurements) -> None:
    profile = SpeedProfile(measurements.ranges.shape[1])
    profile.ranges.copy_(measurements.ranges)
    profile.reduction.copy_(torch.tensor(astuple(measurements.reduction)))
    profile.fingerprint.copy_(_fingerprint_weights(model))
    model.set_speed_profile(profile)


def read_speed_profile(model: VisionPreTrainedModel) -> Measurements | None:
    """Return None if the model has no profile, or if its weights have changed since that was measured."""
    profile = model.speed_profile
    if profile is None:
        return None
    if not torch.equal(profile.fingerprint.cpu(), _fingerprint_weights(model)):
        logger.warning("The model has changed since its run measured its speed profile, so that is not used.")
        return None
    return Measurements(profile.ranges.cpu(), TokenReduction(*profile.reduction.tolist()))


def _fingerprint_weights(model: VisionPreTrainedModel) -> Tensor:
    settings = [getattr(model.config, name, None) for name in _MEANING_FIELDS]
    weights = [weight.cpu() for _, weight in sorted(model.named_parameters())]
    return torch.tensor(list(bytes.fromhex(fingerprint(settings, *weights))), dtype=torch.uint8)


def make_measuring_runner(vit: PatchViTModel) -> TorchRunner:
    """bf16 is exact enough for statistics."""
    return TorchRunner(vit, bf16=has_fast_bf16(vit.device.type == "cpu"))


def measure_ranges(vit: PatchViTModel, images: Sequence[Tensor]) -> Tensor:
    """The ranges of the activations for some images, each of which is a batch of one."""
    with evaluation_mode(vit):
        runner = make_measuring_runner(vit)
        recorder = RangeRecorder(runner.stack.blocks)
        with recorder.recording():
            for image in images:
                runner(image.to(vit.device), ViTOutputs(layers=(len(vit.blocks),)))
    return recorder.ranges()


def load_or_measure_ranges(vit: PatchViTModel, images: Sequence[Tensor]) -> Tensor:
    def measure() -> dict:
        return {"ranges": measure_ranges(vit, images).numpy()}

    return torch.from_numpy(load_or_build(measure, ["ranges", vit, *images], libraries=[])["ranges"])
