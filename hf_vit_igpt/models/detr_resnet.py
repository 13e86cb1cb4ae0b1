"""transformers' ResNet as DETR uses it: with frozen batch norms, which are folded into the convolutions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import ResNetConfig, ResNetModel, initialization
from transformers.models.resnet.modeling_resnet import ResNetEmbeddings, ResNetEncoder

from .detr_config import QueryDETRConfig
from .errors import InputError, as_input_error
from .layers import with_std

_EPSILON = 1e-5


class FrozenNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.ones(width))
        self.bias = nn.Buffer(torch.zeros(width))
        self.running_mean = nn.Buffer(torch.zeros(width))
        self.running_var = nn.Buffer(torch.ones(width))

    def initialize(self) -> None:
        initialization.ones_(self.weight)
        initialization.zeros_(self.bias)
        initialization.zeros_(self.running_mean)
        initialization.ones_(self.running_var)


class FoldedConvolution(nn.Module):
    """A convolution with its frozen batch norm. Scaling the filters costs far less than scaling their outputs."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.convolution = with_std(plain.convolution, plain.convolution.weight[0].numel() ** -0.5)
        self.normalization = FrozenNorm(plain.convolution.out_channels)
        self.has_relu = isinstance(getattr(plain, "activation", None), nn.ReLU)

    def forward(self, grid: Tensor) -> Tensor:
        layer = self.convolution
        norm = self.normalization
        scale = norm.weight * (norm.running_var + _EPSILON).rsqrt()
        weight = layer.weight * scale[:, None, None, None]
        bias = norm.bias - norm.running_mean * scale
        grid = F.conv2d(grid, weight, bias, layer.stride, layer.padding)
        return grid.relu_() if self.has_relu else grid


class ResNet(nn.Module):
    def __init__(self, config: QueryDETRConfig) -> None:
        super().__init__()
        shape = {"hidden_sizes": config.resnet_sizes, "depths": config.resnet_depths, "layer_type": config.resnet_block}
        stock = ResNetConfig(embedding_size=config.resnet_stem_size, **shape)
        self.embedder = ResNetEmbeddings(stock)
        self.encoder = ResNetEncoder(stock)
        for name, module in list(self.named_modules()):
            if hasattr(module, "normalization"):
                self.set_submodule(name, FoldedConvolution(module))

    @property
    def stages(self) -> list[nn.Module]:
        return [self.embedder, *self.encoder.stages]

    def load(self, source: str) -> None:
        with as_input_error(f"cannot load resnet_weights={source}", OSError, ValueError):
            saved = ResNetModel.from_pretrained(source).state_dict()
        tensors = {name: value for name, value in saved.items() if not name.endswith("num_batches_tracked")}
        try:
            self.load_state_dict(tensors)
        except RuntimeError as error:
            raise InputError(f"resnet_weights={source} has another shape than the resnet_* fields give") from error

    def forward(self, pixel_values: Tensor) -> Tensor:
        grid = pixel_values.contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            grid = stage(grid)
        return grid
