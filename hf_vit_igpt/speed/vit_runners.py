"""The ways to run a ViT. Each takes `pixel_values` and the `ViTOutputs` to compute, and returns those layers."""

from dataclasses import dataclass
from functools import partial
from math import prod
from threading import Lock
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.embeddings import Grid, check_pixel_values
from ..models.errors import InputError
from ..models.layers import run_blocks
from ..models.vit import PatchViTModel
from .graph import start_session
from .graph_layers import serialize_graph
from .memory import release_memory
from .merging import run_blocks_with_merging
from .openvino_session import OpenVinoSession
from .scheduling import CallPlan, fills_a_call, plan_calls
from .torch_stack import TorchStack
from .vit_graph import OnnxRuntimeViT, OpenVinoViT, ViTOutputs

_MAX_SESSIONS = 4  # each holds a copy of the weights


class ViTRunner(Protocol):
    def __call__(self, pixel_values: Tensor, outputs: ViTOutputs) -> list[Tensor]: ...


def reduced_grid(vit: PatchViTModel, pixel_values: Tensor, outputs: ViTOutputs) -> Grid:
    check_pixel_values(pixel_values, vit.config.num_channels)
    rows, columns = vit.config.patch_grid(*pixel_values.shape[-2:])
    return outputs.reduction.reduce_side(rows), outputs.reduction.reduce_side(columns)


class TorchRunner:
    """It runs any block on any device. In float32 it is the reference for the others."""

    def __init__(self, vit: PatchViTModel, bf16: bool = False) -> None:
        self.vit = vit
        self.stack = TorchStack(vit, bf16)

    def __call__(self, pixel_values: Tensor, outputs: ViTOutputs) -> list[Tensor]:
        config = self.vit.config
        blocks = self.stack.blocks
        reduction = outputs.reduction
        if reduction.side_percent < 100:
            size = [side * config.patch_size for side in reduced_grid(self.vit, pixel_values, outputs)]
            pixel_values = F.interpolate(pixel_values, size, mode="bilinear")
        hidden = self.vit.embeddings(pixel_values)
        options = self.vit.embeddings.block_options(pixel_values)
        with self.stack.autocast(hidden.device):
            if reduction.merges:
                percents = reduction.merge_percents(len(blocks))
                return [run_blocks_with_merging(blocks, hidden, percents, config.num_prefix_tokens, outputs.num_needed)]
            states = []
            for start, end in zip((0, *outputs.layers), outputs.layers, strict=False):
                hidden = run_blocks(blocks[start:end], hidden, outputs.num_needed, **options)
                states.append(hidden)
            return states


@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    in_openvino: bool  # otherwise in ONNX Runtime
    int8: bool = False
    allows_bf16: bool = False  # OpenVINO then computes in bf16 all that is not in int8, if the CPU can
    ranges: Tensor | None = None  # for static int8


class GraphRunner:
    """Runs `vit_graph.py` on a CPU. A session is built on first use, for each set of outputs and plan of calls."""

    def __init__(self, vit: PatchViTModel, options: GraphOptions) -> None:
        self.vit = vit
        self.options = options
        self.lock = Lock()
        self.sessions: dict[tuple, Any] = {}
        self.latest_positions = torch.empty(1, 0, 0, 0)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.vit, self.options)  # sessions and locks cannot be copied

    def __call__(self, pixel_values: Tensor, outputs: ViTOutputs) -> list[Tensor]:
        weight = self.vit.embeddings.patchify.weight
        if not weight.is_cpu or weight.dtype != torch.float32:
            raise InputError("an optimized model keeps its device and dtype: move the model first, then optimize it")
        grid = reduced_grid(self.vit, pixel_values, outputs)
        num_tokens = self.vit.config.num_prefix_tokens + prod(grid)
        plan = plan_calls(len(pixel_values), num_tokens)
        session = self._get_session(outputs, plan, fills_a_call(num_tokens))
        positions = self._get_positions(grid).numpy()

        def run(chunk: Tensor) -> list[Tensor]:
            arrays = session.run(None, {"pixel_values": chunk.numpy(), "positions": positions})
            return [torch.from_numpy(array) for array in arrays]

        by_layer = zip(*plan.map(run, pixel_values.float()), strict=True)
        return [torch.cat(chunks)[:, : outputs.num_needed] for chunks in by_layer]

    def _get_positions(self, grid: Grid) -> Tensor:
        """Resizing the table takes as long as a block does, so the latest is kept."""
        positions = self.latest_positions
        if positions.shape[1:3] != grid:
            table = self.vit.embeddings.positions_for(grid).detach()
            positions = table[:, -prod(grid) :].unflatten(1, grid).contiguous()  # (1, rows, columns, width)
            self.latest_positions = positions
        return positions

    def _get_session(self, outputs: ViTOutputs, plan: CallPlan, has_one_image: bool) -> Any:
        options = self.options
        per_tensor_scale = options.int8 and options.ranges is None and has_one_image
        key = (outputs, per_tensor_scale, plan.threads_per_call, plan.num_workers)
        with self.lock:
            session = self.sessions.pop(key, None)
            if session is None:
                session = self._start_session(outputs, plan, per_tensor_scale)
                release_memory()
            self.sessions[key] = session  # the last is the most recently used
            if len(self.sessions) > _MAX_SESSIONS:
                del self.sessions[next(iter(self.sessions))]
        return session

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _start_session(self, outputs: ViTOutputs, plan: CallPlan, per_tensor_scale: bool) -> Any:
        options = self.options
        vit = self.vit
        graph_class = OpenVinoViT if options.in_openvino else OnnxRuntimeViT
        make_graph = partial(graph_class, vit, outputs, options.int8, options.ranges, per_tensor_scale)
        key = [graph_class.__name__, vit, outputs, options.ranges, per_tensor_scale]
        arrays = serialize_graph(make_graph, options.int8, key)
        if options.in_openvino:
            return OpenVinoSession(arrays, plan.threads_per_call, plan.num_workers, options.allows_bf16)
        return start_session(arrays, plan.threads_per_call)
