"""The ViT as an object detector: each patch proposes a box, and a second look corrects and classifies it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import can_return_tuple

from .arguments import refuse_unused_arguments
from .base_processor import resize
from .box_geometry import Labels, box_scale, centre_and_size, corners, cut_to_tile, split_labels
from .box_merging import choose_tried_tiles, prefers_tiles
from .detection_outputs import DetectionOutput
from .embeddings import check_pixel_values
from .errors import InputError
from .layers import with_std
from .losses import IGNORED
from .tiles import Tile, cover_with_tiles
from .vit import PatchViTModel, PatchViTPreTrainedModel
from .vit_config import PatchViTConfig
from .vit_detection_head import EVIDENCE_WIDTH, BoxProposer, FeatureMaps, Neck, SideRefiner, patch_centres, pool_boxes
from .vit_detection_loss import assign, box_loss, class_loss, objectness_loss, sample_proposals

Target = tuple[Tensor, Tensor]  # an image's classes, and the corners of its boxes as fractions of it


class _Candidates(NamedTuple):
    """The results for a batch of views, each of the size of a tile."""

    losses: Tensor | None  # (views,)
    logits: Tensor | None  # (views, patches, classes + 1)
    boxes: Tensor | None  # (views, patches, 4): corners, as fractions of the view
    novelty: Tensor  # (views,)


class PatchViTForObjectDetection(PatchViTPreTrainedModel):
    """Every patch gives one candidate. The processor's `post_process_object_detection` suppresses the duplicates.

    The backbone reads views of `config.image_size`. `config.detection_tiles` says what happens to an input of another
    size: it is `always` read in overlapping tiles, or `never`, and so resized. With `auto`, a large input is read in
    tiles if those look much more like the training images than the whole of it does.
    """

    _auto_class = "AutoModelForObjectDetection"
    main_outputs = ("logits", "pred_boxes")

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config)
        self.vit = PatchViTModel(config)
        self.neck = self._build_neck()
        self.proposer = BoxProposer()
        self.coarse_refiner = SideRefiner(band=0.15)
        self.fine_refiner = SideRefiner(band=0.05)
        # Not named `classifier`, or an image classifier's weights would load into it.
        self.box_classifier = with_std(nn.Linear(EVIDENCE_WIDTH, config.num_labels), 0.01)
        self.post_init()

    def _build_neck(self) -> Neck:
        config = self.config
        num_token_features = len(config.dense_layers) * config.hidden_size
        return Neck(num_token_features, config.num_channels, config.patch_size, config.detection_dropout)

    def _class_layers(self) -> list[nn.Module]:
        return [self.box_classifier]

    def _adapt(self, wanted: PatchViTConfig) -> None:
        channels_changed = wanted.num_channels != self.config.num_channels
        super()._adapt(wanted)
        if channels_changed:
            self.neck = self._build_neck().apply(self._init_weights).to(self.device, self.dtype)
            self.untrained_keys |= {f"neck.{name}" for name in self.neck.state_dict()}

    def _export_outputs(self, **inputs: Tensor) -> dict[str, Tensor]:
        """The graph reads one view. Its caller cuts the tiles, and needs `novelty` to decide whether to."""
        found = self._read_views(inputs["pixel_values"])
        assert found.logits is not None and found.boxes is not None
        return {"logits": found.logits, "pred_boxes": centre_and_size(found.boxes), "novelty": found.novelty}

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Labels | None = None,
        *,
        cached_tokens: Tensor | None = None,
        **kwargs: Any,
    ) -> DetectionOutput:
        """`labels` is (batch, objects, 5): a class, or -100 for padding, and a box in the form of `pred_boxes`.

        transformers' list of `class_labels` and `boxes` works too. In training mode, labels give the loss alone.
        `cached_tokens`, (tiles, layers, tokens, width), take the backbone's place. They are the tokens of
        `config.dense_layers`, before any norm, for each tile of each image in turn.
        """
        check_pixel_values(pixel_values, self.config.num_channels)
        backbone_outputs = self._requested_outputs(pixel_values, **kwargs)
        targets = None
        if labels is not None:
            split = split_labels(labels, self.config.num_labels, len(pixel_values))
            targets = [(classes, corners(boxes)) for classes, boxes in split]

        if pixel_values.shape[-2:] == self.config.tile_size:
            found = self._read_views(pixel_values, targets, cached_tokens)
            tiles = torch.tensor([0.0, 0, 1, 1], device=pixel_values.device).repeat(len(pixel_values), 1, 1)
        else:
            found, tiles = self._read_other_size(pixel_values, targets, cached_tokens)
        return DetectionOutput(
            loss=None if found.losses is None else found.losses.mean(),
            logits=None if found.logits is None else found.logits.to(self.dtype),
            pred_boxes=None if found.boxes is None else centre_and_size(found.boxes),
            tiles=tiles,
            hidden_states=backbone_outputs.get("hidden_states"),
            attentions=backbone_outputs.get("attentions"),
        )

    def _requested_outputs(
        self,
        pixel_values: Tensor,
        output_hidden_states: Any = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> Mapping[str, Any]:
        """The backbone's hidden states and attentions for the whole image, which take a pass of their own."""
        refuse_unused_arguments(self, kwargs)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if output_attentions is None:
            output_attentions = self.config.output_attentions
        if not output_hidden_states and not output_attentions:
            return {}
        views = torch.stack([self._resize_to_tile(image) for image in pixel_values])
        options = {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
        return self.vit(views, may_drop_patches=False, return_dict=True, **options)

    # Images of any size

    def _resize_to_tile(self, image: Tensor) -> Tensor:
        return resize(image.float(), self.config.tile_size).to(image.dtype)

    def _read_other_size(
        self, pixel_values: Tensor, targets: Sequence[Target] | None, cached_tokens: Tensor | None
    ) -> tuple[_Candidates, Tensor]:
        """Each image's candidates from all its views in one run, and the views' corners, (batch, views, 4)."""
        tokens_by_image: list[Tensor | None] = [None] * len(pixel_values)
        if cached_tokens is not None:
            if self.config.detection_tiles != "always":
                raise InputError(f"cached_tokens needs pixel_values of {self.config.tile_size} pixels")
            tokens_by_image = list(cached_tokens.chunk(len(pixel_values)))
        results = []
        corners_by_image = []
        for index, image in enumerate(pixel_values):
            target = None if targets is None else targets[index]
            found, tile_corners = self._read_image(image, target, tokens_by_image[index])
            results.append(found)
            corners_by_image.append(tile_corners)

        def join(name: str) -> Tensor | None:
            values = [getattr(found, name) for found in results]
            return None if values[0] is None else pad_sequence([each.flatten(0, 1) for each in values], True)

        image_losses = [found.losses.mean() for found in results if found.losses is not None]
        losses = torch.stack(image_losses) if image_losses else None
        novelty = torch.stack([found.novelty.mean() for found in results])
        return _Candidates(losses, join("logits"), join("boxes"), novelty), pad_sequence(corners_by_image, True)

    def _read_image(self, image: Tensor, target: Target | None, tokens: Tensor | None) -> tuple[_Candidates, Tensor]:
        config = self.config
        size = (image.shape[-2], image.shape[-1])
        tiles = cover_with_tiles(size, config.tile_size, config.tile_overlap)
        if config.detection_tiles != "always":
            whole = self._read_views(self._resize_to_tile(image)[None], None if target is None else [target])
            if not self._prefers_tiles(image, tiles, whole.novelty.item()):
                return whole, torch.tensor([[0.0, 0, 1, 1]], device=image.device)

        results = []
        for number, tile in enumerate(tiles):
            tile_targets = None
            if target is not None:
                boxes, is_visible = cut_to_tile(target[1], size, tile)
                tile_targets = [(target[0][is_visible], boxes[is_visible])]
            tile_tokens = None if tokens is None else tokens[number : number + 1]
            results.append(self._read_views(tile.cut(image)[None], tile_targets, tile_tokens))
        columns: list[Any] = [None if column[0] is None else torch.cat(column) for column in zip(*results, strict=True)]
        found = _Candidates(*columns)

        pixel_corners = [[tile.left, tile.top, tile.left + tile.width, tile.top + tile.height] for tile in tiles]
        tile_corners = (torch.tensor(pixel_corners) / box_scale(size)).to(image.device)
        if found.boxes is not None:
            low, high = tile_corners[:, None].chunk(2, dim=-1)
            found = found._replace(boxes=low.repeat(1, 1, 2) + found.boxes * (high - low).repeat(1, 1, 2))
        return found, tile_corners

    @torch.no_grad()
    def _prefers_tiles(self, image: Tensor, tiles: Sequence[Tile], whole_novelty: float) -> bool:
        if self.config.detection_tiles == "never":
            return False
        tried_tiles = [tiles[number] for number in choose_tried_tiles(len(tiles))]
        novelties = (float(self._read_views(tile.cut(image)[None]).novelty) for tile in tried_tiles)
        return prefers_tiles(image[0].numel() / math.prod(self.config.tile_size), whole_novelty, novelties)

    # Views of the size of a tile

    def patch_features(self, layers: Sequence[Tensor]) -> Tensor:
        """From the raw tokens of `config.dense_layers` to what the neck reads, (views, rows, columns, features)."""
        config = self.config
        patches = [tokens[:, config.num_prefix_tokens :] for tokens in layers]
        normed = [F.layer_norm(tokens, tokens.shape[-1:]) for tokens in patches[:-1]]
        normed.append(self.vit.norm(patches[-1]).to(patches[-1].dtype))
        return torch.cat(normed, dim=-1).unflatten(1, config.patch_grid(*config.tile_size))

    def _read_views(
        self, views: Tensor, targets: Sequence[Target] | None = None, cached_tokens: Tensor | None = None
    ) -> _Candidates:
        if cached_tokens is None:
            layers = self.vit.features(views, self.config.dense_layers, norm=False)
        elif torch.is_autocast_enabled(views.device.type):
            layers = list(cached_tokens.unbind(1))
        else:
            layers = list(cached_tokens.to(self.dtype).unbind(1))
        maps: FeatureMaps = self.neck(self.patch_features(layers), views.to(self.dtype))
        objectness, proposals = self.proposer(maps.features)  # (views, patches), (views, patches, 4)
        losses = None if targets is None else self._losses(maps, objectness, proposals, targets)
        if self.training and targets is not None:  # the second look at every patch would double the cost of a step
            return _Candidates(losses, None, None, maps.novelty)

        boxes = self.fine_refiner(maps.edges, self.coarse_refiner(maps.edges, proposals))
        class_logits = self.box_classifier(pool_boxes(maps.evidence, boxes)).float()
        # The softmax of these is the objectness times each class's probability, and then "no object", as in DETR.
        logits = torch.cat([class_logits.log_softmax(-1), -objectness[..., None]], dim=-1)
        return _Candidates(losses, logits, boxes / self._patches_per_side(boxes.device), maps.novelty)

    def _patches_per_side(self, device: torch.device) -> Tensor:
        return box_scale(self.config.patch_grid(*self.config.tile_size)).to(device)

    def _losses(self, maps: FeatureMaps, objectness: Tensor, proposals: Tensor, targets: Sequence[Target]) -> Tensor:
        """Each view's loss. Its objects share one weight, so that accumulation equals one large batch."""
        device = proposals.device
        # A row of padding gives even an image without objects something to assign its patches to.
        classes = pad_sequence([F.pad(each, (0, 1), value=IGNORED) for each, _ in targets], True, IGNORED)
        boxes = pad_sequence([F.pad(each, (0, 0, 0, 1)) for _, each in targets], True)
        centres = patch_centres(maps.features.shape[1], maps.features.shape[2], device)
        assignment = assign(centres, classes.to(device), boxes.to(device) * self._patches_per_side(device))
        losses = objectness_loss(objectness, proposals, assignment) + box_loss(proposals, assignment)

        jitter = self.config.box_jitter if self.training else 0.0
        refined, assignment = sample_proposals(proposals, assignment, jitter)
        for refiner in (self.coarse_refiner, self.fine_refiner):
            refined = refiner(maps.edges, refined.detach())
            losses = losses + box_loss(refined, assignment)
        class_logits = self.box_classifier(pool_boxes(maps.evidence, refined.detach()))
        return losses + class_loss(class_logits, assignment)
