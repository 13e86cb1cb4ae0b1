"""What keeps a fast path honest: it declines blocks that it does not know, and must agree with the plain model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from ..convert.checking import LOSSY_TOLERANCE, TOLERANCE
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.layers import MLP, Block, DropPath, LayerScale, RMSNorm, SelfAttention

# All that the ONNX graphs and token merging can stand in for. A part of any other name or class is declined.
_KNOWN_PARTS: dict[str, tuple[type, ...]] = {
    "": (Block,),
    "attention": (SelfAttention,),
    "mlp": (MLP,),
    "dropout": (nn.Dropout,),
    "drop_path": (DropPath,),
    **dict.fromkeys(("norm1", "norm2"), (nn.LayerNorm, RMSNorm)),
    **dict.fromkeys(("scale1", "scale2"), (nn.Identity, LayerScale)),
    **dict.fromkeys(("attention.query_norm", "attention.key_norm"), (nn.Identity,)),
    **dict.fromkeys(("attention.qkv", "attention.out", "mlp.fc1", "mlp.fc2"), (nn.Linear,)),
}
_MAX_PATCHES_A_SIDE, _MAX_PIXELS = 16, 128


def has_hooks(module: nn.Module) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part) for part in module.modules())


def unknown_part(backbone: Any) -> str | None:
    """Of the blocks, in words."""
    if has_hooks(backbone.blocks):
        return "a forward hook"
    if getattr(backbone.config, "rotary_base", None) and backbone.main_input_name != "input_ids":
        return "rotary positions"
    known = _KNOWN_PARTS | {"mlp.activation": (type(ACT2FN[backbone.config.hidden_act]),)}
    for name, part in (each for block in backbone.blocks for each in block.named_modules()):
        if type(part) not in known.get(name, ()):
            return f"{type(part).__name__} as {name or 'a block'}"
    return None


class UnlessHooked:
    """A fast path that gives way to the plain one while `watched` has a hook, which it would not call."""

    def __init__(self, fast: Any, plain: Callable[..., Tensor], watched: nn.Module) -> None:
        self.fast, self.plain, self.watched = fast, plain, watched

    def __call__(self, *inputs: Any, **options: Any) -> Tensor:
        return (self.plain if has_hooks(self.watched) else self.fast)(*inputs, **options)


def _probe(model: VisionPreTrainedModel) -> Tensor:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        count = config.num_pixels if config.reads_neighbours else min(_MAX_PIXELS, config.num_pixels)
        return torch.randint(config.num_colors, (1, count), generator=generator)
    size = [min(side, _MAX_PATCHES_A_SIDE * config.patch_size) for side in height_and_width(config.image_size)]
    blotches = torch.randn(1, config.num_channels, 8, 8, generator=generator)  # more like a photo than noise is
    return F.interpolate(blotches, size, mode="bilinear")


@torch.no_grad()
def disagreement(optimized: VisionPreTrainedModel, is_lossy: bool, is_merging: bool) -> str | None:
    """How far the fast paths are from the model's own modules on a probe input, if that is too far.

    A merged patch has its partner's features, so merging answers only for the pooled output.
    """
    judged = "pooler_output" if is_merging else "last_hidden_state"
    backbone, probe = optimized.base_model, _probe(optimized).to(optimized.device)
    engine, backbone.engine = backbone.engine, None
    expected = backbone(probe, pooled_only=True, return_dict=True)[judged]
    sampler = getattr(optimized, "sampler", None)
    backbone.engine = engine
    pairs = [(backbone(probe, pooled_only=True, return_dict=True)[judged], expected)]
    if sampler is not None:
        logits, positions = sampler.fast.logits(probe)
        pairs.append((logits, optimized.lm_head(expected[:, positions])))
    return difference(pairs, is_lossy)


def difference(pairs: Iterable[tuple[Tensor, Tensor]], is_lossy: bool) -> str | None:
    """Between what a fast path found and what the plain model gives, if it is too large."""
    for found, wanted in pairs:
        error, size = (found - wanted).float(), wanted.float()
        if is_lossy or wanted.dtype != torch.float32:
            is_near = error.norm() <= LOSSY_TOLERANCE * size.norm()
        else:
            is_near = error.abs().max() <= TOLERANCE * max(1.0, float(size.abs().max()))
        if not is_near:
            return f"its outputs differ from the plain model's by {float(error.abs().max()):.2g} on a probe input"
    return None
