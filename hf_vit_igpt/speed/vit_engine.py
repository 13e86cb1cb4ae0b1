"""The engine of a ViT: choosing its runner by a race, and deciding what each call computes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..convert.to_openvino import has_openvino
from ..models.errors import InputError
from ..models.vit import PatchViTModel
from .guarding import describe_error, describe_mismatch, has_hooks, make_probe_input
from .race import PLAIN, TORCH_BF16, pick_fastest
from .reduction import NO_REDUCTION, TokenReduction
from .techniques import Techniques, onnx_obstacle
from .vit_graph import ViTOutputs
from .vit_runners import GraphOptions, GraphRunner, TorchRunner, ViTRunner

logger = logging.getLogger(__name__)

_NUM_PROBED_BLOCKS = 2  # all blocks do the same work, so a race and a probe need only the first few


class ViTEngine:
    """The `image_engine` of a `PatchViTModel`. The first call of each kind is compared with PyTorch."""

    def __init__(self, vit: PatchViTModel, runner: ViTRunner, reduction: TokenReduction, is_lossy: bool) -> None:
        self.vit = vit
        self.runner = runner
        self.reduction = reduction
        self.is_lossy = is_lossy
        self.plain = TorchRunner(vit)
        # Blocks that already have hooks get a runner that calls them. Only later hooks need the fallback.
        self.had_hooks = self._has_hooks()
        self.is_trusted: dict[ViTOutputs, bool] = {}

    def __call__(self, pixel_values: Tensor, layers: Sequence[int], pooled_only: bool = False) -> list[Tensor]:
        """The tokens after each number of blocks in `layers`. With `pooled_only`, they are only fit to be pooled."""
        outputs = ViTOutputs(layers=tuple(sorted(set(layers))))
        if pooled_only:
            config = self.vit.config
            num_needed = None if config.pools_patches else config.num_pooled_tokens
            outputs = replace(outputs, num_needed=num_needed, reduction=self._reduction_for(pixel_values))
        if self._needs_plain_layers(pixel_values) or not self._check(pixel_values, outputs):
            states = self.plain(pixel_values, replace(outputs, reduction=NO_REDUCTION))
        else:
            states = self.runner(pixel_values, outputs)
        return [states[outputs.layers.index(layer)] for layer in layers]

    def _reduction_for(self, pixel_values: Tensor) -> TokenReduction:
        if pixel_values.ndim != 4:  # the runner refuses it
            return NO_REDUCTION
        num_patches = prod(self.vit.config.patch_grid(*pixel_values.shape[-2:]))
        return self.reduction if num_patches >= self.reduction.min_patches else NO_REDUCTION

    def _has_hooks(self) -> bool:
        return has_hooks(self.vit.embeddings) or has_hooks(self.vit.blocks)

    def _needs_plain_layers(self, pixel_values: Tensor) -> bool:
        needs_gradients = torch.is_grad_enabled() and pixel_values.requires_grad
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return needs_gradients or is_traced or pixel_values.numel() == 0 or (self._has_hooks() and not self.had_hooks)

    def _check(self, pixel_values: Tensor, outputs: ViTOutputs) -> bool:
        if outputs not in self.is_trusted:
            mismatch = find_mismatch(self.vit, self.runner, pixel_values[:1], outputs, self.is_lossy)
            if mismatch is not None:
                logger.warning(f"The engine is not used, and the model runs as it is: {mismatch}.")
            self.is_trusted[outputs] = mismatch is None
        return self.is_trusted[outputs]


@torch.no_grad()
def find_mismatch(
    vit: PatchViTModel, runner: ViTRunner, pixel_values: Tensor, outputs: ViTOutputs, is_lossy: bool
) -> str | None:
    """Compare a runner with PyTorch in float32, on the same tokens. Describe what is wrong, or return None."""
    with torch.autocast(pixel_values.device.type, enabled=False):
        expected = TorchRunner(vit)(pixel_values, outputs)  # outside the `try`, as it also refuses bad input
        try:
            found = runner(pixel_values, outputs)
        except InputError:
            raise
        except Exception as error:  # the runtimes share no error class
            return describe_error(error)

    def by_layer(states: list[Tensor]) -> dict[str, Tensor]:
        # Rounding changes which tokens merge. Single tokens may then differ widely, so their mean is judged.
        return {str(index): each.mean(1) if outputs.reduction.merges else each for index, each in enumerate(states)}

    return describe_mismatch(by_layer(found), by_layer(expected), is_lossy)


def list_runners(
    vit: PatchViTModel, techniques: Techniques, ranges: Tensor | None
) -> dict[str, Callable[[], ViTRunner]]:
    """The runners that the techniques allow, by name, from the most exact to the least."""
    runners: dict[str, Callable[[], ViTRunner]] = {}
    in_torch_bf16: dict[str, Callable[[], ViTRunner]] = {TORCH_BF16: partial(TorchRunner, vit, bf16=True)}
    if onnx_obstacle(vit) is not None:
        return in_torch_bf16 if techniques.bf16 else {PLAIN: partial(TorchRunner, vit)}
    if techniques.are_named and techniques.bf16:  # OpenVINO uses bf16 only on a CPU that has it
        return in_torch_bf16

    def add_graph(name: str, **options: Any) -> None:
        runners[name] = partial(GraphRunner, vit, GraphOptions(**options))

    if not techniques.are_named:
        runners[PLAIN] = partial(TorchRunner, vit)
    if not techniques.int8:
        add_graph("ONNX Runtime in float32", in_openvino=False)
        if has_openvino():
            add_graph("OpenVINO in float32", in_openvino=True)
        return runners

    if techniques.bf16 and has_openvino():
        add_graph("OpenVINO in bf16", in_openvino=True, allows_bf16=True)
    elif techniques.bf16:
        runners |= in_torch_bf16
    if ranges is None:
        add_graph("ONNX Runtime in dynamic int8", in_openvino=False, int8=True)
    else:
        add_graph("ONNX Runtime in static int8", in_openvino=False, int8=True, ranges=ranges)
        if has_openvino():
            add_graph("OpenVINO in static int8", in_openvino=True, int8=True, ranges=ranges, allows_bf16=True)
    return runners


@torch.no_grad()
def install_vit_engine(vit: PatchViTModel, techniques: Techniques, ranges: Tensor | None) -> str | None:
    """Give the ViT the fastest runner. If that fails its probe, describe the mismatch and leave the ViT as it is."""
    runners = list_runners(vit, techniques, ranges)
    is_lossy = techniques.is_lossy
    reduction = techniques.reduction
    probe = make_probe_input(vit)
    first_blocks = ViTOutputs(layers=(min(_NUM_PROBED_BLOCKS, len(vit.blocks)),))

    def prepare(make_runner: Callable[[], ViTRunner]) -> Callable[[], object]:
        return partial(make_runner(), probe, first_blocks)

    config = vit.config
    work = ["vit", probe.shape, config.patch_size, config.num_attention_heads, repr(vit.blocks[0])]
    name = pick_fastest({name: partial(prepare, make) for name, make in runners.items()}, work)
    if name == PLAIN and reduction == NO_REDUCTION:
        return None
    mismatch = find_mismatch(vit, runners[name](), probe, first_blocks, is_lossy)
    if mismatch is None:
        logger.info(f"The ViT runs in {name}{reduction.describe()}.")
        vit.image_engine = ViTEngine(vit, runners[name](), reduction, is_lossy)
    return mismatch
