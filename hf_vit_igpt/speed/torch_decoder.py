"""The paper's iGPT's decoding step in PyTorch. Its shapes never change, so CUDA can replay it as one graph."""

import torch
from torch import Tensor

from ..models.base_model import VisionPreTrainedModel
from .predictive import Step
from .torch_stack import TorchStack


class _StaticCache:
    """A key-value cache that returns all its slots. The attention mask hides those that are not yet written."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.positions = torch.empty(0)  # (batch, new tokens), set before each pass
        self.layers: dict[int, Tensor] = {}  # (2, batch, heads, capacity, head width)

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        batch_size, num_heads, _, head_width = key.shape
        if layer not in self.layers:
            self.layers[layer] = key.new_zeros(2, batch_size, num_heads, self.capacity, head_width)
        slots = self.positions[:, None, :, None].expand_as(key)
        keys = self.layers[layer][0].scatter_(2, slots, key)
        values = self.layers[layer][1].scatter_(2, slots, value)
        return keys, values


class _CudaGraphStep:
    """Records a step of one token as a CUDA graph, and replays it. Unlike torch.compile, that needs no compiler."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, ids: Tensor, starts: Tensor) -> Tensor:
        if ids.shape[1] > 1:
            return self.step(ids, starts)
        with torch.cuda.device(ids.device):
            if self.graph is None:
                self.graph = self._record(ids, starts)
            self.ids.copy_(ids)
            self.starts.copy_(starts)
            self.graph.replay()
        return self.logits

    def _record(self, ids: Tensor, starts: Tensor) -> torch.cuda.CUDAGraph:
        self.ids = ids.clone()
        self.starts = starts.clone()
        # Recording allows no first-time set-up, so warm up first. A repeated step writes the same slots of the cache.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step(self.ids, self.starts)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self.logits = self.step(self.ids, self.starts)
        return graph


class TorchDecoder:
    """A `Decoder` for `PredictiveSampler`."""

    def __init__(self, model: VisionPreTrainedModel, stack: TorchStack) -> None:
        self.model = model
        self.stack = stack

    def window(self, batch_size: int) -> int:
        return 1

    def start(self, condition: Tensor, capacity: int) -> Step:
        model = self.model
        cache = _StaticCache(capacity)
        slots = torch.arange(capacity, device=condition.device)

        def step(ids: Tensor, starts: Tensor) -> Tensor:
            cache.positions = starts[:, None] + slots[: ids.shape[1]]
            positions = cache.positions.clamp(max=model.config.num_pixels - 1)  # guesses may reach past the last pixel
            tokens = model.igpt.embeddings(ids[..., None], positions)
            tokens = tokens + condition[:, None].to(tokens.dtype)
            mask = (slots <= cache.positions[..., None])[:, None]  # (batch, 1, new tokens, capacity)
            hidden = self.stack(tokens, mask=mask, cache=cache)
            return model.lm_head(model.igpt.norm(hidden))

        return _CudaGraphStep(step) if condition.is_cuda else step
