"""The ViT as the `AutoBackbone` of stock segmenters, detectors and depth estimators."""

from typing import Any

import torch
from torch import Tensor
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_outputs import BackboneOutput
from transformers.utils import can_return_tuple

from .layers import select_hidden_states
from .vit import PatchViTModel, PatchViTPreTrainedModel
from .vit_config import PatchViTConfig


class PatchViTBackbone(BackboneMixin, PatchViTPreTrainedModel):
    """Returns the layers in `config.out_indices` as feature maps, as transformers' `Dinov2Backbone` does."""

    _auto_class = "AutoBackbone"
    skips_parameters = True  # of the blocks above the last feature map

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config)
        self.vit = PatchViTModel(config, add_pooling_layer=False)
        self.num_features = [config.hidden_size] * len(config.stage_names)
        self.post_init()

    @property
    def out_indices(self) -> list[int]:
        return self.config.out_indices or [self.config.num_hidden_layers]

    @out_indices.setter
    def out_indices(self, indices: list[int]) -> None:
        self.config.out_indices = list(indices)

    @property
    def out_features(self) -> list[str]:
        return self.config.out_features

    @out_features.setter
    def out_features(self, names: list[str]) -> None:
        self.config.out_features = names

    @can_return_tuple
    def forward(self, pixel_values: Tensor, *, output_hidden_states: Any = None, **kwargs: Any) -> BackboneOutput:
        config = self.config
        outputs = self.vit(pixel_values, output_hidden_states=True, may_drop_patches=False, return_dict=True, **kwargs)
        feature_maps = []
        for index in self.out_indices:
            tokens = outputs.hidden_states[index]
            if config.apply_layernorm:
                tokens = self.vit.norm(tokens)
            if config.reshape_hidden_states:
                feature_maps.append(self.vit.as_grid(tokens, pixel_values).contiguous())
            else:
                feature_maps.append(self._with_one_prefix_token(tokens))
        if output_hidden_states is None:
            output_hidden_states = config.output_hidden_states
        return BackboneOutput(
            feature_maps=tuple(feature_maps),
            hidden_states=select_hidden_states(outputs.hidden_states, output_hidden_states),
            attentions=outputs.attentions,
        )

    def _with_one_prefix_token(self, tokens: Tensor) -> Tensor:
        """DPT expects (batch, 1 + patches, width). Registers go, and the mean patch replaces a missing class token."""
        patches = tokens[:, self.config.num_prefix_tokens :]
        first = tokens[:, :1] if self.config.class_token else patches.mean(1, keepdim=True)
        return torch.cat([first, patches], dim=1)
