"""iGPT's decoding step in PyTorch, with shapes that never change, so that CUDA can replay it as one graph."""

import torch
from torch import Tensor

from ..models.base_model import VisionPreTrainedModel
from .predictive import Step
from .torch_stack import TorchStack


class _FixedCache:
    """Hands attention all its slots, written or not. The mask hides those that are not."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.positions = torch.empty(0)  # (batch, new tokens), set before each pass
        self.layers: dict[int, Tensor] = {}

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            self.layers[layer] = key.new_zeros(2, *key.shape[:2], self.capacity, key.shape[3])
        slots = self.positions[:, None, :, None].expand_as(key)
        return self.layers[layer][0].scatter_(2, slots, key), self.layers[layer][1].scatter_(2, slots, value)


class _Replayed:
    """Records a step of one token as a CUDA graph. Unlike torch.compile, that needs no compiler."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, ids: Tensor, starts: Tensor) -> Tensor:
        if ids.shape[1] > 1:
            return self.step(ids, starts)
        with torch.cuda.device(ids.device):
            if self.graph is None:
                self.ids, self.starts = ids.clone(), starts.clone()
                # Recording allows no first-time set-up. Repeating a step is harmless: it writes the same slots.
                side = torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    self.step(self.ids, self.starts)
                torch.cuda.current_stream().wait_stream(side)
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=side):
                    self.logits = self.step(self.ids, self.starts)
            self.ids.copy_(ids)
            self.starts.copy_(starts)
            self.graph.replay()
        return self.logits


class TorchDecoder:
    def __init__(self, model: VisionPreTrainedModel, stack: TorchStack) -> None:
        self.model, self.stack = model, stack

    def window(self, batch: int) -> int:
        return 1

    def start(self, condition: Tensor, capacity: int) -> Step:
        model, cache = self.model, _FixedCache(capacity)
        slots = torch.arange(capacity, device=condition.device)

        def step(ids: Tensor, starts: Tensor) -> Tensor:
            cache.positions = starts[:, None] + slots[: ids.shape[1]]
            tokens = model.igpt.embeddings(ids[..., None], cache.positions.clamp(max=model.config.num_pixels - 1))
            mask = (slots <= cache.positions[..., None])[:, None]  # (batch, 1, new tokens, capacity)
            hidden = self.stack(tokens + condition[:, None].to(tokens.dtype), mask=mask, cache=cache)
            return model.lm_head(model.igpt.norm(hidden))

        return _Replayed(step) if condition.is_cuda else step
