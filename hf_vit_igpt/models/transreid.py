"""TransReID (He et al., 2021): a ViT whose features match images of one person, vehicle or object."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput, can_return_tuple

from .arguments import refuse_unused_arguments
from .base_config import height_and_width
from .layers import BlockRunner, LayerScale, with_std
from .losses import IGNORED, mean_of_counted
from .transreid_config import TransReIDConfig
from .vit import ReadsViTCheckpoints, vit_block
from .vit_embeddings import PatchEmbeddings

UNKNOWN = -1  # a camera or a view


def jigsaw_groups(num_patches: int, num_groups: int, shift: int) -> list[list[int]]:
    """Patch indices, shifted and shuffled so that each group holds distant patches. `shift` counts the class token."""
    order = [(index + shift - 1) % num_patches for index in range(num_patches)]
    if num_patches % 2:  # the authors' code repeats a patch, to have two equal halves
        order += order[-2:-1]
    half = len(order) // 2
    interleaved = [patch for pair in zip(order[:half], order[half:], strict=False) for patch in pair]
    size = num_patches // num_groups
    return [interleaved[group * size : (group + 1) * size] for group in range(num_groups)]


def _num_pooled_tokens(config: TransReIDConfig) -> int | None:
    """1 if the class token stands for the image, and None if the mean of all tokens does."""
    return 1 if config.class_token else None


class SideEmbeddings(nn.Module):
    """Side information embeddings (SIE): a vector for each camera and view. An unknown one gets the mean."""

    def __init__(self, config: TransReIDConfig) -> None:
        super().__init__()
        num_cameras = max(1, len(config.cameras))
        num_views = max(1, len(config.views))
        self.table = nn.Parameter(torch.empty(num_cameras, num_views, config.hidden_size))

    def initialize(self) -> None:
        initialization.normal_(self.table, std=0.02)

    def _weights(self, ids: Tensor | None, count: int) -> Tensor:
        ids = torch.tensor([UNKNOWN], device=self.table.device) if ids is None else ids
        return torch.where(ids[:, None] == UNKNOWN, 1 / count, F.one_hot(ids.clamp(min=0), count)).to(self.table.dtype)

    def forward(self, camera_ids: Tensor | None, view_ids: Tensor | None) -> Tensor:
        cameras = self._weights(camera_ids, self.table.shape[0])  # (batch or 1, cameras)
        views = self._weights(view_ids, self.table.shape[1])
        weights = cameras[:, :, None] * views[:, None, :]
        # A sum and not a matrix product, which int8 engines would quantize.
        return (weights[..., None] * self.table).sum((1, 2))  # (batch or 1, width)


class Jigsaw(nn.Module):
    """A second last block, which reads each group of patches on its own."""

    def __init__(self, config: TransReIDConfig) -> None:
        super().__init__()
        self.config = config
        self.block = vit_block(config, config.num_hidden_layers - 1)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, hidden: Tensor, angles: Tensor | None = None) -> Tensor:
        config = self.config
        first = config.num_prefix_tokens
        groups = jigsaw_groups(hidden.shape[1] - first, config.num_jigsaw_groups, config.jigsaw_shift)
        chosen: list[int] = []
        for group in groups:  # each group gets the prefix tokens too
            chosen += range(first)
            chosen += [first + patch for patch in group]

        def split_into_groups(values: Tensor) -> Tensor:
            values = values.expand(hidden.shape[0], -1, -1).index_select(1, torch.tensor(chosen, device=hidden.device))
            return values.unflatten(1, (len(groups), -1)).flatten(0, 1)  # (batch * groups, tokens of a group, ...)

        angles = None if angles is None else split_into_groups(angles)
        summaries, _ = self.block(split_into_groups(hidden), num_queries=_num_pooled_tokens(config), angles=angles)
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

    def _calibration_ids(self, index: int) -> dict[str, int]:
        places = {"camera_ids": self.config.cameras, "view_ids": self.config.views}
        return {name: index % len(known) for name, known in places.items() if known}

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        camera_ids: Tensor | None = None,
        view_ids: Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """The ids index `config.cameras` and `config.views`, with -1 for one that is unknown."""
        refuse_unused_arguments(self, kwargs)
        config = self.config
        hidden = self.embeddings(pixel_values)
        if self.side is not None:
            hidden = hidden + config.side_weight * self.side(camera_ids, view_ids)[:, None]
        options = self.embeddings.block_options(pixel_values)
        num_pooled = _num_pooled_tokens(config)
        run = BlockRunner(config, output_hidden_states, output_attentions)
        shared = run(self.blocks[:-1], hidden, **options)  # the input of both the last block and the jigsaw block
        hidden = run(self.blocks[-1:], shared, num_needed=num_pooled, **options)
        parts = self.norm(hidden[:, :num_pooled]).mean(1, keepdim=True)  # (batch, 1, width)
        if self.jigsaw is not None:
            parts = torch.cat([parts, self.jigsaw(shared, **options)], dim=1)
        local_features = parts[:, 1:].flatten(1) / max(1, config.num_jigsaw_groups)
        return run.output(parts, F.normalize(torch.cat([parts[:, 0], local_features], dim=1)))


def batch_hard_triplet_loss(features: Tensor, identities: Tensor) -> Tensor:
    """Each image's hardest positive should be nearer than its hardest negative, with a soft margin."""
    features = features.float()
    is_labelled = identities != IGNORED
    is_positive = identities[:, None] == identities
    is_negative = ~is_positive & is_labelled
    with torch.no_grad():  # `cdist` only chooses the pairs, because some devices lack its backward pass
        distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
        positives = distances.masked_fill(~is_positive, -torch.inf).argmax(1)
        negatives = distances.masked_fill(~is_negative, torch.inf).argmin(1)
    positive_distances = torch.linalg.vector_norm(features - features[positives], dim=1)
    negative_distances = torch.linalg.vector_norm(features - features[negatives], dim=1)
    losses = F.softplus(positive_distances - negative_distances) * is_negative.any(1)
    return mean_of_counted(losses, is_labelled)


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
            losses = []  # the whole image's, and then each jigsaw group's
            for part_logits, part in zip(logits, parts, strict=True):
                identity_losses = F.cross_entropy(
                    part_logits.float(), labels, reduction="none", label_smoothing=smoothing
                )
                losses.append(
                    mean_of_counted(identity_losses, labels != IGNORED) + batch_hard_triplet_loss(part, labels)
                )
            loss = losses[0]
            if len(losses) > 1:
                loss = (loss + torch.stack(losses[1:]).mean()) / 2
        return ReidentificationOutput(
            loss=loss,
            logits=logits[0],
            embeddings=outputs.pooler_output,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
