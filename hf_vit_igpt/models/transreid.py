"""TransReID (He et al., 2021): a ViT whose features match images of one person, vehicle or object."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput, can_return_tuple

from .base_config import height_and_width
from .layers import BlockRunner, LayerScale, with_std
from .transreid_config import TransReIDConfig
from .vit import ReadsViTCheckpoints, vit_block
from .vit_embeddings import PatchEmbeddings

UNKNOWN = -1  # a camera or a view


def jigsaw_groups(num_patches: int, num_groups: int, shift: int) -> list[list[int]]:
    """Patch numbers, dealt so that each group holds patches from far apart. `shift` counts the class token."""
    order = [(index + shift - 1) % num_patches for index in range(num_patches)]
    order += order[-2:-1] * (num_patches % 2)
    half, size = len(order) // 2, num_patches // num_groups
    dealt = [patch for pair in zip(order[:half], order[half:], strict=False) for patch in pair]
    return [dealt[group * size : (group + 1) * size] for group in range(num_groups)]


def _num_summarising(config: TransReIDConfig) -> int | None:
    """The class token stands for the image. Where there is none, the mean of all tokens does."""
    return 1 if config.class_token else None


class SideEmbeddings(nn.Module):
    """A vector for each camera and view. One that is unknown gets the mean of those that it could be."""

    def __init__(self, config: TransReIDConfig) -> None:
        super().__init__()
        sizes = max(1, len(config.cameras)), max(1, len(config.views)), config.hidden_size
        self.table = nn.Parameter(torch.empty(sizes))

    def initialize(self) -> None:
        initialization.normal_(self.table, std=0.02)

    def _weights(self, ids: Tensor | None, count: int) -> Tensor:
        ids = torch.tensor([UNKNOWN], device=self.table.device) if ids is None else ids
        return torch.where(ids[:, None] == UNKNOWN, 1 / count, F.one_hot(ids.clamp(min=0), count)).to(self.table.dtype)

    def forward(self, camera_ids: Tensor | None, view_ids: Tensor | None) -> Tensor:
        cameras, views = map(self._weights, (camera_ids, view_ids), self.table.shape)
        # Not a matrix product, which would be quantized.
        return ((cameras[:, :, None] * views[:, None, :])[..., None] * self.table).sum((1, 2))  # (batch or 1, width)


class Jigsaw(nn.Module):
    """A second last block, which reads each group of patches on its own."""

    def __init__(self, config: TransReIDConfig) -> None:
        super().__init__()
        self.config = config
        self.block = vit_block(config, config.num_hidden_layers - 1)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, hidden: Tensor, angles: Tensor | None = None) -> Tensor:
        config, first = self.config, self.config.num_prefix_tokens
        groups = jigsaw_groups(hidden.shape[1] - first, config.num_jigsaw_groups, config.jigsaw_shift)
        chosen = [token for group in groups for token in (*range(first), *(first + patch for patch in group))]

        def grouped(values: Tensor) -> Tensor:
            values = values.expand(hidden.shape[0], -1, -1).index_select(1, torch.tensor(chosen, device=hidden.device))
            return values.unflatten(1, (len(groups), -1)).flatten(0, 1)  # (batch * groups, tokens of a group, ...)

        angles = None if angles is None else grouped(angles)
        summaries, _ = self.block(grouped(hidden), num_queries=_num_summarising(config), angles=angles)
        return self.norm(summaries).mean(1).view(-1, len(groups), hidden.shape[-1])  # (batch, groups, width)


class TransReIDPreTrainedModel(ReadsViTCheckpoints):
    config_class = TransReIDConfig
    _adaptable_fields = ("image_size", "patch_stride", "num_channels")
    _added_parts = ("side", "jigsaw")

    @torch.no_grad()
    def _adapt(self, wanted: Any) -> None:
        backbone = self.base_model
        embeddings = backbone.embeddings
        embeddings.set_grid(wanted.patch_grid(*height_and_width(wanted.image_size)))
        embeddings.patchify.stride = (wanted.patch_stride or wanted.patch_size,) * 2
        self.config.update({"image_size": wanted.image_size, "patch_stride": wanted.patch_stride})
        embeddings.set_num_channels(wanted.num_channels)
        if any("jigsaw." in key for key in self.untrained_keys):
            backbone.jigsaw.block.load_state_dict(backbone.blocks[-1].state_dict())
            backbone.jigsaw.norm.load_state_dict(backbone.norm.state_dict())


class TransReIDModel(TransReIDPreTrainedModel):
    """`pooler_output` is the unit vector to match images by.

    `last_hidden_state` holds its parts, (batch, 1 + groups, width): the whole image's features, then each group's.
    """

    _auto_class = "AutoModel"

    def __init__(self, config: TransReIDConfig) -> None:
        super().__init__(config)
        self.embeddings = PatchEmbeddings(config, config.patch_stride)
        self.side = SideEmbeddings(config) if config.side_weight and (config.cameras or config.views) else None
        self.blocks = nn.ModuleList(vit_block(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.jigsaw = Jigsaw(config) if config.num_jigsaw_groups else None
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.patchify

    def _calibration_ids(self, index: int) -> dict[str, int]:
        places = {"camera_ids": self.config.cameras, "view_ids": self.config.views}
        return {name: index % len(known) for name, known in places.items() if known}

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        camera_ids: Tensor | None = None,
        view_ids: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """The ids count along `config.cameras` and `config.views`, with -1 for one that is unknown."""
        config = self.config
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        hidden = self.embeddings(pixel_values)
        if self.side is not None:
            hidden = hidden + config.side_weight * self.side(camera_ids, view_ids)[:, None]
        count, options = _num_summarising(config), self.embeddings.block_options(pixel_values)
        below = run(self.blocks[:-1], hidden, **options)
        parts = self.norm(run(self.blocks[-1:], below, num_needed=count, **options)[:, :count]).mean(1, keepdim=True)
        if self.jigsaw is not None:
            parts = torch.cat([parts, self.jigsaw(below, **options)], dim=1)
        joined = torch.cat([parts[:, 0], parts[:, 1:].flatten(1) / max(1, config.num_jigsaw_groups)], dim=1)
        return run.output(parts, F.normalize(joined))


def batch_hard_triplet_loss(features: Tensor, identities: Tensor) -> Tensor:
    """Each image's hardest positive should be nearer than its hardest negative, with a soft margin."""
    features = features.float()
    same_identity = identities[:, None] == identities
    with torch.no_grad():  # `cdist` only chooses the pairs, because some devices lack its backward pass
        distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
        positives = distances.masked_fill(~same_identity, -torch.inf).argmax(1)
        negatives = distances.masked_fill(same_identity, torch.inf).argmin(1)
    positive_distances = torch.linalg.vector_norm(features - features[positives], dim=1)
    negative_distances = torch.linalg.vector_norm(features - features[negatives], dim=1)
    has_negative = ~same_identity.all(1)
    return (F.softplus(positive_distances - negative_distances) * has_negative).mean()


