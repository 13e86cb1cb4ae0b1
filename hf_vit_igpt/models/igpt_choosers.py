"""Drawing colours from a model's logits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from .errors import InputError
from .igpt_config import IGPTConfig
from .igpt_mixture import Mixture


@dataclass(frozen=True)
class ColorChooser:
    """Samples one palette index from each row of logits. The defaults keep the model's whole distribution."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None
    guidance_scale: float = 1.0

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise InputError(f"temperature={self.temperature} must be 0 (always the likeliest colour) or more")
        if not 0 <= self.guidance_scale < float("inf"):
            raise InputError(f"guidance_scale={self.guidance_scale} must be 0 or more; 1 is off")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k={self.top_k} must be at least 1")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p={self.top_p} must be over 0 and at most 1")

    def uniform(self, like: Tensor) -> Tensor:
        """Noise from the generator, which may live on another device than the model."""
        device = like.device if self.generator is None else self.generator.device
        return torch.rand(like.shape, generator=self.generator, device=device).to(like.device)

    def __call__(self, logits: Tensor) -> Tensor:
        """With guidance, the first half of the rows were computed with the class, and the second half without."""
        if self.guidance_scale != 1:
            with_class, without = logits.float().chunk(2)
            logits = torch.lerp(without, with_class, self.guidance_scale)
        if self.temperature == 0:
            return logits.argmax(-1)
        scores = logits.float().flatten(0, -2) / self.temperature
        if self.top_k is not None:
            scores = TopKLogitsWarper(int(self.top_k))(None, scores)
        if self.top_p is not None:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        # The largest sum of a score and Gumbel noise is a sample from the softmax.
        gumbel_noise = -(-self.uniform(scores).clamp(min=1e-20).log()).log()
        return (scores + gumbel_noise).argmax(-1).view(logits.shape[:-1])


@dataclass(frozen=True)
class MixtureChooser:
    """Samples a full-colour model's ids. The temperature sharpens the components' weights, and narrows each one."""

    config: IGPTConfig
    choose_component: ColorChooser

    def __post_init__(self) -> None:
        chooser = self.choose_component
        is_set = {
            "top_k": chooser.top_k is not None,
            "top_p": chooser.top_p not in (None, 1),
            "guidance_scale": chooser.guidance_scale != 1,
        }
        for name in filter(is_set.get, is_set):
            raise InputError(f"{name} needs a logit for each colour, which a full_color model lacks; use temperature")

    def __call__(self, logits: Tensor) -> Tensor:
        chooser = self.choose_component
        mixture = Mixture.from_logits(self.config, logits)
        components = chooser(mixture.weight_logits.mT)
        logistic_noise = chooser.uniform(mixture.prediction).logit(eps=1e-7)
        return mixture.colors(components, chooser.temperature * logistic_noise)
