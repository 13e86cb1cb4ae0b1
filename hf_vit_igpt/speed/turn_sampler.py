"""The model's own sampling loop around faster blocks, for an iGPT that reads neighbours or has rotary positions."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.igpt_config import RASTER
from ..models.igpt_embeddings import rotary_angles, turns
from ..models.igpt_sampling import Reader
from .graph_layers import LayerGraph
from .onnx_decoder import bound_caches
from .predictive import NUM_PROBED, one_torch_thread

_MAX_SESSIONS = 2  # for a batch size, and for a shorter last batch


class _TurnGraph(LayerGraph):
    """The tokens of one diagonal see each other and the whole cache, so there is no mask.

    The runtime attends so to one sequence only. Tokens are therefore (tokens, batch, width), and images are more heads.
    """

    def __init__(self, model: Any, int8: bool, batch: int) -> None:
        config = model.config
        super().__init__(config.hidden_act, int8)
        self.num_heads, self.head_width = (
            batch * config.num_attention_heads,
            config.hidden_size // config.num_attention_heads,
        )
        self.batch, self.new_caches = batch, list[str]()
        hidden = self.input("tokens", np.float32, ["tokens", batch, config.hidden_size])
        positions, total = self.input("positions", np.int64, [1, "tokens"]), self.input("total", np.int32, [1])
        angles = rotary_angles(config, torch.arange(config.num_pixels)).get("angles")
        self.lengths = [self("Sub", total, np.array(1, np.int32)), total]
        self.rotation = [] if angles is None else [angles[0].cos(), angles[0].sin(), positions]
        for block in model.igpt.blocks:
            hidden = self.feed_forward(self.attend(hidden, block, self._mix), block)
        self.outputs = [self("MatMul", self.norm(hidden, model.igpt.norm), model.lm_head.weight.T), *self.new_caches]

    def _mix(self, fused: str) -> str:
        heads, width = self.num_heads, self.num_heads * self.head_width
        parts = [
            self("Reshape", part, [1, -1, width]) for part in self.several(3, "Split", fused, axis=2, num_outputs=3)
        ]
        shape: list[str | int] = [1, heads, "capacity", self.head_width]
        caches = [self.input(f"cache{len(self.new_caches) + index}", np.float32, shape) for index in range(2)]
        attributes = {"num_heads": heads, "kv_num_heads": heads, "causal": 0, "do_rotary": int(bool(self.rotation))}
        mixed, *new_caches = self.several(
            3, "GroupQueryAttention", *parts, *caches, *self.lengths, *self.rotation, **attributes
        )
        self.new_caches += new_caches
        return self("Reshape", mixed, [-1, self.batch, width // self.batch])


class OnnxReaders:
    def __init__(self, model: Any, int8: bool) -> None:
        self.model, self.int8 = model, int8
        self.sessions: dict[tuple[int, int], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}

    def __call__(self, batch: int) -> Reader:
        config, key, total = self.model.config, (batch, torch.get_num_threads()), 0
        if (session := self.sessions.get(key)) is None:
            session = _TurnGraph.session(self.model, self.int8, batch, num_threads=key[1])
            self.sessions = dict([*self.sessions.items(), (key, session)][-_MAX_SESSIONS:])
        run = bound_caches(session, config, batch, config.num_pixels)

        def read(tokens: Tensor, positions: Tensor) -> Tensor:
            nonlocal total
            if config.pixel_order == RASTER and len(positions) > 1:  # known pixels, which must not see ahead
                return torch.cat([read(tokens[:, [index]], positions[[index]]) for index in range(len(positions))], 1)
            total += len(positions)
            inputs = {
                "tokens": tokens.transpose(0, 1),
                "positions": positions[None],
                "total": torch.tensor([total]).int(),
            }
            return run((len(positions), batch), **inputs).transpose(0, 1)

        return read


def _own_reader(model: Any, stack: Callable[..., Tensor], batch: int) -> Reader:
    return model._reader(stack)


class TurnSampler:
    """`stack` runs the blocks in PyTorch. Without it, ONNX Runtime does."""

    def __init__(self, model: Any, stack: Callable[..., Tensor] | None, int8: bool) -> None:
        self.model, self.is_onnx = model, stack is None
        self.start = OnnxReaders(model, int8) if stack is None else partial(_own_reader, model, stack)

    def logits(self, pixels: Tensor, num_turns: int | None = NUM_PROBED) -> tuple[Tensor, Tensor]:
        """Of the first few turns of whole images with no class, and the positions that they are of."""
        config, embeddings, read = self.model.config, self.model.igpt.embeddings, self.start(len(pixels))
        times = turns(config, torch.arange(config.num_pixels, device=pixels.device))
        steps = [(times == time).nonzero()[:, 0] for time in times.unique()[:num_turns]]
        parts = [read(embeddings(embeddings.read(pixels, embeddings.sources(each)), each), each) for each in steps]
        return torch.cat(parts, dim=1), torch.cat(steps)

    def __call__(self, tokens: Tensor, num_known: int, condition: Tensor | None, *others: Any) -> Tensor:
        read = self.start(len(tokens if condition is None else condition))
        with one_torch_thread() if self.is_onnx else nullcontext():
            return self.model._sample_pixels(tokens, num_known, condition, *others, read)
