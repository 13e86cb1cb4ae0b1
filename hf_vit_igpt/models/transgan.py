"""TransGAN (Jiang et al., 2021): a generator and a discriminator made of transformer blocks, trained by WGAN-GP."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization
from transformers.utils import ModelOutput, can_return_tuple

from .arguments import refuse_unused_arguments
from .base_model import VisionPreTrainedModel
from .embeddings import check_pixel_values, grid_to_tokens, tokens_to_grid
from .errors import InputError
from .layers import BlockRunner, with_std
from .transgan_augmentation import augment
from .transgan_config import TransGANConfig
from .transgan_layers import GridStage, grid_block, make_norm

_DRIFT_WEIGHT = 1e-3  # keeps scores near zero, which their differences alone would not


class Generator(nn.Module):
    def __init__(self, config: TransGANConfig) -> None:
        super().__init__()
        stages = config.stages("generator")
        self.first_side = stages[0].side
        # Each token starts with its own random weights, which show as speckle until training outgrows them.
        self.project = with_std(
            nn.Linear(config.latent_size, self.first_side**2 * stages[0].width), 0.1 * config.latent_size**-0.5
        )
        self.stages = nn.ModuleList(GridStage(config, stage, is_discriminator=False) for stage in stages)
        # Without a final norm, larger weights would start the images far outside -1 to 1.
        self.to_pixels = with_std(nn.Conv2d(stages[-1].width, config.num_channels, 1), 0.2 * stages[-1].width ** -0.5)
        self.bound = nn.Tanh() if config.tanh_output else nn.Identity()
        self.keeps_width = [before == after for before, after in pairwise(config.generator_sizes)]

    def forward(self, latents: Tensor) -> Tensor:
        tokens = self.project(latents).unflatten(-1, (self.first_side**2, -1))
        grid = self.stages[0](tokens_to_grid(tokens, (self.first_side, self.first_side)))
        for stage, keeps_width in zip(self.stages[1:], self.keeps_width, strict=True):
            grid = F.interpolate(grid, scale_factor=2, mode="bicubic") if keeps_width else F.pixel_shuffle(grid, 2)
            grid = stage(grid)
        return self.bound(self.to_pixels(grid))


class Discriminator(nn.Module):
    """Each stage halves the grid, and gains the channels of patches twice as large."""

    def __init__(self, config: TransGANConfig) -> None:
        super().__init__()
        stages = config.stages("discriminator")
        width = config.discriminator_sizes[-1]
        added = [after - before for before, after in pairwise([0, *config.discriminator_sizes])]
        patches = [config.side // stage.side for stage in stages]
        self.patchifiers = nn.ModuleList(
            nn.Conv2d(config.num_channels, channels, patch, patch)
            for channels, patch in zip(added, patches, strict=True)
        )
        self.stages = nn.ModuleList(GridStage(config, stage, is_discriminator=True) for stage in stages)
        self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.last_block = grid_block(config, width, None, is_noisy=True)
        self.norm = make_norm(config, width)
        # The penalty asks for a slope of 1, which small weights would take hundreds of steps to reach.
        self.score = with_std(nn.Linear(width, 1), 4 * width**-0.5)

    def initialize(self) -> None:
        initialization.normal_(self.class_token, std=0.02)

    def forward(self, images: Tensor, explicit: bool = False, run: BlockRunner | None = None) -> Tensor:
        """The class token's features, (batch, width)."""
        grid = self.patchifiers[0](images)
        if run is not None:
            run.keep(grid_to_tokens(grid))
        grid = self.stages[0](grid, explicit, run)
        for patchify, stage in zip(self.patchifiers[1:], self.stages[1:], strict=True):
            grid = stage(torch.cat([F.avg_pool2d(grid, 2), patchify(images)], dim=1), explicit, run)
        tokens = torch.cat([self.class_token.expand(grid.shape[0], -1, -1), grid_to_tokens(grid)], dim=1)
        hidden, weights = self.last_block(tokens, num_queries=1, explicit=explicit)
        if run is not None:
            run.keep(hidden, weights)
        return self.norm(hidden[:, 0])


@dataclass
class AdversarialOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # (batch, 1): higher where the discriminator finds an image more real
    pooler_output: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None  # the finest patches, then each block's output
    attentions: tuple[Tensor, ...] | None = None


