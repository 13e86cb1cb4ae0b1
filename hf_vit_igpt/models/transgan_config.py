"""TransGAN's config and presets."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from .base_config import VisionConfig, height_and_width
from .errors import InputError

_MAX_TOKENS = 64 * 64  # that attend to each other


@dataclass(frozen=True)
class StageShape:
    side: int  # of the grid of tokens
    width: int
    depth: int
    window: int  # the side of the squares within which tokens attend


class TransGANConfig(VisionConfig):
    """A generator and a discriminator. The defaults are the paper's for CIFAR-10; docs/gan.md explains each field."""

    _auto_class = "AutoConfig"
    model_type = "trans_gan"
    source_fields = ("feature_model",)
    presets = {
        "transgan-nano": {
            "latent_size": 64,
            "generator_sizes": [256, 64, 16, 16],
            "generator_depths": [1, 1, 0, 0],
            "generator_windows": [0, 0, 0, 0],
            "tanh_output": True,
            "patch_size": 8,
            "discriminator_sizes": [96, 128],
            "discriminator_depths": [1, 1],
            "steps_per_generator_step": 3,
            "gradient_penalty_weight": 2.0,
        },
        "transgan-cifar": {},
        "transgan-stl": {"image_size": 48, "latent_size": 512, "generator_depths": [7, 5, 3], "pixel_norm": True},
    }

    image_size: int | list[int] = 32
    num_channels: int = 3
    num_attention_heads: int = 4
    pixel_norm: bool = False

    latent_size: int = 256
    generator_sizes: list[int] | tuple[int, ...] = (1024, 256, 64)
    generator_depths: list[int] | tuple[int, ...] = (5, 4, 2)
    generator_windows: list[int] | tuple[int, ...] = (0, 0, 0)
    tanh_output: bool = False

    patch_size: int = 2
    discriminator_sizes: list[int] | tuple[int, ...] = (288, 384)
    discriminator_depths: list[int] | tuple[int, ...] = (3, 3)
    discriminator_windows: list[int] | tuple[int, ...] = (0, 0)

    gradient_penalty_weight: float = 10.0
    steps_per_generator_step: int = 4
    differentiable_augmentation: bool = True

    feature_model: str = "facebook/dinov2-small"
    feature_image_size: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_at_least(
            1, "num_channels", "num_attention_heads", "latent_size", "patch_size", "steps_per_generator_step"
        )
        if len(set(height_and_width(self.image_size))) > 1:
            raise InputError(f"image_size={self.image_size} must be square")
        self.image_size = height_and_width(self.image_size)[0]
        if self.gradient_penalty_weight < 0:
            raise InputError(f"gradient_penalty_weight={self.gradient_penalty_weight} must not be negative")
        self._check_stages("generator", 2 ** (len(self.generator_sizes) - 1))
        self._check_stages("discriminator", self.patch_size * 2 ** (len(self.discriminator_sizes) - 1))
        if any(before not in (after, 4 * after) for before, after in pairwise(self.generator_sizes)):
            raise InputError(f"each of generator_sizes={self.generator_sizes} must be the one before, or a quarter")
        if any(before >= after for before, after in pairwise(self.discriminator_sizes)):
            raise InputError(f"discriminator_sizes={self.discriminator_sizes} must grow, as each stage adds channels")
        super().__post_init__(**kwargs)

    def _check_stages(self, network: str, coarsest_step: int) -> None:
        self._require_per_stage(0, f"{network}_sizes", f"{network}_depths", f"{network}_windows")
        if self.side % coarsest_step:
            raise InputError(f"image_size={self.side} must be a multiple of {coarsest_step} for the {network}")
        for stage in self.stages(network):
            side, width, window = stage.side, stage.width, stage.window
            if not width or width % self.num_attention_heads:
                raise InputError(f"{network}_sizes has {width}, which {self.num_attention_heads} heads cannot share")
            if side % window:
                raise InputError(f"{network}_windows has {window}, which does not divide its grid of {side}x{side}")
            if stage.depth and window**2 > _MAX_TOKENS:
                raise InputError(
                    f"the {network} would attend over {window**2} tokens; the limit is {_MAX_TOKENS}. "
                    f"Set {network}_windows"
                )

    @property
    def side(self) -> int:
        return height_and_width(self.image_size)[0]

    def stages(self, network: str) -> list[StageShape]:
        """The stages of the "generator", whose grids double, or of the "discriminator", whose grids halve."""
        widths = getattr(self, f"{network}_sizes")
        depths = getattr(self, f"{network}_depths")
        windows = getattr(self, f"{network}_windows")
        stages = []
        for index, width in enumerate(widths):
            if network == "generator":
                side = self.side // 2 ** (len(widths) - 1 - index)
            else:
                side = self.side // (self.patch_size * 2**index)
            stages.append(StageShape(side=side, width=width, depth=depths[index], window=windows[index] or side))
        return stages

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .transgan import TransGANModel

        return (TransGANModel,)

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        return {"num_channels": num_channels}
