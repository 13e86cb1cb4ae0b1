"""The detection transformer (Carion et al., 2020)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput, can_return_tuple

from .arguments import refuse_unused_arguments
from .base_config import MAX_PATCHES
from .base_model import VisionPreTrainedModel
from .box_geometry import Labels
from .detection_outputs import DetectionOutput
from .detr_config import QueryDETRConfig
from .detr_loss import set_loss
from .detr_resnet import ResNet
from .embeddings import check_pixel_values, grid_to_tokens
from .errors import InputError
from .layers import MLP, Attention, BlockRunner, output_layer, select_hidden_states, with_std


@dataclass
class QueryDETRModelOutput(ModelOutput):
    last_hidden_state: Tensor | None = None  # (batch, queries, width)
    pooler_output: Tensor | None = None  # the mean of the encoder's unpadded cells
    hidden_states: tuple[Tensor, ...] | None = None  # the decoder's
    attentions: tuple[Tensor, ...] | None = None  # of the queries over the cells, (batch, heads, queries, cells)


def cell_positions(is_real: Tensor, width: int) -> Tensor:
    """Sines of each cell's place in its own image, from (batch, rows, columns) to (batch, cells, width)."""
    down = is_real.float().cumsum(1)
    across = is_real.float().cumsum(2)
    fractions = torch.stack([down / (down[:, -1:] + 1e-6), across / (across[:, :, -1:] + 1e-6)], dim=-1)
    periods = 10_000 ** (torch.arange(width // 4, device=is_real.device) / (width // 4))
    angles = 2 * math.pi * fractions[..., None] / periods  # (batch, rows, columns, 2, width / 4)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(3).flatten(1, 2)


class EncoderBlock(GradientCheckpointingLayer):
    """Post-norm. Positions join queries and keys in every block, and never values."""

    def __init__(self, config: QueryDETRConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.attention = Attention(width, config.num_attention_heads, dropout=config.attention_probs_dropout_prob)
        self.norm1 = nn.LayerNorm(width)
        self.mlp = MLP(width, config.intermediate_size or 4 * width, config.hidden_act)
        self.norm2 = nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def _attend(self, hidden: Tensor, positions: Tensor, mask: Tensor | None, explicit: bool) -> Tensor:
        with_positions = hidden + positions
        attended, _ = self.attention(with_positions, with_positions, hidden, mask, explicit)
        return self.norm1(hidden + self.dropout(attended))

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        return self.norm2(hidden + self.dropout(self.mlp(hidden)))

    def forward(self, hidden: Tensor, positions: Tensor, mask: Tensor | None, explicit: bool) -> Tensor:
        return self._feed_forward(self._attend(hidden, positions, mask, explicit))


class DecoderBlock(EncoderBlock):
    def __init__(self, config: QueryDETRConfig) -> None:
        super().__init__(config)
        self.cross_attention = Attention(config.hidden_size, self.attention.num_heads, dropout=self.attention.dropout)
        self.cross_norm = nn.LayerNorm(config.hidden_size)

    def forward(  # type: ignore[override]
        self, hidden: Tensor, queries: Tensor, keys: Tensor, cells: Tensor, mask: Tensor | None, explicit: bool
    ) -> tuple[Tensor, Tensor | None]:
        hidden = self._attend(hidden, queries, None, explicit)
        attended, weights = self.cross_attention(hidden + queries, keys, cells, mask, explicit)
        return self._feed_forward(self.cross_norm(hidden + self.dropout(attended))), weights


class QueryDETRPreTrainedModel(VisionPreTrainedModel):
    config_class = QueryDETRConfig
    base_model_prefix = "detr"
    main_input_name = "pixel_values"
    _no_split_modules = ["EncoderBlock", "DecoderBlock"]
    _keys_to_ignore_on_load_unexpected = [r"num_batches_tracked"]

    def depth_groups(self) -> list[nn.Module]:
        detr = self.base_model
        return [*detr.resnet.stages, detr.input_projection, *detr.encoder_blocks, *detr.decoder_blocks]

    def pretrained_part(self) -> nn.Module:
        return self.base_model.resnet

    def load_pretrained_part(self) -> None:
        if self.config.resnet_weights:
            self.base_model.resnet.load(self.config.resnet_weights)
            self.config.resnet_weights = None  # they are saved with the model

    def _freeze_first_stages(self) -> None:
        for stage in self.base_model.resnet.stages[: self.config.num_frozen_stages]:
            stage.requires_grad_(False)

    def _adapt(self, wanted: QueryDETRConfig) -> None:
        self._freeze_first_stages()  # loading makes new parameters


class QueryDETRModel(QueryDETRPreTrainedModel):
    _auto_class = "AutoModel"

    def __init__(self, config: QueryDETRConfig) -> None:
        super().__init__(config)
        self.resnet = ResNet(config)
        self.input_projection = nn.Conv2d(config.resnet_sizes[-1], config.hidden_size, 1)
        self.encoder_blocks = nn.ModuleList(EncoderBlock(config) for _ in range(config.num_hidden_layers))
        self.queries = with_std(nn.Embedding(config.num_queries, config.hidden_size), 1.0)
        self.decoder_blocks = nn.ModuleList(DecoderBlock(config) for _ in range(config.num_decoder_layers))
        self.norm = nn.LayerNorm(config.hidden_size)
        self._freeze_first_stages()
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.resnet.embedder

    def _encode(self, pixel_values: Tensor, pixel_mask: Tensor | None, explicit: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The cells and their positions, (batch, cells, width), and which are no padding, (batch, cells)."""
        check_pixel_values(pixel_values, 3)
        height, width = pixel_values.shape[2:]
        pixels_per_cell = 4 ** (len(self.config.resnet_depths) + 1)
        if not torch.compiler.is_compiling() and height * width > MAX_PATCHES * pixels_per_cell:
            raise InputError(f"an image of {height}x{width} pixels makes more than the limit of {MAX_PATCHES} cells")
        dtype = self.queries.weight.dtype
        grid = self.input_projection(self.resnet(pixel_values.to(dtype)))  # (batch, width, rows, columns)
        shown = torch.ones_like(grid[:, :1]) if pixel_mask is None else pixel_mask[:, None]
        is_real = F.interpolate(shown.float(), grid.shape[2:])[:, 0] > 0
        cells = grid_to_tokens(grid).to(dtype)
        positions = cell_positions(is_real, grid.shape[1]).to(dtype)
        for block in self.encoder_blocks:
            cells = block(cells, positions, is_real.flatten(1)[:, None, None], explicit)
        return cells, positions, is_real.flatten(1)

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> QueryDETRModelOutput:
        """`pixel_mask`, (batch, height, width), is 0 on padding. Hidden states have passed the final norm."""
        refuse_unused_arguments(self, kwargs)
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        cells, positions, is_real = self._encode(pixel_values, pixel_mask, run.explicit)
        keys = cells + positions
        queries = self.queries.weight.expand(cells.shape[0], -1, -1)
        hidden = torch.zeros_like(queries)
        run.keep(hidden)
        for block in self.decoder_blocks:
            hidden, weights = block(hidden, queries, keys, cells, is_real[:, None, None], run.explicit)
            normed = self.norm(hidden)
            run.keep(normed, weights)
            if self.config.norm_between_layers:
                hidden = normed
        pooled = (cells * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
        return QueryDETRModelOutput(
            last_hidden_state=self.norm(hidden),
            pooler_output=pooled,
            hidden_states=run.hidden_states,
            attentions=run.attentions,
        )


class QueryDETRForObjectDetection(QueryDETRPreTrainedModel):
    _auto_class = "AutoModelForObjectDetection"
    main_outputs = ("logits", "pred_boxes")

    def __init__(self, config: QueryDETRConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.detr = QueryDETRModel(config)
        self.classifier = output_layer(width, config.num_labels + 1)
        self.box_head = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), with_std(nn.Linear(width, 4), 0.02)
        )
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        labels: Labels | None = None,
        *,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> DetectionOutput:
        """`labels` is (batch, objects, 5): a class, or -100 for padding, and a box in the form of `pred_boxes`.

        transformers' list of `class_labels` and `boxes` works too.
        """
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        has_auxiliary_loss = labels is not None and self.config.auxiliary_loss
        needs_layers = has_auxiliary_loss or output_hidden_states is not False
        outputs = self.detr(pixel_values, pixel_mask, output_hidden_states=needs_layers, return_dict=True, **kwargs)
        earlier = outputs.hidden_states[1:-1] if has_auxiliary_loss else ()
        states = torch.stack([*earlier, outputs.last_hidden_state])  # (layers, batch, queries, width)
        with torch.autocast(states.device.type, enabled=False):  # bf16 would move a box by several pixels
            states = states.to(self.detr.norm.weight.dtype)
            logits = self.classifier(states)
            boxes = self.box_head(states).sigmoid()
        loss = None if labels is None else set_loss(self.config, logits, boxes, labels)
        return DetectionOutput(
            loss=loss,
            logits=logits[-1],
            pred_boxes=boxes[-1],
            hidden_states=select_hidden_states(outputs.hidden_states, output_hidden_states),
            attentions=outputs.attentions,
        )