class TransGANModel(VisionPreTrainedModel):
    """Calling it scores images, and in training mode gives the loss too. `sample` generates new ones."""

    _auto_class = "AutoModel"
    config_class = TransGANConfig
    main_input_name = "pixel_values"
    skips_parameters = True
    _inference_methods = ("forward", "sample")

    def __init__(self, config: TransGANConfig) -> None:
        super().__init__(config)
        self.generator = Generator(config)
        self.discriminator = Discriminator(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.discriminator.patchifiers[0]

    def _traced_parts(self) -> list[nn.Module]:
        return [self.generator]

    def depth_groups(self) -> list[nn.Module]:
        return []

    def pretrained_part(self) -> nn.Module:
        return self.discriminator

    @torch.no_grad()
    def sample(
        self, num_images: int = 1, *, latents: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Images from -1 to 1, (batch, channels, side, side), for `latents` or else for random ones."""
        if latents is None:
            device = None if generator is None else generator.device
            latents = torch.randn(num_images, self.config.latent_size, generator=generator, device=device)
        if latents.shape[1:] != (self.config.latent_size,):
            raise InputError(f"latents must have shape (batch, {self.config.latent_size}), not {tuple(latents.shape)}")
        return self.generator(latents.to(self.device, self.dtype)).clamp(-1, 1)

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        train_generator: bool = True,
        **kwargs: Any,
    ) -> AdversarialOutput:
        """The loss is the discriminator's. With `train_generator`, its backward pass gives both networks' gradients."""
        refuse_unused_arguments(self, kwargs)
        check_pixel_values(pixel_values, self.config.num_channels)
        if pixel_values.shape[-2:] != (self.config.side,) * 2:
            raise InputError(f"this model reads {self.config.side} pixels a side, not {tuple(pixel_values.shape[-2:])}")
        images = pixel_values.to(self.dtype)
        if self.training:
            if output_hidden_states or output_attentions:
                raise InputError("output_hidden_states and output_attentions need a GAN in evaluation mode")
            return self._adversarial_step(images, train_generator)
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        features = self.discriminator(images, run.explicit, run)
        return AdversarialOutput(
            logits=self.discriminator.score(features),
            pooler_output=features,
            hidden_states=run.hidden_states,
            attentions=run.attentions,
        )

    def _export_inputs(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        """An export holds the generator alone."""
        shape = len(encoded["pixel_values"]), self.config.latent_size
        return {"latents": torch.randn(shape, generator=torch.Generator().manual_seed(0))}

    def _export_outputs(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"pixel_values": self.sample(latents=inputs["latents"])}

    def _score(self, images: Tensor, explicit: bool = False) -> Tensor:
        shown = augment(images) if self.config.differentiable_augmentation else images
        return self.discriminator.score(self.discriminator(shown, explicit)).float()

    def _adversarial_step(self, real: Tensor, train_generator: bool) -> AdversarialOutput:
        latents = torch.randn(len(real), self.config.latent_size, device=real.device, dtype=real.dtype)
        with torch.set_grad_enabled(train_generator and torch.is_grad_enabled()):
            fake = self.generator(latents).to(real.dtype)
        # Gradient reversal: the generator's loss is the negative of its term here, so one backward pass serves both.
        reversed_fake = 2 * fake.detach() - fake
        real_scores, fake_scores = self._score(torch.cat([real, reversed_fake])).chunk(2)
        loss = fake_scores.mean() - real_scores.mean() + _DRIFT_WEIGHT * real_scores.mean().square()
        penalty = self.config.gradient_penalty_weight * self._gradient_penalty(real, fake.detach())
        return AdversarialOutput(loss=loss + penalty, logits=real_scores)

    @torch.enable_grad()
    def _gradient_penalty(self, real: Tensor, fake: Tensor) -> Tensor:
        mixed = torch.lerp(fake, real.detach(), torch.rand_like(real[:, :1, :1, :1])).requires_grad_()
        scores = self._score(mixed, explicit=True)  # the fused kernel has no second derivative
        (gradients,) = torch.autograd.grad(scores.sum(), mixed, create_graph=True)
        return (gradients.float().flatten(1).norm(dim=1) - 1).square().mean()