def _neck(config: TransReIDConfig) -> nn.Sequential:
    """BNNeck: a batch norm that scales but does not shift, then a classifier without a bias."""
    width = config.hidden_size
    linear = with_std(nn.Linear(width, config.num_labels, bias=False), 0.001)
    return nn.Sequential(nn.BatchNorm1d(width, affine=False), LayerScale(width, 1.0), linear)


@dataclass
class ReidentificationOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # over the identities that the model was trained on
    embeddings: Tensor | None = None  # unit vectors, which match any identities
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class TransReIDForReidentification(TransReIDPreTrainedModel):
    _auto_class = "AutoModelForImageClassification"
    main_outputs = ("embeddings",)

    def __init__(self, config: TransReIDConfig) -> None:
        super().__init__(config)
        self.vit = TransReIDModel(config)
        self.classifier = nn.ModuleList(_neck(config) for _ in range(1 + config.num_jigsaw_groups))
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        camera_ids: Tensor | None = None,
        view_ids: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        smoothing: float = 0.0,
        **kwargs: Any,
    ) -> ReidentificationOutput:
        """`labels` are identities. The triplet loss needs several images of each in a batch."""
        outputs = self.vit(pixel_values, camera_ids, view_ids, return_dict=True, **kwargs)
        parts = outputs.last_hidden_state.unbind(1)
        logits = [neck(part) for neck, part in zip(self.classifier, parts, strict=True)]
        loss = None
        if labels is not None:
            whole, *groups = (
                F.cross_entropy(scores.float(), labels, label_smoothing=smoothing)
                + batch_hard_triplet_loss(part, labels)
                for scores, part in zip(logits, parts, strict=True)
            )
            loss = (whole + torch.stack(groups).mean()) / 2 if groups else whole
        return ReidentificationOutput(loss, logits[0], outputs.pooler_output, outputs.hidden_states, outputs.attentions)
