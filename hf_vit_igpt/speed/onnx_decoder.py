"""ONNX Runtime as the back end of iGPT's sampler."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..convert.runtime import onnxruntime
from ..models.base_model import VisionPreTrainedModel
from ..models.igpt_config import WAVEFRONT
from ..models.igpt_decoder import Step
from ..models.igpt_order import Size, rotary_angles
from ..models.igpt_windows import WindowSlots
from ..threads import one_torch_thread
from .decoder_graph import DecoderGraph, GlobalDecoderGraph, Int8DiagonalGraph, WindowDecoderGraph
from .graph_layers import build_session

_MAX_SESSIONS = 2  # for a batch size, and for a shorter last batch


def _input_arrays(tokens: Tensor, others: dict[str, Tensor]) -> dict[str, np.ndarray]:
    inputs = {"tokens": tokens.transpose(0, 1), **others}
    return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}


class _SessionWithCache:
    """A session of a `DecoderGraph`, bound to an empty key-value cache, which each call updates in place."""

    def __init__(self, session: onnxruntime.InferenceSession, capacity: int) -> None:
        self.session = session
        self.binding = session.io_binding()
        self.hidden_output, *cache_outputs = session.get_outputs()
        self.caches = []  # the binding does not keep them alive
        self.length = 0  # how many tokens have been read
        _, self.num_heads, _, self.head_width = session.get_inputs()[-1].shape
        for index, output in enumerate(cache_outputs):
            dtype = np.int8 if "int8" in output.type else np.float32
            zeros = np.zeros((1, self.num_heads, capacity, self.head_width), dtype)
            cache = onnxruntime.OrtValue.ortvalue_from_numpy(zeros)
            self.binding.bind_ortvalue_input(f"cache{index}", cache)
            self.binding.bind_ortvalue_output(output.name, cache)
            self.caches.append(cache)

    def run(self, tokens: Tensor, **others: Tensor) -> Tensor:
        """From (batch, tokens, width) to the same shape."""
        arrays = _input_arrays(tokens, others)  # must outlive the call
        for name, array in arrays.items():
            self.binding.bind_cpu_input(name, array)
        hidden = torch.empty(arrays["tokens"].shape)
        self.binding.bind_output(self.hidden_output.name, "cpu", 0, np.float32, hidden.shape, hidden.data_ptr())
        self.session.run_with_iobinding(self.binding)
        self.length += len(hidden)
        return hidden.transpose(0, 1)


class _SessionWithGrowingCache:
    """The same for an `Int8DiagonalGraph`, each of whose calls returns longer caches."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self.session = session
        self.length = 0
        self.caches = {
            each.name: np.empty([0 if side == "slots" else side for side in each.shape], np.int8)
            for each in session.get_inputs()
            if each.name.startswith("cache")
        }

    def run(self, tokens: Tensor, **others: Tensor) -> Tensor:
        hidden, *caches = self.session.run(None, _input_arrays(tokens, others) | self.caches)
        self.caches = dict(zip(self.caches, caches, strict=True))
        self.length += len(hidden)
        return torch.from_numpy(hidden).transpose(0, 1)


class OnnxDecoder:
    """A `Decoder`. A graph is for one batch size, and is built on first use."""

    def __init__(self, backbone: VisionPreTrainedModel, int8: bool) -> None:
        self.backbone = backbone
        self.int8 = int8
        self.sessions: dict[tuple[int, int], onnxruntime.InferenceSession] = {}  # by batch size and threads
        self.num_calls = 0
        self.graph_class: type[DecoderGraph] = GlobalDecoderGraph
        if backbone.config.attention_window is not None:
            self.graph_class = WindowDecoderGraph
        elif int8 and backbone.config.pixel_order == WAVEFRONT:
            self.graph_class = Int8DiagonalGraph

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}  # a session cannot be copied

    @contextmanager
    def __call__(self, batch_size: int, size: Size) -> Iterator[Step]:
        config = self.backbone.config
        session = self._get_session(batch_size)
        # PyTorch has little to do between decoding steps, and its idle threads would spin on the session's cores.
        with one_torch_thread():
            if self.graph_class is Int8DiagonalGraph:
                yield partial(self._step, _SessionWithGrowingCache(session))
            elif self.graph_class is GlobalDecoderGraph:
                yield partial(self._step, _SessionWithCache(session, config.num_pixels))
            else:
                slots = WindowSlots(config, size)
                yield partial(self._step_in_windows, _SessionWithCache(session, slots.capacity), slots)

    def _step(self, session: _SessionWithCache | _SessionWithGrowingCache, tokens: Tensor, positions: Tensor) -> Tensor:
        inputs = {"length": torch.tensor([session.length + len(positions)], dtype=torch.int32)}
        if self.backbone.config.rotary_base is not None:
            inputs["positions"] = positions[None]
        return session.run(tokens, **inputs)

    def _step_in_windows(
        self, session: _SessionWithCache, slots: WindowSlots, tokens: Tensor, positions: Tensor
    ) -> Tensor:
        read, is_visible = slots.windows(positions)
        inputs = {
            "written": slots.own(positions)[:, None].expand(1, session.num_heads, -1, session.head_width),
            "read": read,
            "score_bias": torch.where(is_visible, 0.0, -torch.inf),
        }
        for angles in rotary_angles(self.backbone.config, positions, slots.size).values():
            inputs.update(cos=angles.cos(), sin=angles.sin())
        return session.run(tokens, **inputs)

    def _get_session(self, batch_size: int) -> onnxruntime.InferenceSession:
        self.num_calls += 1
        num_threads = torch.get_num_threads()
        session = self.sessions.get((batch_size, num_threads))
        if session is None:
            # The first call was the probe of `optimize`. If real calls need another session, free that one's weights.
            num_kept = 0 if self.num_calls == 2 else _MAX_SESSIONS - 1
            self.sessions = dict(list(self.sessions.items())[len(self.sessions) - num_kept :])
            make_graph = partial(self.graph_class, self.backbone, self.int8, batch_size)
            session = build_session(make_graph, self.int8, ["decoder", self.backbone, batch_size], num_threads)
            self.sessions[batch_size, num_threads] = session
        return session
