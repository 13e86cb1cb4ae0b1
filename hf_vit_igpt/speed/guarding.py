"""Checks on an engine: it must know every layer that it replaces, and its outputs must match the plain model's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from ..convert.checking import LOSSY_TOLERANCE, TOLERANCE
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.igpt_order import decoding_steps
from ..models.igpt_windows import WindowAttention
from ..models.layers import MLP, Block, DropPath, LayerScale, RMSNorm, SelfAttention, has_custom_attention

# The layers of a block that the ONNX graphs and token merging implement, by name and class.
_SUPPORTED_LAYERS: dict[str, tuple[type, ...]] = {
    "": (Block,),
    "norm1": (nn.LayerNorm, RMSNorm),
    "attention": (SelfAttention, WindowAttention),
    "attention.qkv": (nn.Linear,),
    "attention.query_norm": (nn.Identity,),
    "attention.key_norm": (nn.Identity,),
    "attention.out": (nn.Linear,),
    "scale1": (nn.Identity, LayerScale),
    "norm2": (nn.LayerNorm, RMSNorm),
    "mlp": (MLP,),
    "mlp.fc1": (nn.Linear,),
    "mlp.fc2": (nn.Linear,),
    "scale2": (nn.Identity, LayerScale),
    "dropout": (nn.Dropout,),
    "drop_path": (DropPath,),
}
_MAX_PROBE_PATCHES_A_SIDE = 16
_MAX_PROBE_PIXELS = 128
_NUM_PROBED_STEPS = 8  # the decoding steps on which a sampler is compared with its model


def has_hooks(module: nn.Module) -> bool:
    """Whether any of its layers has a forward hook, or a `forward` that replaces that of its class."""
    return any(each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in module.modules())


def find_unsupported_layer(backbone: VisionPreTrainedModel) -> str | None:
    """Describe the first thing in the blocks that only PyTorch can run, or return None."""
    is_igpt = backbone.main_input_name == "input_ids"
    if has_hooks(backbone.blocks) or (not is_igpt and has_hooks(backbone.embeddings)):
        return "a forward hook"
    if has_custom_attention(backbone.config):
        return "a custom attention function"
    if getattr(backbone.config, "rotary_base", None) and not is_igpt:  # an iGPT's sampler implements them
        return "rotary positions"
    activation = ACT2FN[backbone.config.hidden_act]
    supported = _SUPPORTED_LAYERS | {"mlp.activation": (type(activation),)}
    for block in backbone.blocks:
        for name, layer in block.named_modules():
            if type(layer) not in supported.get(name, ()):
                return f"{type(layer).__name__} as {name or 'a block'}"
    return None


class UnlessHooked:
    """Calls `fast`, or `plain` while `watched` has a hook, because an engine would not call the hook."""

    def __init__(self, fast: Callable[..., Any], plain: Callable[..., Any], watched: nn.Module) -> None:
        self.fast = fast
        self.plain = plain
        self.watched = watched

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        function = self.plain if has_hooks(self.watched) else self.fast
        return function(*inputs, **options)


@torch.no_grad()
def probe_block_engines(model: VisionPreTrainedModel, is_lossy: bool) -> str | None:
    """Run the backbone's engine and the sampler beside the plain blocks. Describe a mismatch, or return None."""
    backbone = model.base_model
    engine = getattr(backbone, "engine", None)
    if engine is None:
        return None
    probe = make_probe_input(model)
    found = dict(backbone(probe, return_dict=True))
    backbone.engine = None
    expected = dict(backbone(probe, return_dict=True))
    backbone.engine = engine

    if getattr(model, "sampling_decoder", None) is not None:
        decoded, positions = decode_known_images(model, probe, _NUM_PROBED_STEPS)
        found["decoded"] = backbone.norm(decoded)
        expected["decoded"] = expected["last_hidden_state"][:, positions]
    return describe_mismatch(found, expected, is_lossy)


def decode_known_images(model: Any, pixels: Tensor, num_steps: int | None = None) -> tuple[Tensor, Tensor]:
    """Feed images to an optimized iGPT's decoder step by step. Return the last block's outputs, and their positions."""
    backbone = model.base_model
    size = backbone.check_size()
    all_positions = torch.arange(pixels.shape[1], device=pixels.device)
    tokens = backbone.embeddings(backbone.neighbour_ids(pixels, size), all_positions)
    steps = decoding_steps(model.config, all_positions, size)
    step_positions = [all_positions[steps == step] for step in steps.unique()[:num_steps]]
    with model.sampling_decoder(len(pixels), size) as run_blocks:
        outputs = [run_blocks(tokens[:, positions], positions) for positions in step_positions]
    return torch.cat(outputs, dim=1), torch.cat(step_positions)


def make_probe_input(model: VisionPreTrainedModel) -> Tensor:
    config = model.config
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        num_pixels = config.num_pixels if config.reads_neighbours else min(_MAX_PROBE_PIXELS, config.num_pixels)
        return torch.randint(config.vocab_size, (1, num_pixels), generator=generator).to(model.device)
    max_side = _MAX_PROBE_PATCHES_A_SIDE * config.patch_size
    size = [min(side, max_side) for side in height_and_width(config.image_size)]
    # Enlarged noise is smooth, and so more like a photo than white noise is.
    noise = torch.randn(1, config.num_channels, 8, 8, generator=generator)
    return F.interpolate(noise, size, mode="bilinear").to(model.device)


def describe_error(error: Exception) -> str:
    """The runtimes' messages are long, and end with the cause."""
    return " ".join(str(error).split())[-200:]


def describe_mismatch(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], is_lossy: bool) -> str | None:
    """Compare an engine's named outputs with the plain model's. Describe too large a difference, or return None."""
    for name in expected:
        reference = expected[name].float()
        error = found[name].float() - reference
        if is_lossy or expected[name].dtype != torch.float32:
            is_close = error.norm() <= LOSSY_TOLERANCE * reference.norm()
        else:
            is_close = error.abs().max() <= TOLERANCE * max(1.0, float(reference.abs().max()))
        if not is_close:
            return f"its outputs differ from the plain model's by {float(error.abs().max()):.2g} on a probe input"
    return None
