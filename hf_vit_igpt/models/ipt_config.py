"""IPT's config and presets."""

import re
from dataclasses import dataclass
from typing import Any

from .base_config import VisionConfig, height_and_width
from .errors import InputError

_MAX_TOKENS = 64 * 64


@dataclass(frozen=True)
class Restoration:
    """One restoration task, such as super-resolution or denoising."""

    name: str
    scale: int
    noise: int  # standard deviation, where white is 255

    @classmethod
    def named(cls, name: str) -> "Restoration":
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise InputError(f"the restoration {name!r} must be named in lower-case letters, digits and _")
        match = re.fullmatch(r"(sr|denoise)(\d+)", name)
        if match is None:
            return cls(name=name, scale=1, noise=0)
        kind, digits = match.groups()
        if kind == "sr" and digits in ("2", "3", "4"):
            return cls(name=name, scale=int(digits), noise=0)
        if kind == "denoise" and 0 < int(digits) < 256:
            return cls(name=name, scale=1, noise=int(digits))
        raise InputError(f"{name} is none of sr2, sr3, sr4, and denoise1 to denoise255")

    @property
    def needs_pairs(self) -> bool:
        return self.scale == 1 and not self.noise


class IPTConfig(VisionConfig):
    """The image processing transformer. The defaults are the paper's; docs/restoration.md explains each field."""

    _auto_class = "AutoConfig"
    model_type = "ipt"
    presets = {
        "ipt-nano": {
            "image_size": 24,
            "num_features": 16,
            "num_hidden_layers": 1,
            "num_decoder_layers": 1,
            "num_attention_heads": 4,
            "intermediate_size": 144,
            "input_skip": True,
            "restorations": ["sr2", "denoise30"],
        },
        "ipt-base": {},
    }

    restorations: list[str] | tuple[str, ...] = ("sr2", "sr3", "sr4", "derain", "denoise30", "denoise50")
    image_size: int | list[int] = 48  # a tile
    tile_overlap: float = 0.25
    num_channels: int = 3
    num_features: int = 64
    patch_size: int = 3
    num_hidden_layers: int = 12
    num_decoder_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int | None = None
    input_skip: bool = False
    contrastive_loss_weight: float = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_at_least(1, "num_channels", "num_features", "patch_size")
        self._require_at_least(0, "num_decoder_layers")
        self._check_blocks()
        if len(set(height_and_width(self.image_size))) > 1 or self.tile_size % self.patch_size:
            raise InputError(f"image_size={self.image_size} must be square, and a multiple of {self.patch_size}")
        if self.num_tokens > _MAX_TOKENS:
            raise InputError(f"a tile of image_size={self.image_size} has more than {_MAX_TOKENS} patches")
        if not 0 <= self.tile_overlap <= 0.75:
            raise InputError(f"tile_overlap={self.tile_overlap} must be from 0 to 0.75")
        if self.contrastive_loss_weight < 0:
            raise InputError(f"contrastive_loss_weight={self.contrastive_loss_weight} must not be negative")
        names = self.restorations
        if isinstance(names, str) or not names or len(set(map(Restoration.named, names))) < len(names):
            raise InputError(f"restorations={names!r} must be a list of different names")
        super().__post_init__(**kwargs)

    @property
    def hidden_size(self) -> int:
        return self.num_features * self.patch_size**2

    @property
    def tile_size(self) -> int:
        return height_and_width(self.image_size)[0]

    @property
    def num_tokens(self) -> int:
        return (self.tile_size // self.patch_size) ** 2

    def restoration(self, name: str | None) -> Restoration:
        """The restoration of this name. A model with only one needs no name."""
        if name is None and len(self.restorations) == 1:
            name = self.restorations[0]
        if name is None or name not in self.restorations:
            problem = "no restoration was named" if name is None else f"there is no restoration {name!r}"
            raise InputError(f"{problem}; this model has {', '.join(self.restorations)}. Choose one with --restoration")
        return Restoration.named(name)

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .ipt import IPTForImageRestoration, IPTModel

        return (IPTForImageRestoration, IPTModel)

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        return {"num_channels": num_channels}
