"""iGPT's heads: next-pixel prediction, masked-pixel prediction and classification."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.utils import can_return_tuple

from .errors import InputError
from .igpt import IGPTModel, IGPTPreTrainedModel, OutputWithCache, accepts_past_key_values
from .igpt_config import CAUSAL, MASKED, IGPTConfig
from .igpt_filling import FillingMixin
from .igpt_generate import PixelGenerationMixin
from .igpt_likelihood import make_pixel_head, pixel_loss
from .igpt_sampling import SamplingMixin
from .layers import output_layer, with_std
from .losses import IGNORED, classification_loss


@dataclass
class PixelModelingOutput(OutputWithCache):
    loss: Tensor | None = None
    logits: Tensor | None = None  # (batch, pixels, colours or mixture parameters); row i is about pixel i
    cache: Any = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


def random_mask(shape: tuple[int, ...], ratio: float, generator: torch.Generator | None = None) -> Tensor:
    """Hides each pixel with probability `ratio`, and at least one in every image."""
    draws = torch.rand(shape, generator=generator)
    return (draws < ratio) | (draws == draws.amin(-1, keepdim=True))


def _with_objective(config: IGPTConfig, objective: str, other_class: str) -> IGPTConfig:
    if config.objective not in (None, objective):
        raise InputError(
            f"this model has the {config.objective} objective, not the {objective} one: load it with {other_class}, "
            f"or pass objective={objective!r} to train it anew"
        )
    config = copy.deepcopy(config)
    config.objective = objective
    config._check_color_fields()
    return config


def _pixel_logits(model: Any, hidden: Tensor, input_ids: Tensor | None, image_sizes: Tensor | None) -> Tensor:
    if not model.config.full_color:
        return model.lm_head(hidden)
    backbone = model.igpt
    return model.lm_head(
        hidden, backbone.neighbour_ids(backbone.check_pixels(input_ids), backbone.check_size(image_sizes))
    )


class IGPTForCausalImageModeling(PixelGenerationMixin, SamplingMixin, IGPTPreTrainedModel, GenerationMixin):
    """Predicts each pixel from those before it. `labels` are the pixels themselves, unshifted."""

    _auto_class = "AutoModelForCausalLM"  # transformers has no Auto class for causal image models

    def __init__(self, config: IGPTConfig) -> None:
        config = _with_objective(config, CAUSAL, "IGPTForMaskedImageModeling")
        super().__init__(config)
        self.igpt = IGPTModel(config)
        self.lm_head = make_pixel_head(config)
        self.class_embeddings = None
        if config.class_conditional:
            self.class_embeddings = with_std(nn.Embedding(config.num_labels, config.hidden_size), 0.02)
        self.post_init()

    def _class_layers(self) -> list[nn.Module]:
        return [] if self.class_embeddings is None else [self.class_embeddings]

    def _export_inputs(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        class_ids = torch.arange(len(encoded["input_ids"])) % self.config.num_labels
        return encoded | {"class_ids": class_ids} if self.config.class_conditional else encoded

    def _complete(self, pixels: Tensor, region: Tensor, **options: Any) -> Tensor:
        """Resample `pixels`, (batch, pixels), where `region`, (pixels,), is true."""
        num_kept = int((~region).sum())
        if region[:num_kept].any():
            raise InputError("a next-pixel model can only continue downwards; inpainting needs a masked-pixel one")
        return self.sample(len(pixels), prefix=pixels[:, :num_kept], **options)

    def _condition(self, class_ids: Tensor | None) -> Tensor | None:
        if class_ids is None:
            return None
        if self.class_embeddings is None:
            raise InputError("this model was not trained with class_conditional, so it takes no class")
        condition = self.class_embeddings(class_ids)  # (batch, width)
        if self.training:  # drop some classes, so that the model and its backbone also work without one
            condition = condition * (torch.rand_like(condition[:, :1]) >= self.config.class_dropout)
        return condition

    def count_loss_pixels(self, batch: Mapping[str, Any]) -> Tensor:
        return (batch["labels"] != IGNORED).sum(1)

    @can_return_tuple
    @accepts_past_key_values
    def forward(
        self,
        input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        image_sizes: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        class_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        smoothing: float = 0.0,
        loss_denominator: Tensor | None = None,
        **kwargs: Any,
    ) -> PixelModelingOutput:
        outputs = self.igpt(
            input_ids,
            image_sizes=image_sizes,
            inputs_embeds=inputs_embeds,
            condition=self._condition(class_ids),
            cache=cache,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        logits = _pixel_logits(self, outputs.last_hidden_state, input_ids, image_sizes)
        loss = None
        if labels is not None:
            loss = pixel_loss(self.config, logits, labels, smoothing, loss_denominator)
        return PixelModelingOutput(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )


class IGPTForMaskedImageModeling(FillingMixin, IGPTPreTrainedModel):
    """Predicts the pixels in `bool_masked_pos` from all the others. The loss covers those pixels alone.

    Given labels and no mask, it hides the pixels whose label is not -100 if any is; else it samples a mask, at random
    in training and from a fixed seed in evaluation.
    """

    _auto_class = "AutoModelForMaskedImageModeling"

    def __init__(self, config: IGPTConfig) -> None:
        config = _with_objective(config, MASKED, "IGPTForCausalImageModeling")
        if config.class_conditional:
            raise InputError("class_conditional works with the causal objective only")
        super().__init__(config)
        self.igpt = IGPTModel(config)
        self.lm_head = make_pixel_head(config)
        self.post_init()

    def _export_inputs(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        ids = encoded["input_ids"]
        return encoded | {"bool_masked_pos": torch.arange(ids.numel()).view_as(ids) % 3 == 0}

    def _complete(self, pixels: Tensor, region: Tensor, **options: Any) -> Tensor:
        return self.fill(pixels, region, **options)

    def _default_mask(self, labels: Tensor) -> Tensor:
        if (labels == IGNORED).any():
            return labels != IGNORED
        if self.training:
            return random_mask(labels.shape, self.config.mask_ratio).to(labels.device)
        fixed = random_mask(labels.shape[1:], self.config.mask_ratio, torch.Generator().manual_seed(0))
        return fixed.to(labels.device).expand_as(labels)

    def count_loss_pixels(self, batch: Mapping[str, Any]) -> Tensor:
        is_labelled = batch["labels"] != IGNORED
        is_hidden = batch.get("bool_masked_pos")
        if is_hidden is None and not self.training:
            is_hidden = self._default_mask(batch["labels"])
        if is_hidden is not None:
            return (is_labelled & is_hidden.bool()).sum(1)
        # If every pixel has a label, `forward` has yet to sample the mask, so this is its expected size.
        hidden_fraction = torch.where(is_labelled.all(), self.config.mask_ratio, 1.0)
        return hidden_fraction * is_labelled.sum(1)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        bool_masked_pos: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        smoothing: float = 0.0,
        loss_denominator: Tensor | None = None,
        **kwargs: Any,
    ) -> PixelModelingOutput:
        if bool_masked_pos is None and labels is not None:
            bool_masked_pos = self._default_mask(labels)
        if bool_masked_pos is None and self.training and torch.is_grad_enabled():
            warnings.warn(
                "No pixel is hidden, so this step can only learn to copy. Pass labels or bool_masked_pos. The stock "
                "Trainer withholds labels when it smooths them; VisionTrainer does not.",
                stacklevel=2,
            )
        outputs = self.igpt(input_ids, bool_masked_pos, inputs_embeds=inputs_embeds, return_dict=True, **kwargs)
        logits = self.lm_head(outputs.last_hidden_state)
        loss = None
        if labels is not None and bool_masked_pos is not None:
            targets = labels.where(bool_masked_pos.bool(), IGNORED)
            loss = pixel_loss(self.config, logits, targets, smoothing, loss_denominator)
        return PixelModelingOutput(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )


class IGPTForImageClassification(IGPTPreTrainedModel):
    """A linear head on the mean over positions, from either objective.

    With `generative_loss_weight`, training adds that objective's own loss; the paper's joint loss is weight 1.
    """

    _auto_class = "AutoModelForImageClassification"
    _classifier_fields = ("pooling_grid", "num_hidden_layers")

    def __init__(self, config: IGPTConfig) -> None:
        super().__init__(config)
        self.igpt = IGPTModel(config)
        num_features = config.hidden_size * config.pooling_grid**2
        self.classifier = output_layer(num_features, config.num_labels, bias=config.classifier_bias)
        self.lm_head = None
        if config.generative_loss_weight:
            self.lm_head = make_pixel_head(config)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        pixel_head = self.lm_head if self.training else None
        bool_masked_pos = kwargs.pop("bool_masked_pos", None)
        if pixel_head is not None:
            if inputs_embeds is not None:
                raise InputError("the generative loss predicts input_ids, so it cannot be trained on inputs_embeds")
            input_ids = self.igpt.check_pixels(input_ids)
            if labels is None and torch.is_grad_enabled():
                warnings.warn(
                    "Without labels the generative loss is left out. The stock Trainer withholds labels when it "
                    "smooths them; VisionTrainer does not.",
                    stacklevel=2,
                )
            if bool_masked_pos is None and not self.igpt.is_causal:
                bool_masked_pos = random_mask(input_ids.shape, self.config.mask_ratio).to(input_ids.device)
        outputs = self.igpt(input_ids, bool_masked_pos, inputs_embeds=inputs_embeds, return_dict=True, **kwargs)
        if outputs.pooler_output is None:
            num_given = outputs.last_hidden_state.shape[1]
            raise InputError(f"the classifier reads whole images of {self.config.num_pixels} pixels, not {num_given}")
        logits = self.config.to_target_units(self.classifier(outputs.pooler_output))
        loss = None
        if labels is not None:
            loss = classification_loss(self.config, logits, labels, smoothing, class_weights, num_items_in_batch)
        if loss is not None and pixel_head is not None and input_ids is not None:
            targets = input_ids if bool_masked_pos is None else input_ids.where(bool_masked_pos.bool(), IGNORED)
            pixel_logits = _pixel_logits(self, outputs.last_hidden_state, input_ids, kwargs.get("image_sizes"))
            generative_loss = pixel_loss(self.config, pixel_logits, targets)
            if num_items_in_batch is not None:
                generative_loss = generative_loss * len(logits) / num_items_in_batch
            loss = loss + self.config.generative_loss_weight * generative_loss
        return ImageClassifierOutput(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )
