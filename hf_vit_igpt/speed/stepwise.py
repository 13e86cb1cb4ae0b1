"""The model's own sampling loop around faster blocks, for an iGPT that reads neighbours or has rotary positions."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..convert.runtime import onnxruntime
from ..models.base_model import VisionPreTrainedModel
from ..models.igpt_config import RASTER
from ..models.igpt_embeddings import decoding_steps, rotary_angles
from ..models.igpt_sampling import ColorChooser, Progress, Reader
from .graph_layers import LayerGraph, build_session
from .onnx_decoder import SessionWithCache
from .predictive import NUM_PROBED_STEPS, one_torch_thread

_MAX_SESSIONS = 2  # for a batch size, and for a shorter last batch


class _StepGraph(LayerGraph):
    """One decoding step. Its tokens see each other and the whole cache, so there is no attention mask.

    ONNX Runtime adds several tokens at once only to a single sequence. So the batch is folded into the heads, and
    hidden states are (tokens, batch, width).
    """

    def __init__(self, model: VisionPreTrainedModel, int8: bool, batch_size: int) -> None:
        config = model.config
        super().__init__(config.hidden_act, int8)
        self.batch_size = batch_size
        self.width = config.hidden_size
        self.num_heads = batch_size * config.num_attention_heads
        self.head_width = config.hidden_size // config.num_attention_heads
        self.updated_caches: list[str] = []

        hidden = self.input("tokens", np.float32, ["tokens", batch_size, config.hidden_size])
        positions = self.input("positions", np.int64, [1, "tokens"])
        self.length = self.input("length", np.int32, [1])  # of the cache, with this step's tokens
        self.last_index = self.node("Sub", self.length, np.array(1, np.int32))
        self.rotary_operands: list[Tensor | str] = []
        if config.rotary_base is not None:
            angles = rotary_angles(config, torch.arange(config.num_pixels))["angles"][0]  # (pixels, head width / 2)
            self.rotary_operands = [angles.cos(), angles.sin(), positions]
        for block in model.igpt.blocks:
            hidden = self.attention(hidden, block, self._attend)
            hidden = self.feed_forward(hidden, block)
        logits = self.node("MatMul", self.norm(hidden, model.igpt.norm), model.lm_head.weight.T)
        self.outputs = [logits, *self.updated_caches]

    def _attend(self, qkv: str) -> str:
        parts = self.multi_output_node(3, "Split", qkv, axis=2, num_outputs=3)
        query, key, value = (self.node("Reshape", part, [1, -1, self.batch_size * self.width]) for part in parts)
        cache_shape: list[str | int] = [1, self.num_heads, "capacity", self.head_width]
        key_cache = self.input(f"cache{len(self.updated_caches)}", np.float32, cache_shape)
        value_cache = self.input(f"cache{len(self.updated_caches) + 1}", np.float32, cache_shape)
        operands = [query, key, value, key_cache, value_cache, self.last_index, self.length, *self.rotary_operands]
        attended, *updated_caches = self.multi_output_node(
            3,
            "GroupQueryAttention",
            *operands,
            num_heads=self.num_heads,
            kv_num_heads=self.num_heads,
            causal=0,
            do_rotary=1 if self.rotary_operands else 0,
        )
        self.updated_caches += updated_caches
        return self.node("Reshape", attended, [-1, self.batch_size, self.width])


class StepwiseSampler:
    """`torch_stack` runs the blocks in PyTorch. Without it, ONNX Runtime does."""

    def __init__(self, model: VisionPreTrainedModel, torch_stack: Callable[..., Tensor] | None, int8: bool) -> None:
        self.model = model
        self.torch_stack = torch_stack
        self.int8 = int8
        self.sessions: dict[tuple[int, int], onnxruntime.InferenceSession] = {}  # by batch size and threads

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}  # a session cannot be copied

    def __call__(
        self, tokens: Tensor, num_known: int, condition: Tensor | None, choose: ColorChooser, progress: Progress
    ) -> Tensor:
        """Complete `tokens`, (batch, 1 + pixels), which hold the start token and `num_known` pixels."""
        batch_size = len(tokens) if condition is None else len(condition)  # guidance doubles the rows
        decode = self._start_decoding(batch_size)
        threads = one_torch_thread() if self.torch_stack is None else nullcontext()
        with threads:
            return self.model._sample_pixels(tokens, num_known, condition, choose, progress, decode)

    def logits(self, pixels: Tensor, num_steps: int | None = NUM_PROBED_STEPS) -> tuple[Tensor, Tensor]:
        """Feed whole images with no class to the decoder. Return the first steps' logits, and their positions."""
        config = self.model.config
        embeddings = self.model.igpt.embeddings
        decode = self._start_decoding(len(pixels))
        steps = decoding_steps(config, torch.arange(config.num_pixels, device=pixels.device))
        all_logits = []
        all_positions = []
        for step in steps.unique()[:num_steps]:
            positions = (steps == step).nonzero()[:, 0]
            ids = embeddings.read(pixels, embeddings.sources(positions))
            all_logits.append(decode(embeddings(ids, positions), positions))
            all_positions.append(positions)
        return torch.cat(all_logits, dim=1), torch.cat(all_positions)

    def _start_decoding(self, batch_size: int) -> Reader:
        """Return the function for one decoding step, with an empty cache."""
        if self.torch_stack is not None:
            return self.model._reader(self.torch_stack)
        config = self.model.config
        session = SessionWithCache(self._get_session(batch_size), config, batch_size, capacity=config.num_pixels)
        cache_length = 0

        def decode(tokens: Tensor, positions: Tensor) -> Tensor:
            nonlocal cache_length
            num_tokens = len(positions)
            if config.pixel_order == RASTER and num_tokens > 1:  # known pixels, which must not see later ones
                return torch.cat([decode(tokens[:, [index]], positions[[index]]) for index in range(num_tokens)], dim=1)
            cache_length += num_tokens
            logits = session.run(
                (num_tokens, batch_size),
                tokens=tokens.transpose(0, 1),
                positions=positions[None],
                length=torch.tensor([cache_length], dtype=torch.int32),
            )
            return logits.transpose(0, 1)  # (batch, tokens, colours)

        return decode

    def _get_session(self, batch_size: int) -> onnxruntime.InferenceSession:
        num_threads = torch.get_num_threads()
        session = self.sessions.get((batch_size, num_threads))
        if session is None:
            make_graph = partial(_StepGraph, self.model, self.int8, batch_size)
            session = build_session(make_graph, self.int8, ["step", self.model, batch_size], num_threads)
            newest = list(self.sessions.items())[-(_MAX_SESSIONS - 1) :]
            self.sessions = dict(newest)
            self.sessions[batch_size, num_threads] = session
        return session
